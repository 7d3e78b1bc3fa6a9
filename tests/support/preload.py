"""What the fork server imports. It must not import torch-xla, which reads its settings at import."""

import gc
import importlib
import os
from importlib.util import find_spec

MODULES = [
    *(f"neuron_po.{module}" for module in ("cli", "training.fit", "learner.precompile")),
    *("pytest", "transformers.models.llama.modeling_llama", "transformers.optimization", "tests.support.tiny"),
    # Most of the time that importing torch-xla takes.
    *("torch._functorch.compilers", "torch._dynamo.debug_utils"),
    # PEFT imports it with the first adapter.
    *(["bitsandbytes"] if find_spec("bitsandbytes") else []),
]

gc.disable()
os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
for module in MODULES:
    importlib.import_module(module)
gc.freeze()
gc.enable()
