"""An adapter on the device. The engine holds none, so several can take turns on one loaded model."""

from dataclasses import dataclass

from torch import Tensor


@dataclass
class AdapterState:
    """Flat float32 buffers. Those of the optimizer are made when it first trains."""

    weights: Tensor
    shard: Tensor
    """The part of `weights` that this rank's layers read."""
    zero_loras: frozenset[str] = frozenset()
    """The A matrices whose B is all zeros, which scoring can leave out where no graph is fixed."""
    gradient: Tensor | None = None
    """Of `shard`, since the last update."""
    exp_avg: Tensor | None = None
    exp_avg_sq: Tensor | None = None
    step: int = 0
    """The updates so far."""
