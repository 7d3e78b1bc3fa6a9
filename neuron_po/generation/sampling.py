"""Answers from transformers' own generation. Their lengths change at every token, so this never runs on a compiler."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import GenerationConfig, LogitsProcessor, LogitsProcessorList, TopPLogitsWarper

from neuron_po.backends.selection import host_device
from neuron_po.data.tokenize.renderer import Renderer
from neuron_po.errors import RunFailed
from neuron_po.exporting.merging import merged_tensors
from neuron_po.model.describe import families
from neuron_po.model.describe.model_spec import ModelSpec
from neuron_po.model.weights.weights import Weights


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    temperature: float = 0.0
    """0 is greedy."""
    top_p: float = 1.0
    seed: int = 0

    def seed_of(self, row: int, place: int = 0) -> int:
        """For one answer to one row, so that it depends on neither the batch nor where a stopped command went on."""
        return int(np.random.RandomState([self.seed, row, place]).randint(2**31))


class Request(NamedTuple):
    ids: list[int]
    seed: int = 0
    continues_text: bool = False
    """The answer will be joined to a plain prompt, so a space that it opens with matters."""


class Completion(NamedTuple):
    text: str
    finish_reason: str
    """`stop`, or `length` where it met the token limit."""
    tokens: int = 0


def room_after(prompt: Sequence[int], model_spec: ModelSpec, most: int) -> int:
    """How many tokens the model can write before it runs out of positions."""
    if (positions := model_spec.longest_sequence) is None:
        return most
    if model_spec.stock_config.is_encoder_decoder:
        return min(most, positions - 1) if len(prompt) <= positions else 0
    return max(min(most, positions - len(prompt)), 0)


class _OwnDraws(LogitsProcessor):
    """Makes greedy decoding sample, each sequence from its own seed: argmax(logits + Gumbel noise) is a draw."""

    def __init__(self, sampling: Sampling, seeds: list[int], device: str) -> None:
        self.sampling = sampling
        self.generators = [torch.Generator(device).manual_seed(seed) for seed in seeds]

    def __call__(self, ids: Tensor, logits: Tensor) -> Tensor:
        if logits.isnan().any():
            raise RunFailed("The model's output is not finite. Check its weights, or set precision=float32.")
        if self.sampling.temperature == 0:
            return logits
        logits = logits / self.sampling.temperature
        if self.sampling.top_p < 1:
            logits = TopPLogitsWarper(self.sampling.top_p)(ids, logits)
        uniform = torch.stack([torch.empty_like(logits[0]).uniform_(generator=own) for own in self.generators])
        return logits - (-uniform.log()).log()


class Sampler:
    """The model with an adapter merged in, on the CPU or a GPU."""

    def __init__(
        self, model_spec: ModelSpec, renderer: Renderer, weights: Weights, flat: Tensor, precision: str
    ) -> None:
        self.model_spec, self.renderer, self.device = model_spec, renderer, host_device()
        self.has_encoder = model_spec.stock_config.is_encoder_decoder
        self.model = _merged_model(model_spec, weights, flat, getattr(torch, precision), self.device)
        # In place of the checkpoint's own, whose penalties and cut-offs would change what is drawn.
        self.model.generation_config = GenerationConfig(
            eos_token_id=renderer.stop_ids,
            pad_token_id=renderer.tokenizer.pad_token_id,
            decoder_start_token_id=families.decoder_start(model_spec.config) if self.has_encoder else None,
        )

    def write(self, requests: Sequence[Request], sampling: Sampling) -> list[Completion]:
        """As one batch, where the model allows it."""
        # Padding would pass through a recurrent or convolution layer's state.
        can_pad = len(requests) > 1 and self.model_spec.packing_mode.rows != "sequences"
        batches = defaultdict(list)
        for place, request in enumerate(requests):
            room = room_after(request.ids, self.model_spec, sampling.max_new_tokens)
            batches[room, None if can_pad else len(request.ids)].append(place)
        written: dict[int, Completion] = {}
        for (room, _), places in batches.items():
            batch = [requests[place] for place in places]
            outputs = self._generate(batch, sampling, room) if room else [[]] * len(batch)
            written.update(zip(places, map(self._decode, batch, outputs), strict=True))
        return [written[place] for place in range(len(requests))]

    def _generate(self, batch: list[Request], sampling: Sampling, room: int) -> list[list[int]]:
        width = max(len(request.ids) for request in batch)
        ids = torch.full((len(batch), width), self.renderer.tokenizer.pad_token_id)
        mask = torch.zeros_like(ids)
        for row, request in enumerate(batch):
            span = slice(len(request.ids)) if self.has_encoder else slice(width - len(request.ids), None)
            ids[row, span], mask[row, span] = torch.tensor(request.ids), 1
        draws = _OwnDraws(sampling, [request.seed for request in batch], self.device)
        output = self.model.generate(
            ids.to(self.device),
            attention_mask=mask.to(self.device),
            max_new_tokens=room,
            logits_processor=LogitsProcessorList([draws]),
        )
        return output[:, 1 if self.has_encoder else width :].tolist()

    def _decode(self, request: Request, output: list[int]) -> Completion:
        end = next((place for place, token in enumerate(output) if token in self.renderer.stop_ids), len(output))
        # SentencePiece drops a space at the start of whatever it decodes.
        context = request.ids if request.continues_text and not self.has_encoder else []
        before, whole = (
            self.renderer.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
            for ids in (context, context + output[:end])
        )
        return Completion(whole[len(before) :], "stop" if end < len(output) else "length", end)


@torch.no_grad()
def _merged_model(model_spec: ModelSpec, weights: Weights, flat: Tensor, dtype: torch.dtype, device: str) -> Any:
    model = model_spec.stock(dtype=dtype)
    tensors = {name: tensor.to(device) for name, tensor in merged_tensors(model_spec, weights, flat, dtype)}
    tensors |= {name: tensors[main] for name, main in model_spec.ties.items()}
    stored_buffers = [name for name in model_spec.buffers if name in weights.shapes]
    tensors |= {name: weights.read(name, model.get_buffer(name).dtype) for name in stored_buffers}
    model.load_state_dict(tensors, strict=False, assign=True)
    # A wrapper's other towers never run, but a model may ask any parameter for its device.
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if parameter.is_meta:
                setattr(module, name, nn.Parameter(torch.zeros(1, dtype=dtype)))
    return model.to(device).eval()


def answer(
    model_spec: ModelSpec,
    renderer: Renderer,
    weights: Weights,
    flat: Tensor,
    precision: str,
    prompts: list[list[int]],
    most: int,
) -> list[str]:
    """Greedy answers to a few prompts."""
    sampler = Sampler(model_spec, renderer, weights, flat, precision)
    return [sampler.write([Request(prompt)], Sampling(most))[0].text for prompt in prompts]
