# launch/trn1.32xlarge.sh launch/llama-3.1-8b.yaml dataset.train=pairs.jsonl output_dir=runs/llama-8b
type: dpo
model: meta-llama/Llama-3.1-8B-Instruct
target: trn1
world_size: 32
tensor_parallel_size: 8
shape: [1, 1024]
train:
  batch_size: 64
