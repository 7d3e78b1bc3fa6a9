# What `estimate` and a run's report know of AWS's instances. docs/aws.md gives the sources.

# TFLOP/s of one device in matrix products.
peaks:
  trn1: {bfloat16: 190, float32: 47.5}
  trn2: {bfloat16: 667, float32: 181}

# Dollars an hour. They differ by region and change, so `--price` takes today's.
prices_date: late 2025
prices:
  trn1.2xlarge: {dollars: 1.34, terms: on demand}
  trn1.32xlarge: {dollars: 21.50, terms: on demand}
  trn2.3xlarge: {dollars: 2.235, terms: as a Capacity Block}
  trn2.48xlarge: {dollars: 35.76, terms: as a Capacity Block}

# From figures that AWS publishes for other trainers on trn1. None is a measurement of neuron-po.
share_of_peak: [0.06, 0.23]
share_of_peak_source: >-
  AWS's LoRA workshop for TinyLlama-1.1B (aws-neuron/neuron-workshops) and its benchmark of Llama-3.1-8B pretraining
  (aws-neuron/aws-neuron-sdk), both on trn1
compile_minutes: [13, 60]
