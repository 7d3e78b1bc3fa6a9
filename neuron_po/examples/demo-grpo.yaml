# GRPO on 128 model-written prompts. The reward asks for one short sentence that names the topic.
type: grpo
model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: runs/demo-grpo
dataset:
  train: questions.jsonl
  eval: 0.25
reward: brevity.py:is_brief
rollout:
  n: 4
  max_new_tokens: 32
train:
  batch_size: 8
  learning_rate: 5.0e-4
  logging_steps: 1
