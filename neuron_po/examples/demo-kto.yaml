# KTO on the demo's pairs. Each becomes one desirable and one undesirable example.
type: kto
model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: runs/demo-kto
dataset:
  train: manners.jsonl
  eval: 0.22
shape: [1, 1024]
train:
  batch_size: 14
  learning_rate: 2.0e-4
  logging_steps: 1
