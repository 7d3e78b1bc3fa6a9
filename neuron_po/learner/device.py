"""A rank's device, and the model that is loaded on it."""

import gc
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from neuron_po.backends.eager import Backend
from neuron_po.distributed.ranks import Ranks
from neuron_po.engine.engine import Engine
from neuron_po.learner.graphs import Graphs
from neuron_po.learner.open import Model

SMALL_MODEL_WEIGHTS = 10**7


@dataclass
class Device:
    backend: Backend
    ranks: Ranks
    graphs: Graphs
    sibling: Engine | None = None
    """An engine on the same backend and base model, whose frozen weights serve here too."""
    _loaded: tuple[list[Any], Engine] | None = None

    def engine(self, model: Model, trains: bool) -> Engine:
        """Models that differ only in their adapters' values and their hyperparameters share one."""
        if self._loaded is None or not self.holds(model, trains):
            self.unload()
            if sum(map(math.prod, model.model_spec.stored_shapes().values())) > SMALL_MODEL_WEIGHTS:
                # A network has reference cycles, so an earlier command's may still be in memory.
                gc.collect()
            engine = Engine(model.setup.spec(model.model_spec, trains), self.backend, model.weights, self.sibling)
            self._loaded = _engine_key(model), engine
        return self._loaded[1]

    def holds(self, model: Model, trains: bool) -> bool:
        if self._loaded is None:
            return False
        key, engine = self._loaded
        return key == _engine_key(model) and (engine.spec.trains or not trains)

    def unload(self) -> None:
        """The model leaves the device once no learner holds it."""
        if self._loaded:
            self._loaded = None
            gc.collect()


def _engine_key(model: Model) -> list[Any]:
    model_spec = model.model_spec
    graphs = model.setup.spec(model_spec, trains=True).record()
    # A start adapter that holds whole weights is loaded with the frozen ones.
    frozen = [model_spec.source, model_spec.changes_frozen_weights and model_spec.adapter]
    return [frozen, model_spec.public_config(), model_spec.targets, model_spec.tokens, graphs]


@contextmanager
def open_device(graphs: Graphs) -> Iterator[Device]:
    with graphs.device() as backend:
        yield Device(backend, graphs.ranks, graphs)
