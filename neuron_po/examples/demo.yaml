# DPO on 72 model-written pairs: the same fact, told kindly and told curtly.
type: dpo
model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: runs/demo
dataset:
  train: manners.jsonl
  eval: 0.22
shape: [1, 768]
train:
  batch_size: 8
  num_train_epochs: 2
  learning_rate: 2.0e-4
  logging_steps: 1
  eval_steps: 7
