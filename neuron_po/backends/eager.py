"""The backend interface, and its implementation on plain PyTorch: `cpu`, `cuda` and native `neuron`."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal

import torch
import torch.distributed as dist
import torch.utils.checkpoint

from neuron_po import console
from neuron_po.backends.recomputation import recomputing_activations
from neuron_po.backends.selection import Choice, fast_at_bfloat16
from neuron_po.backends.upcasting import Float32Matmuls
from neuron_po.distributed.mesh import Layout, Mesh
from neuron_po.distributed.nodes import TIMEOUT
from neuron_po.distributed.ranks import Ranks

Program = Callable[..., tuple[torch.Tensor, ...]]
Scope = Literal["tensor", "world"]
_COLLECTIVES = {"cpu": "gloo", "cuda": "nccl", "neuron": "neuron"}
# Up to this many ranks, summing activations in bfloat16 adds little to that precision's own error. See
# docs/performance.md.
MAX_RANKS_IN_BFLOAT16 = 8


def head_block(choice: Choice) -> int:
    """Logits that the head holds at once: on a CPU few enough for its cache, elsewhere enough to keep graphs short."""
    return 1 << 21 if choice.name == "cpu" else 1 << 25


def max_unfused_keys(choice: Choice) -> float:
    """Up to this many keys attention is plain matmuls, which keep queries x keys for the backward pass."""
    # Neuron's fused kernel takes no mask; with one, it too holds all the scores.
    if choice.name == "xla" or choice.chip:
        return math.inf
    # On a CPU they beat torch's fused attention.
    return 768 if choice.name == "cpu" and not choice.compile else 0


class Backend:
    def __init__(self, choice: Choice, mesh: Mesh | None = None) -> None:
        self.choice, self.dtype = choice, getattr(torch, choice.precision)
        self.mesh = mesh or Mesh.consecutive(0, Layout())
        self.device = torch.device("cpu")
        self.skips_padding = not choice.compiles and choice.chip is None
        self.skips_unused_entries = choice.name in ("cpu", "cuda")
        # On Neuron, a look-up in a table is one transfer for each element.
        self.gathers_cheaply = choice.name in ("cpu", "cuda")
        # With a mask, CUDA takes grouped heads only in its math kernel, which holds all the scores.
        self.fuses_grouped_heads = choice.name != "cuda"
        # Queries worth an attention call of their own.
        self.attention_block = 96 if choice.name == "cpu" else 1024
        self.max_unfused_keys = max_unfused_keys(choice)
        # Whether softmax, norms and activations are single kernels. In a traced graph each of their steps is a pass.
        self.fuses_softmax = self.max_unfused_keys < math.inf
        # A CPU is as fast on this many tokens as on more, and activations are most of its memory.
        self.max_batch_tokens = 512 if choice.name == "cpu" and self.skips_padding else None
        self._tensor_group: Any = None
        self._owns_group = False

    def start(self, ranks: Ranks, layout: Layout) -> None:
        """Take this rank's device, and join the others."""
        name = self.choice.name
        if name != "cpu":
            if name == "neuron":
                import torch_neuronx  # noqa: F401  (registers the device)
            self.device = torch.device(name, ranks.local_rank)
            getattr(torch, name).set_device(ranks.local_rank)
        self.mesh = Mesh.consecutive(ranks.rank, layout)
        if layout.world > 1:
            with console.native_output_to(None if name == "cpu" else 2):
                self._join(ranks, _COLLECTIVES[name])
                if layout.tensor > 1:
                    self._tensor_group = dist.new_subgroups_by_enumeration(self.mesh.tensor_groups, timeout=TIMEOUT)[0]

    def _join(self, ranks: Ranks, collectives: str) -> None:
        if not dist.is_initialized():
            store = dist.PrefixStore("device", ranks.store)
            dist.init_process_group(collectives, store=store, rank=ranks.rank, world_size=ranks.world, timeout=TIMEOUT)
            self._owns_group = True

    def stop(self) -> None:
        if self._owns_group:
            dist.destroy_process_group()

    def put(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self.device)

    def donated(self, tensor: torch.Tensor) -> torch.Tensor:
        """`put`, for a buffer that a program may overwrite with its result. Only that result may be used again."""
        return self.put(tensor)

    def scatter(self, buffer: torch.Tensor, dim: int, index: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        """In place, for a buffer from `donated`."""
        return buffer.scatter_(dim, index, values)

    def address(self, tensor: torch.Tensor) -> int | None:
        """Of its buffer on the device; None where the runtime does not tell."""
        return tensor.data_ptr() or None

    def uncompiled(self) -> AbstractContextManager[Any]:
        """Run blocks without torch.compile, which cannot hand keys and values from one call to the next."""
        return torch.compiler.set_stance("force_eager") if self.choice.compile else nullcontext()

    def number(self, value: float) -> torch.Tensor | float:
        """A factor that no graph may have baked in."""
        return self.put(torch.tensor([value])) if self.choice.compiles or self.choice.chip else value

    def softmax(self, scores: torch.Tensor) -> torch.Tensor:
        """Over the last dimension, computed in float32. torch's own kernels do that with no float32 copy."""
        return scores.softmax(-1)

    def all_reduce(self, tensor: torch.Tensor, scope: Scope, op: Literal["sum", "max"] = "sum") -> torch.Tensor:
        """Return a new tensor. Reduces in float32, except for activations among a chip's few ranks."""
        if (self.mesh.world_size if scope == "world" else self.mesh.tensor_size) == 1:
            return tensor
        keeps_dtype = self.choice.chip and scope == "tensor" and self.mesh.tensor_size <= MAX_RANKS_IN_BFLOAT16
        return self._all_reduce(tensor if keeps_dtype else tensor.float(), scope, op).to(tensor.dtype)

    def _all_reduce(self, tensor: torch.Tensor, scope: Scope, op: str) -> torch.Tensor:
        result = tensor.clone(memory_format=torch.contiguous_format)
        group = self._tensor_group if scope == "tensor" else None
        # torch.compile makes this a functional collective, so a sharded block stays one graph.
        dist.all_reduce(result, op=dist.ReduceOp.MAX if op == "max" else dist.ReduceOp.SUM, group=group)
        return result

    def program(self, function: Program) -> Program:
        """Prepare a pure function of tensors to be run again and again."""
        if self.choice.name != "cpu" or self.choice.compile:
            return function
        upcasts = self.dtype == torch.bfloat16 and not fast_at_bfloat16("cpu")

        def on_cpu(*inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
            with Float32Matmuls() if upcasts else nullcontext(), recomputing_activations():
                return function(*inputs)

        return on_cpu

    def compile_block(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        if not self.choice.compile:
            return forward
        if self.choice.chip:
            return torch.compile(forward, backend="neuron", dynamic=False)
        # Otherwise inductor rounds differently with and without a backward pass, and the first loss is not ln 2.
        return torch.compile(forward, dynamic=False, options={"emulate_precision_casts": True})

    def checkpoint(self, function: Callable[..., Any], *tensors: torch.Tensor) -> Any:
        return torch.utils.checkpoint.checkpoint(function, *tensors, use_reentrant=True)

    def barrier(self, *tensors: torch.Tensor) -> Sequence[torch.Tensor]:
        """The same values, such that a compiler computes what follows from them anew, and only once all are ready."""
        return tensors

    def seed(self, seed: int) -> None:
        torch.manual_seed(seed)
