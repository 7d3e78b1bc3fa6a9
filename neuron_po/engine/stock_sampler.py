"""Sampling for a model whose attention cannot be exchanged: transformers' generation, on the engine's own network."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from neuron_po.engine.draws import DrawSettings
from neuron_po.engine.engine import Engine
from neuron_po.engine.sampler import Answer
from neuron_po.engine.state import AdapterState
from neuron_po.model.describe import families
from neuron_po.model.network.forward import all_logits


def write(
    engine: Engine,
    state: AdapterState,
    answers: Sequence[Answer],
    settings: DrawSettings,
    stops: Callable[[list[int]], bool],
    slots: int,
) -> None:
    """As `Sampler.write`. Only prompts of one length go together: padding would pass through a recurrent state."""
    by_length = defaultdict(list)
    for answer in answers:
        if not answer.is_finished:
            by_length[len(answer.prompt)].append(answer)
    adapter = engine.programs.adapter_of(state.shard)
    with torch.no_grad(), engine.network.using(adapter):
        for same_length in by_length.values():
            for start in range(0, len(same_length), slots):
                _generate(engine, adapter, same_length[start : start + slots], settings, stops)


def _generate(
    engine: Engine,
    adapter: dict[str, Tensor],
    answers: list[Answer],
    settings: DrawSettings,
    stops: Callable[[list[int]], bool],
) -> None:
    network, put = engine.network, engine.backend.put
    model, head = network.model, network.model.get_output_embeddings()
    last_logits: list[Tensor] = []

    def keep_logits(hidden: Tensor) -> Tensor:
        last_logits[:] = [all_logits(network, adapter, hidden[:, -1])]
        return last_logits[0][:, None].clone()

    def draw(_: Tensor, scores: Tensor) -> Tensor:
        """Leaves greedy decoding one token to choose."""
        uniform = [0.0 if one.is_finished else one.uniforms[len(one.ids)] for one in answers]
        drawn = engine.programs.draw(
            last_logits[0], put(torch.tensor(uniform).float()), put(torch.tensor(settings)), True
        )
        for answer, token, (logp, entropy) in zip(answers, drawn.ids.tolist(), drawn.values.tolist(), strict=True):
            if not answer.is_finished:
                answer.add(token, logp, entropy, stops)
        return torch.nn.functional.one_hot(drawn.ids, scores.shape[1]).float()

    def are_finished(*_: Any, **__: Any) -> Tensor:
        return put(torch.tensor([answer.is_finished for answer in answers]))

    has_encoder = network.model_spec.stock_config.is_encoder_decoder
    # In place of the checkpoint's own, whose penalties and cut-offs would change what is drawn.
    model.generation_config = GenerationConfig(
        pad_token_id=0,
        decoder_start_token_id=families.decoder_start(network.model_spec.config) if has_encoder else None,
    )
    ids, stop_at_head = put(torch.tensor([answer.prompt for answer in answers])), head.forward
    head.forward = keep_logits
    try:
        model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            # After a prompt of one token, transformers 4.57 fills LFM2's cache wrongly.
            use_cache=ids.shape[1] > 1,
            max_new_tokens=max(len(answer.uniforms) for answer in answers),
            logits_processor=LogitsProcessorList([draw]),
            stopping_criteria=StoppingCriteriaList([are_finished]),
        )
    finally:
        head.forward = stop_at_head
