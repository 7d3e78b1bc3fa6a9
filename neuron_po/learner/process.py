"""In a caller's process, results depend on the job alone, and the process is left as it was found."""

import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from neuron_po.backends.selection import keep_libraries_off_xla

# What we set, and what the libraries that we import set for themselves.
_VARIABLES = ("USE_TORCH_XLA", "TOKENIZERS_PARALLELISM", "TORCHINDUCTOR_", "KMP_")

_turn = threading.Lock()
_guests = 0
_restore = ExitStack()


@contextmanager
def as_guest() -> Iterator[None]:
    """The first call to enter sets the process's settings aside, and the last one to leave puts them back."""
    global _guests
    try:
        with _turn:
            _guests += 1
            if _guests == 1:
                _restore.enter_context(_environment_kept())
                _restore.enter_context(_default_process_settings())
        with _default_thread_settings():
            yield
    finally:
        with _turn:
            _guests -= 1
            if _guests == 0:
                _restore.close()


@contextmanager
def _environment_kept() -> Iterator[None]:
    before = {name: value for name, value in os.environ.items() if name.startswith(_VARIABLES)}
    keep_libraries_off_xla()
    try:
        yield
    finally:
        for name in [name for name in os.environ if name.startswith(_VARIABLES) and name not in before]:
            del os.environ[name]
        os.environ.update(before)


@contextmanager
def _default_process_settings() -> Iterator[None]:
    import torch

    with ExitStack() as stack:
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        # What `torch.set_float32_matmul_precision` lowers.
        for products in (torch.backends.mkldnn.matmul, torch.backends.cuda.matmul):  # type: ignore[attr-defined]
            if products.fp32_precision not in ("none", "ieee"):
                stack.callback(setattr, products, "fp32_precision", products.fp32_precision)
                products.fp32_precision = "ieee"
        # Asking a GPU that the caller has not used for its random state would start it.
        gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
        stack.enter_context(torch.random.fork_rng(devices=gpus))
        yield


@contextmanager
def _default_thread_settings() -> Iterator[None]:
    import torch

    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        for device in ("cpu", "cuda"):
            if torch.is_autocast_enabled(device):
                stack.enter_context(torch.autocast(device, enabled=False))
        # Only if need be: a default device slows every operation down.
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        yield
