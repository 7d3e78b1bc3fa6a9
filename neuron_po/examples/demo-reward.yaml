# A reward model on the demo's pairs: it learns to score the kind answer above the curt one.
type: reward
model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: runs/demo-reward
dataset:
  train: manners.jsonl
  eval: 0.22
shape: [1, 768]
train:
  batch_size: 8
  num_train_epochs: 2
  learning_rate: 2.0e-4
  logging_steps: 1
