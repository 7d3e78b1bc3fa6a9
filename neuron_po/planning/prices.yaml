# What `estimate`, `plan` and a run's report know of AWS's instances. Nothing here is a measurement of neuron-po.

# Of one device, in a second: matmul FLOPs, elementwise results, and bytes to or from its memory. From the architecture
# guides of aws-neuron/aws-neuron-sdk. Elementwise work is shared by each core's vector and scalar engines.
rates:
  trn1:
    flops: {bfloat16: 190e12, float32: 47.5e12}
    elementwise: 645e9  # 2 cores x 128 x (1.12 + 1.4 GHz)
    bytes: 820e9
  trn2:
    flops: {bfloat16: 667e12, float32: 181e12}
    elementwise: 3195e9  # 8 cores x (256 x 0.96 + 128 x 1.2 GHz)
    bytes: 2900e9

# Dollars an hour, from second-hand lists of EC2's prices. They differ by region and change, so `--price` takes today's.
prices_date: late 2025
prices:
  trn1.2xlarge: {dollars: 1.34, terms: on demand}
  trn1.32xlarge: {dollars: 21.50, terms: on demand}
  trn2.3xlarge: {dollars: 2.235, terms: as a Capacity Block}
  trn2.48xlarge: {dollars: 35.76, terms: as a Capacity Block}

# What other trainers reach on trn1; the same is assumed for Trn2.
#   6%: aws-neuron/neuron-workshops, Finetune-TinyLlama-1.1B.ipynb. LoRA with gradient checkpointing on a trn1.2xlarge:
#       1,000 steps of 2 x 1,024 tokens in about 20 minutes, at 6.9 GFLOP a token.
#  23%: aws-neuron/aws-neuron-sdk, benchmarks/trn1/training_data_decoder.csv. Llama-3.1-8B pretraining on 32
#       trn1.32xlarge: 47.95 sequences of 8,192 tokens a second, at 58 GFLOP a token.
#  42%: alpharomercoma/torchneuronx. Llama-3.1-8B LoRA on a trn1.2xlarge, with recomputation counted: 1,441 tokens a
#       second over the whole job.
share_of_peak: [0.06, 0.42]
share_of_peak_source: >-
  AWS's LoRA workshop for TinyLlama-1.1B (aws-neuron/neuron-workshops) and a third party's LoRA run of Llama-3.1-8B
  (alpharomercoma/torchneuronx), both on trn1

# The SDK's BERT-large tutorial, and optimum-neuron's cache guide on large models.
compile_minutes: [13, 60]
# Loading: the workshop's start-up, and then the checkpoint at a gp3 volume's highest and its default throughput.
start_minutes: [4, 5]
disk_bytes_a_second: [1000e6, 125e6]
