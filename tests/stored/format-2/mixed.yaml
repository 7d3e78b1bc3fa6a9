model: model
backend: cpu
precision: float32
lora:
  rank: 2
  target_modules:
  - q_proj
  - down_proj
  dropout: 0.1
type: dpo
shape:
- 1
- 48
dataset:
  train:
  - path: pairs.jsonl
    weight: 1
  - path: ranked.jsonl
    weight: 1
    columns:
      prompt: question
  eval: 0.25
train:
  batch_size: 4
  num_train_epochs: 2
  save_steps: 3
  logging_steps: 1
  learning_rate: 0.01
  eval_steps: 2
  load_best_model_at_end: true
output_dir: mixed
