"""What a model does that cannot be in a graph for Neuron, found on a small copy and with no compiler."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from neuron_po.model.describe import families
from neuron_po.model.describe.model_spec import ModelSpec
from neuron_po.model.network.forward import token_values
from neuron_po.model.probe.probe import Trial

# torch's operators that XLA lowers to what Neuron's table lacks, or runs on the host, and what they become.
_LACKING = {
    **dict.fromkeys(("sort", "argsort", "topk", "kthvalue", "median", "searchsorted", "bucketize"), "sort"),
    **dict.fromkeys(("linalg_solve_triangular", "triangular_solve", "linalg_inv_ex"), "triangular-solve"),
    **dict.fromkeys(("_fft_r2c", "_fft_c2c", "_fft_c2r"), "fft"),
    **dict.fromkeys(("view_as_complex", "polar"), "complex numbers"),
    **dict.fromkeys(("remainder", "fmod"), "remainder"),
    **dict.fromkeys(("histc", "_grouped_mm", "grouped_mm_fallback"), "no lowering"),
    **dict.fromkeys(("nonzero", "masked_select", "bincount", "_unique2", "unique_consecutive"), "a dynamic shape"),
}


def lacking_on_neuron(model_spec: ModelSpec) -> list[str]:
    """Such as `topk (sort)`. The tested families' real graphs are checked by the tests."""
    if model_spec.config.model_type in families.FAMILIES:
        return []
    network, batch, _ = Trial(model_spec).prepare(model_spec.packing_mode)
    with torch.no_grad(), _Recorder() as recorder:
        token_values(network, {}, batch)
    return sorted(recorder.lacking)


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.lacking: set[str] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        if name in _LACKING:
            self.lacking.add(f"{name} ({_LACKING[name]})")
        elif name == "index" and any(index is not None and index.dtype == torch.bool for index in args[1]):
            self.lacking.add("indexing by a mask (a dynamic shape)")
        return func(*args, **kwargs or {})
