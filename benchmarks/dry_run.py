"""Take a job's real steps on torch-xla without running a graph: each is traced once, and its calls are counted."""

import uuid
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks.graphs import Cost, cost_of
from neuron_po.data.schedule import Schedule
from neuron_po.distributed.mesh import Mesh
from neuron_po.distributed.ranks import Ranks
from neuron_po.engine.engine import Engine
from neuron_po.learner.learner import Learner
from neuron_po.learner.open import Model
from neuron_po.model.describe.model_spec import ModelSpec
from neuron_po.planning.setup import Setup
from neuron_po.training.reference import ReferenceScores
from neuron_po.training.steps import Steps
from tests.xla.tracing import hlo, world_of

# Tensors with more numbers are weights or the optimizer's state, which are never read.
LARGE = 1 << 20


@dataclass
class Graph:
    cost: Cost
    outputs: tuple[Tensor, ...]
    calls: Counter[str]
    """In the `reference` pass and in the `steps`."""


class Zeros:
    """Weights that take no memory."""

    def __init__(self, model_spec: ModelSpec) -> None:
        self.shapes = {name: list(shape) for name, shape in model_spec.parameters.items()}

    def read(self, name: str, dtype: torch.dtype, index: np.ndarray | None = None, dim: int = 0) -> Tensor:
        shape = list(self.shapes[name])
        shape[dim] = shape[dim] if index is None else len(index)
        return _zeros(shape, dtype)


class DryRun:
    """The first rank's part. On a chip all ranks run the same graphs as often."""

    def __init__(self, setup: Setup) -> None:
        from neuron_po.backends.xla import XlaBackend

        self.setup, self.phase = setup, ""
        self.graphs: list[Graph] = []
        with world_of(setup.layout.world):
            backend = XlaBackend(setup.choice, False, Mesh.consecutive(0, setup.layout))
            backend.put, backend.program = _put, self._program
            self.engine = Engine(setup.spec(setup.model_spec, trains=True), backend, Zeros(setup.model_spec))

    def _program(self, function: Callable[..., Any]) -> Callable[..., Any]:
        graph = None

        def run(*inputs: Tensor) -> tuple[Tensor, ...]:
            nonlocal graph
            if graph is None:
                graph = self._trace(function(*inputs))
                self.graphs.append(graph)
            graph.calls[self.phase] += 1
            return graph.outputs

        return run

    def _trace(self, outputs: tuple[Tensor, ...]) -> Graph:
        vocabulary = self.setup.model_spec.config.vocab_size // self.setup.layout.tensor
        cost = cost_of(hlo(list(outputs)), vocabulary, self.setup.job.lora.rank)
        return Graph(cost, tuple(_put(_zeros(one.shape, one.dtype)) for one in outputs), Counter())

    def train(self, schedule: Schedule) -> list[Graph]:
        """The graphs that it took."""
        for graph in self.graphs:
            graph.calls.clear()
        model, reference = Model(schedule.examples.job), ReferenceScores(schedule)
        vars(model).update(setup=self.setup, adapter=torch.zeros(self.setup.model_spec.trainable_count))
        device: Any = SimpleNamespace(ranks=Ranks(), engine=lambda *_: self.engine)
        with world_of(self.setup.layout.world):
            learner = Learner.on(model, device, trains=True)
            self.phase = "reference"
            reference.compute(learner, uuid.uuid4().hex, lambda: None)
            self.phase, steps = "steps", Steps(schedule, learner, reference)
            for number in range(schedule.steps):
                steps.train(number)
        return [graph for graph in self.graphs if graph.calls]


def _zeros(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.zeros((), dtype=dtype).expand(*shape)


def _put(tensor: Tensor) -> Tensor:
    from torch_xla.core.xla_builder import create_placeholder_tensor

    return create_placeholder_tensor(tensor.shape, tensor.dtype) if tensor.numel() > LARGE else tensor.to("xla")
