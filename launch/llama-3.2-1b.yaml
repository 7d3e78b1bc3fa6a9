# launch/trn1.2xlarge.sh launch/llama-3.2-1b.yaml dataset.train=pairs.jsonl output_dir=runs/llama-1b
type: dpo
model: meta-llama/Llama-3.2-1B-Instruct
target: trn1
world_size: 2
shape: [1, 1024]
