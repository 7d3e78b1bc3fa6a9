"""Lazy XLA: trn1's NeuronCores, or torch-xla's CPU plugin. Import it only once the compiler's environment is set."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr
import torch_xla.utils.checkpoint

from neuron_po import console
from neuron_po.backends.eager import Backend, Program, Scope
from neuron_po.backends.selection import Choice
from neuron_po.distributed.mesh import Layout, Mesh
from neuron_po.distributed.nodes import TIMEOUT
from neuron_po.distributed.ranks import Ranks
from neuron_po.errors import DeviceFault, RunFailed, first_line

_PRIVATE_CALLS = (
    *("_xla_get_tensor_id", "_get_tensors_xla_device_data_node", "_get_graph_hash", "_xla_warm_up_cache"),
    *("_clear_pending_irs", "_set_all_reduce_token", "_run_cached_graph", "_set_buffer_donation"),
    *("_xla_get_enable_alias_with_buffer_donor_config", "_xla_set_enable_alias_with_buffer_donor_config"),
)


class XlaBackend(Backend):
    def __init__(self, choice: Choice, replay: bool, mesh: Mesh | None = None) -> None:
        super().__init__(choice, mesh)
        self.replay, self.device = replay and _can_replay(), torch.device("xla", 0)

    def start(self, ranks: Ranks, layout: Layout) -> None:
        if self.choice.chip and xr.device_type() != "NEURON":
            raise RunFailed(f"torch-xla chose {xr.device_type()}, not the NeuronCores. Run `neuron-po doctor`.")
        if layout.world > 1:
            try:
                from neuronx_distributed.parallel_layers import parallel_state
            except ImportError as error:
                problem = f"neuronx-distributed cannot be imported ({first_line(error)})"
                raise RunFailed(f"{problem}. Run `neuron-po doctor`.") from None
            self._join(ranks, "xla")
            parallel_state.initialize_model_parallel(tensor_model_parallel_size=layout.tensor)
            tensor_groups = parallel_state.get_tensor_model_parallel_replica_groups()
            self.mesh = Mesh(ranks.rank, tensor_groups, parallel_state.get_data_parallel_replica_groups())
        self.device = torch_xla.device()

    def _join(self, ranks: Ranks, collectives: str) -> None:
        import torch_xla.distributed.xla_backend as _  # noqa: F401  (registers the process group)

        if not dist.is_initialized():
            # As AWS's examples do. A store of our own would skip whatever torch-neuronx adds to the rendezvous.
            dist.init_process_group(collectives, timeout=TIMEOUT)
            self._owns_group = True
        start_replication()
        if (xr.global_ordinal(), xr.world_size()) != (ranks.rank, ranks.world):
            raise DeviceFault(
                f"torch-xla runs rank {ranks.rank} of {ranks.world} as replica {xr.global_ordinal()} of "
                f"{xr.world_size()}, so its all-reduces would be dropped or misdirected. Start one process for each "
                "core, and do not use torch-xla before neuron-po has opened the device."
            )

    def donated(self, tensor: torch.Tensor) -> torch.Tensor:
        buffer = self.put(tensor)
        if self.replay:
            torch_xla._XLAC._set_buffer_donation(buffer, True)
        return buffer

    def scatter(self, buffer: torch.Tensor, dim: int, index: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        """Programs stay pure. Under replay the result takes the donated buffer's place."""
        return buffer.scatter(dim, index, values)

    def address(self, tensor: torch.Tensor) -> int | None:
        try:
            return torch_xla._XLAC._unsafe_buffer_pointer(tensor)
        except (RuntimeError, ValueError):
            return None

    def softmax(self, scores: torch.Tensor) -> torch.Tensor:
        return scores.softmax(-1, dtype=torch.float32).to(scores.dtype)

    def _all_reduce(self, tensor: torch.Tensor, scope: Scope, op: str) -> torch.Tensor:
        # Every rank names every group, so that all trace one graph.
        groups = self.mesh.tensor_groups if scope == "tensor" else [list(range(self.mesh.world_size))]
        return xm.all_reduce(op, tensor, groups=groups)

    def program(self, function: Program) -> Program:
        def traced(*inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
            outputs = function(*inputs)
            torch_xla.sync()
            return outputs

        return _Replayed(function, self.device) if self.replay else traced

    def checkpoint(self, function: Callable[..., Any], *tensors: torch.Tensor) -> Any:
        return torch_xla.utils.checkpoint.checkpoint(function, *tensors, use_reentrant=True)

    def barrier(self, *tensors: torch.Tensor) -> Sequence[torch.Tensor]:
        copies = [tensor.clone() for tensor in tensors]
        xm.optimization_barrier_(copies)
        # index_select aborts on an index that is one of a node's several outputs, so each passes through a reshape.
        return [copy.flatten()[None].view(copy.shape) for copy in copies]

    def seed(self, seed: int) -> None:
        xm.set_rng_state(seed)


def start_replication() -> None:
    """Until then torch-xla takes its world to be 1, remembers that, and leaves every all-reduce out."""
    if torch_xla._XLAC._xla_get_replication_devices_count() == 0:
        xm.set_replication(torch_xla.device(), xm.get_xla_supported_devices())


def _can_replay() -> bool:
    if lacking := [name for name in _PRIVATE_CALLS if not hasattr(torch_xla._XLAC, name)]:
        console.warn(f"replay: this torch-xla has no {lacking[0]}, so each batch is traced, and the device may wait.")
    return not lacking


class _Replayed:
    """Trace once, then run the compiled graph on new inputs, through the private calls of torch-xla's dynamo bridge.

    The programs are pure, so all that changes between calls is among the arguments.
    """

    def __init__(self, function: Program, device: torch.device) -> None:
        self.function, self.device = function, device
        self.graph: bytes | None = None

    def _trace(self, inputs: tuple[torch.Tensor, ...]) -> None:
        native = torch_xla._XLAC
        places = {native._xla_get_tensor_id(tensor): place for place, tensor in enumerate(inputs)}
        if len(places) < len(inputs):
            raise ValueError("a replayed program needs distinct argument tensors")
        outputs = list(self.function(*inputs))
        identities, values = native._get_tensors_xla_device_data_node(outputs)
        self.arguments = [places.get(identity, value) for identity, value in zip(identities, values, strict=True)]
        aliased_before = native._xla_get_enable_alias_with_buffer_donor_config()
        native._xla_set_enable_alias_with_buffer_donor_config(True)
        try:
            self.graph = native._get_graph_hash(outputs)
            native._xla_warm_up_cache(outputs, [])
        finally:
            native._xla_set_enable_alias_with_buffer_donor_config(aliased_before)
        native._clear_pending_irs(str(self.device))
        # As a sync would. Otherwise the next program's first collective waits on this one's last, and drags it in.
        native._set_all_reduce_token(str(self.device), None)

    def __call__(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        if self.graph is None:
            self._trace(inputs)
        arguments = [inputs[item] if isinstance(item, int) else item for item in self.arguments]
        return tuple(torch_xla._XLAC._run_cached_graph(self.graph, arguments))
