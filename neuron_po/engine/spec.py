"""All that changes a graph, and nothing else."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

from torch import Tensor

from neuron_po.backends.selection import Choice
from neuron_po.data.pack.format import BatchFormat
from neuron_po.distributed.mesh import Layout
from neuron_po.files import digest_json
from neuron_po.model.describe.model_spec import ModelSpec

POOL_ROWS = 4

GRAPH_VERSION = 2
"""Part of every cache key. tests/xla/test_graph_version.py fails until a change to a graph has raised it."""


@dataclass(frozen=True)
class TracedLoss:
    """The loss that the engine is handed. The names are labels: equal names must mean equal operations."""

    objective: str
    names: tuple[str, ...]
    choices: tuple[str, ...]
    token_scores: Callable[[Tensor], Tensor]
    """From each token's log-probability to what it adds to its answer's score."""
    example_losses: Callable[[Tensor, Tensor, Tensor], Tensor] | None
    """From the answers' sums, their stacked `LossContext` and the hyperparameters. None for a loss on the host."""
    context_fields: int
    hyperparameters: int
    needs_collision: bool = False
    is_tempered: bool = False
    """Whether log-probabilities are taken at a temperature, which is then an input."""


@dataclass(frozen=True)
class DecodeFormat:
    """The shapes of `decode`, for one copy of the model."""

    slots: int
    tokens: int
    """In each slot's cache: whole rows, so that most limits on an answer's length share one graph."""
    pool_chains: int
    """The tries of prompts that the pool holds. With two or more, one is replaced while slots still read another."""

    @classmethod
    def of(cls, format: BatchFormat, slots: int, max_new_tokens: int) -> "DecodeFormat":
        tokens = math.ceil(max_new_tokens / format.tokens) * format.tokens
        return cls(slots, tokens, max(POOL_ROWS // format.context_rows, 2))


@dataclass(frozen=True)
class EngineSpec:
    model_spec: ModelSpec
    choice: Choice
    layout: Layout
    format: BatchFormat
    loss: TracedLoss
    trains: bool = True
    gradient_checkpointing: bool = False
    model_dropout: bool = False
    balances_routers: bool = False
    replay: bool = False
    decoding: DecodeFormat | None = None
    """For a job that samples."""

    @property
    def has_dropout(self) -> bool:
        return self.model_spec.dropout > 0 or self.model_dropout

    def adapter_record(self) -> dict[str, Any]:
        model_spec = self.model_spec
        ranks = [(target.module, target.rank) for target in model_spec.targets]
        return {
            "trained_token_rows": len(model_spec.tokens),
            "lora": {
                "rank": max((rank for _, rank in ranks), default=0),
                "modules": sorted({module.rpartition(".")[2] for module, _ in ranks}),
                "layout": digest_json(ranks)[:12],
                "dropout": model_spec.dropout,
            },
        }

    def record(self) -> dict[str, Any]:
        """Its part of a cache record, which holds the model's configuration besides."""
        choice, format, layout = self.choice, self.format, self.layout
        return self.adapter_record() | {
            "training": True,
            "programs": f"graph version {GRAPH_VERSION}",
            "backend": choice.name,
            "target": choice.chip.name if choice.chip else None,
            "precision": choice.precision,
            "objective": self.loss.objective,
            "losses": list(self.loss.names),
            "loss_choices": list(self.loss.choices),
            "router_aux_loss": self.balances_routers,
            "shape": [format.rows, format.tokens],
            "context": format.context_rows * format.tokens,
            "scored_tokens": format.scored_tokens,
            "answers": format.answers,
            "rows_hold": format.kind,
            "world_size": layout.world,
            "num_neuron_cores_per_node": layout.per_node,
            "tensor_parallel_size": layout.tensor,
            "gradient_checkpointing": self.gradient_checkpointing,
            "model_dropout": self.model_dropout,
            "replay": self.replay,
            "decoding": self.decoding and asdict(self.decoding),
        }
