"""A model on its way to the device: checked and given its start adapter first, loaded when it is needed."""

from dataclasses import asdict, dataclass
from typing import Any

import torch
import xxhash
from torch import Tensor

from neuron_po.backends.eager import Backend
from neuron_po.backends.hardware import installed
from neuron_po.distributed.ranks import Ranks
from neuron_po.engine.engine import Engine
from neuron_po.engine.spec import GRAPH_VERSION
from neuron_po.files import digest_json
from neuron_po.learner.passes import Passes
from neuron_po.model.describe.model_spec import ModelSpec
from neuron_po.model.weights.adapter import start_values
from neuron_po.model.weights.weights import Weights
from neuron_po.planning.setup import Setup


@dataclass
class Model:
    model_spec: ModelSpec
    weights: Weights
    start: Tensor

    @classmethod
    def open(cls, setup: Setup, model_spec: ModelSpec, ranks: Ranks) -> "Model":
        weights = Weights(model_spec.source)
        weights.require(model_spec.stored_shapes())
        return cls(model_spec, weights, start_values(model_spec, weights, setup.job.train.seed))

    def load(self, setup: Setup, backend: Backend, ranks: Ranks, trains: bool) -> Passes:
        engine = Engine(setup.spec(self.model_spec, trains), backend, self.weights)
        return Passes(engine, setup.job.objective, setup.job.packing, ranks)

    def scoring_context(self, setup: Setup, identity: dict[str, Any]) -> str:
        """A digest of all but the token ids that moves a score's last bits."""
        # A new LoRA adds exactly nothing, so its seed, rank and alpha do not count. Token rows do.
        lora = sum(target.rank * (target.inputs + target.outputs) for target in self.model_spec.targets)
        start = self.start[0 if self.model_spec.adapter else lora :].numpy().tobytes()
        quantization = self.model_spec.quantization
        return digest_json(
            [
                identity["reference"] or [identity["model"], identity["adapter"]],
                [xxhash.xxh3_128_hexdigest(start), self.model_spec.tokens, identity["loss.ld_alpha"]],
                [setup.choice.name, setup.choice.precision, asdict(setup.format), asdict(setup.layout)],
                [setup.job.replays, setup.job.objective.needs_collision, quantization and quantization.record()],
                [setup.compiler and setup.compiler.identity(), installed("torch"), installed("transformers")],
                [GRAPH_VERSION, torch.get_num_threads(), torch.backends.cpu.get_cpu_capability()],
            ]
        )
