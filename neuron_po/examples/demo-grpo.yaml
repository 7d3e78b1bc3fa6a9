# GRPO on the sums of two numbers up to 16. An answer is right if its last number is the total.
type: grpo
model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: runs/demo-grpo
dataset:
  train: sums.jsonl
  eval: 0.25
reward: sums.py:ends_with_total
rollout:
  n: 4
  max_new_tokens: 16
train:
  batch_size: 8
  max_steps: 12
  learning_rate: 2.0e-4
  logging_steps: 1
