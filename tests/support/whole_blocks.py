"""Trace a sharded model's blocks as the `neuron` backend has them traced, with any graph break an error."""

import torch

from neuron_po.backends.eager import Backend
from neuron_po.backends.selection import Choice
from neuron_po.distributed.mesh import Layout, Mesh
from tests.support import parity
from tests.support.exports import Opened


class Tracing(Backend):
    """The first of two ranks. A sum doubles its part, as nothing here looks at the numbers."""

    def __init__(self):
        super().__init__(Choice("cpu", "a test", "float32"), Mesh.consecutive(0, Layout(2, 2, 2)))
        self.gathers_cheaply, self.graphs = False, []

    def _all_reduce(self, tensor, scope, op):
        return 2 * tensor

    def number(self, value):
        return torch.tensor([value])

    def compile_block(self, forward):
        return torch.compile(forward, backend=self._keep, fullgraph=True, dynamic=False)

    def _keep(self, graph, _):
        self.graphs.append(graph)
        return graph


def count_graphs(model, **keys):
    """Of a training pass, with the pass before it that counts a mixture's load."""
    torch.compiler.reset()
    opened, backend = Opened(model, **keys), Tracing()
    parity.on_rank(
        opened.model_spec, opened.weights, opened.flat, backend, aux=bool(opened.model_spec.router_aux_loss_coef)
    )
    return len(backend.graphs)
