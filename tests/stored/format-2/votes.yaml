model: model
backend: cpu
precision: float32
lora:
  rank: 2
  target_modules:
  - q_proj
  - down_proj
type: kto
shape:
- 1
- 64
dataset:
  train: votes.jsonl
  eval: 0.2
  max_length: 48
train:
  batch_size: 4
  num_train_epochs: 2
  save_steps: 3
  logging_steps: 1
  learning_rate: 0.01
output_dir: votes
