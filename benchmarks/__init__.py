"""Speed and memory, as ratios from one run. docs/performance.md has the commands and the figures."""

import os

# Before accelerate can import torch-xla: no benchmark runs on a chip.
os.environ.update(PJRT_DEVICE="CPU", USE_TORCH_XLA="0")
