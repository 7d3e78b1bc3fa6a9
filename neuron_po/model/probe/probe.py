"""Choose a model's packing mode from its configuration: the cheapest under which a small copy scores as it should."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from neuron_po.backends.eager import Backend
from neuron_po.backends.selection import Choice
from neuron_po.data.examples import Example
from neuron_po.data.pack.batches import build_chain
from neuron_po.data.pack.format import BatchFormat
from neuron_po.errors import first_line
from neuron_po.model.describe import families
from neuron_po.model.describe.model_spec import ModelSpec
from neuron_po.model.describe.packing_mode import Logits, PackingMode, Rows
from neuron_po.model.network.forward import DeviceBatch, token_values
from neuron_po.model.network.network import Network
from neuron_po.model.probe.miniature import Miniature, smaller_configs

TOLERANCE = 2e-4
"""In a token's log-probability. Rounding stays under a tenth of it, and a token that sees too much is far above."""
# Each prompt's length and its answers'. All pass a copy's windows, and the examples fit one row together.
_LENGTHS = ((5, 4, 6), (8, 5, 3))
# A packed row may be longer than a model has positions, so the copy's is.
_ROW, _POSITIONS = 32, 24
_NOT_TESTED = "its packed scores equal its plain ones, but its family is not among those that shard"

_found: dict[str, PackingMode] = {}


def with_packing_mode(model_spec: ModelSpec) -> ModelSpec:
    model_spec.packing_mode = packing_mode_of(model_spec)
    return model_spec


def packing_mode_of(model_spec: ModelSpec) -> PackingMode:
    config = model_spec.config
    if config.model_type in families.FAMILIES and not model_spec.tower and families.is_causal(config):
        logits = Logits(families.logit_scale(config), getattr(config, "final_logit_softcapping", None))
        return PackingMode("trees", f"{config.model_type} is a tested family", shards=True, logits=logits)
    key = model_spec.stock_config.to_json_string(use_diff=False)
    if key not in _found:
        _found[key] = _probe(model_spec)
    return _found[key]


def _probe(model_spec: ModelSpec) -> PackingMode:
    trial, config = Trial(model_spec), model_spec.config
    logits = trial.logits()
    if model_spec.stock_config.is_encoder_decoder:
        packing_mode = PackingMode("encoder", "it is an encoder-decoder", logits=logits)
    elif reason := families.why_not_packed(config):
        packing_mode = PackingMode("sequences", reason, logits=logits)
    elif problem := trial.problem("trees", logits):
        packing_mode = PackingMode("sequences", f"when a small copy of it is packed, {problem}", logits=logits)
    else:
        shards = config.model_type in families.FAMILIES
        reason = f"its text tower, {config.model_type}, is a tested family" if shards else _NOT_TESTED
        return PackingMode("trees", reason, shards, logits)
    if problem := trial.problem(packing_mode.rows, logits):
        raise model_spec.refusal(
            f"a causal model ignores padding on the right, but with some in a small copy, {problem}"
        )
    return packing_mode


class Trial:
    """A small copy of a model, a few examples, and the scores that the stock model gives them one at a time."""

    def __init__(self, model_spec: ModelSpec) -> None:
        self.model_spec = model_spec
        draw = np.random.RandomState(0)
        self.examples = [
            Example(draw.randint(8, 16, prompt), [draw.randint(4, 16, answer) for answer in answers])
            for prompt, *answers in _LENGTHS
        ]
        problems = []
        for settings in smaller_configs(model_spec.stock_config, _POSITIONS):
            try:
                self.miniature = Miniature(type(model_spec.stock_config), settings)
                self.expected = torch.cat(list(self._plain_scores()))
                return
            except Exception as error:  # an unknown model can fail in any way
                problems.append(first_line(error))
        raise model_spec.refusal(f"transformers cannot run a small copy of it on text ({problems[1]})")

    @torch.no_grad()
    def _plain_logits(self, prompt: np.ndarray, answer: np.ndarray) -> Tensor:
        """[answer's tokens, vocabulary]"""
        model, config = self.miniature.model, self.miniature.config
        if config.is_encoder_decoder:
            shifted = [families.decoder_start(config), *answer[:-1]]
            inputs = {"input_ids": prompt, "decoder_input_ids": shifted}
        else:
            inputs = {"input_ids": [*prompt, *answer[:-1]]}
        tensors = {name: torch.tensor(np.array([ids])) for name, ids in inputs.items()}
        return model(**tensors, use_cache=False).logits[0, -len(answer) :].float()

    def _plain_scores(self) -> Iterator[Tensor]:
        for example in self.examples:
            for answer in example.answers:
                logps = self._plain_logits(example.prompt, answer).log_softmax(-1)
                yield logps[np.arange(len(answer)), answer]

    def logits(self) -> Logits:
        """Hand the model a tiny product and a huge one in place of its head's, and see what logits it makes."""
        tiny, huge = 2.0**-20, 2.0**20

        def known_products(head: Any, inputs: Any, products: Tensor) -> Tensor:
            known = torch.full_like(products, tiny)
            known[..., 1] = huge
            return known

        with self.miniature.model.get_output_embeddings().register_forward_hook(known_products):
            from_tiny, from_huge = self._plain_logits(self.examples[0].prompt, np.array([8]))[0, :2].tolist()
        scale = from_tiny / tiny
        is_capped = from_huge < huge * scale / 2
        return Logits(self._stated(scale), self._stated(from_huge) if is_capped else None)

    def _stated(self, measured: float) -> float:
        """The real configuration's own number for a factor. One that followed from the copy's sizes would be wrong."""
        numbers = [
            value for value in self.model_spec.config.to_dict().values() if type(value) in (int, float) and value
        ]
        for factor in (1.0, *numbers, *(1 / number for number in numbers)):
            if math.isclose(factor, measured, rel_tol=1e-6):
                return factor
        raise self.model_spec.refusal("it changes its head's logits by more than a stated scale and a soft cap")

    def prepare(self, packing_mode: PackingMode) -> tuple[Network, DeviceBatch, np.ndarray]:
        """The copy as the trainer would run it, the examples as a batch, and the indices of their scored tokens."""
        small = ModelSpec(self.model_spec.source, self.miniature.config, None, None, None, False, ignored=["*"])
        small.packing_mode = packing_mode
        network = Network(small, Backend(Choice("cpu", "a probe", "float32")), self.miniature)
        rows = [[0, 1]] if packing_mode.rows == "trees" else [[0], [1]]
        width = _ROW if packing_mode.rows == "trees" else _ROW // 2
        (batch,) = build_chain(BatchFormat(len(rows), width, kind=packing_mode.rows), self.examples, rows).batches
        prompts = None if batch.prompts is None else torch.from_numpy(batch.prompts)
        return network, DeviceBatch(torch.from_numpy(batch.tokens), prompts), batch.entries.token

    @torch.no_grad()
    def problem(self, rows: Rows, logits: Logits) -> str | None:
        try:
            network, batch, scored = self.prepare(PackingMode(rows, "on trial", logits=logits))
            scores = token_values(network, {}, batch)[scored, 0]
        except Exception as error:  # an unknown model can fail in any way
            return f"it fails ({first_line(error)})"
        return None if torch.allclose(scores, self.expected, rtol=0, atol=TOLERANCE) else "its scores change"
