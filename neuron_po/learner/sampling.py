"""From prompts' token ids to answers' texts, on all ranks together."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from neuron_po.backends.eager import Backend
from neuron_po.backends.selection import Choice
from neuron_po.data.prompts import Prompt
from neuron_po.distributed.mesh import Layout
from neuron_po.distributed.ranks import Ranks
from neuron_po.engine import stock_sampler
from neuron_po.engine.draws import DrawSettings
from neuron_po.engine.engine import Engine
from neuron_po.engine.sampler import Answer, Sampler
from neuron_po.engine.spec import DecodeFormat
from neuron_po.engine.state import AdapterState
from neuron_po.errors import Diverged, Refused
from neuron_po.job import Job, load_job
from neuron_po.job.on_policy import Rollout
from neuron_po.learner.open import Model
from neuron_po.model.describe.model_spec import ModelSpec

# Enough of a prompt's end to decode an answer after it: a character may span several tokens.
CONTEXT_TOKENS = 8
MOST_ANSWERS = 1000
ANSWERS_A_PROMPT = 4
"""Where neither the caller nor the job says, and nothing is trained on them."""
RESPONSES, FINISH_REASONS, TOKEN_IDS, LOGPROBS = "responses", "finish_reasons", "token_ids", "logprobs"


@dataclass
class Completion:
    text: str
    """All that the model wrote before its stop token or stop string, special tokens included."""
    finish_reason: str
    """`stop`, or `length` where it met the token limit."""
    token_ids: list[int] = field(default_factory=list)
    """With those that stopped it."""
    logprobs: list[float] = field(default_factory=list)
    """The model's own, whatever the temperature."""
    entropy: float = 0.0
    """Summed over its tokens."""


def seed_of(*numbers: int) -> int:
    """For one answer, so that it depends on neither the batch nor where a stopped command went on."""
    return int(np.random.RandomState(list(numbers)).randint(2**31))


def require_writer(job: Job) -> None:
    if job.objective.is_reward_model:
        raise Refused("A reward model writes no text. Give it to `score`, `rank` or `evaluate --judge`.")


def rollout_of(job: Job, given: Mapping[str, Any]) -> Rollout:
    """A caller's own settings win over the job's `rollout`."""
    own = job.rollout.given() if job.rollout else {}
    if not job.reward:
        own = {"n": ANSWERS_A_PROMPT} | own
    chosen = own | {key: value for key, value in given.items() if value is not None}
    # Only training is limited in how many answers a prompt has.
    count = chosen.pop("n", job.sampling.n)
    if not isinstance(count, int) or not 1 <= count <= MOST_ANSWERS:
        raise Refused(f"n: needs a whole number from 1 to {MOST_ANSWERS} (got {count!r}).")
    rollout = load_job({"type": "sft", "model": "any", "rollout": chosen}).sampling.model_copy(update={"n": count})
    if rollout.temperature == 0 and rollout.n > 1:
        raise Refused("temperature: at 0 all of a prompt's answers are the same. Raise it, or ask for one: -n 1.")
    return rollout


def as_prompt_records(prompts: Any) -> Any:
    """In a list, a bare text or a list of chat turns is a prompt."""
    if not isinstance(prompts, list | tuple):
        return prompts
    return [{"prompt": prompt} if isinstance(prompt, str | list) else prompt for prompt in prompts]


def answered(prompt: Prompt, group: list[Completion], logprobs: bool) -> dict[str, Any]:
    """The record that `generate` writes."""
    added = {RESPONSES: [one.text for one in group], FINISH_REASONS: [one.finish_reason for one in group]}
    if logprobs:
        return (
            prompt.output
            | added
            | {TOKEN_IDS: [one.token_ids for one in group], LOGPROBS: [one.logprobs for one in group]}
        )
    return prompt.output | added


def most_new_tokens(prompt: Sequence[int], model_spec: ModelSpec, limit: int) -> int:
    """How many tokens the model can write before it runs out of positions."""
    if (positions := model_spec.longest_sequence) is None:
        return limit
    if model_spec.stock_config.is_encoder_decoder:
        return min(limit, positions - 1) if len(prompt) <= positions else 0
    return max(min(limit, positions - len(prompt)), 0)


class Completer:
    def __init__(self, model: Model, engine: Engine, ranks: Ranks) -> None:
        require_writer(model.job)
        self.model, self.engine, self.ranks, self.renderer = model, engine, ranks, model.renderer

    def complete(
        self,
        state: AdapterState,
        prompts: Sequence[Sequence[int]],
        seeds: Sequence[int],
        rollout: Rollout,
        continues_text: Sequence[bool] | None = None,
    ) -> list[Completion]:
        """One answer to each prompt. `continues_text`: it joins a plain prompt, so an opening space counts."""
        rollout = rollout.model_copy(update={"stop": [*rollout.stop, *self.renderer.stop_strings]})
        answers = [self._blank(prompt, seed, rollout) for prompt, seed in zip(prompts, seeds, strict=True)]
        self._require_room([answer.prompt for answer in answers if not answer.is_finished])
        mesh, copies = self.engine.backend.mesh, self._copies_of(answers)
        self._write(state, [one for one, copy in zip(answers, copies, strict=True) if copy == mesh.data_rank], rollout)
        completions = {
            str(place): asdict(self._completion(answer, rollout.stop, bool(continues_text and continues_text[place])))
            for place, answer in enumerate(answers)
            if copies[place] == mesh.data_rank
        }
        for group in mesh.tensor_groups if mesh.data_size > 1 else ():
            completions |= self.ranks.share(completions, group[0])
        found = [Completion(**completions[str(place)]) for place in range(len(answers))]
        if not all(math.isfinite(sum(one.logprobs)) for one in found):
            raise Diverged("The model's output is not finite. Check its weights, or set precision=float32.")
        return found

    def _blank(self, prompt: Sequence[int], seed: int, rollout: Rollout) -> Answer:
        tokens = most_new_tokens(prompt, self.model.model_spec, rollout.max_new_tokens)
        # Of equally likely tokens, greedy decoding takes the first.
        uniforms = np.random.RandomState(seed).random_sample(tokens) * (rollout.temperature > 0)
        return Answer(tuple(map(int, prompt)), uniforms)

    def _require_room(self, prompts: list[tuple[int, ...]]) -> None:
        format, longest = self.engine.format, max(map(len, prompts), default=0)
        if (
            self.model.model_spec.takes_forest
            and not self.engine.backend.skips_padding
            and longest > format.example_tokens
        ):
            rows = math.ceil((longest + format.spare_tokens) / format.tokens)
            remedy = f"shape=[1,{rows * format.tokens}]"
            remedy = remedy if self.model.setup.cannot_chain_rows else f"context={rows * format.tokens}"
            raise Refused(f"A prompt has {longest} tokens, and the graphs hold {format.example_tokens}. Add {remedy}")

    def _copies_of(self, answers: list[Answer]) -> list[int]:
        """Which copy of the model writes each answer. In sorted order, prompts that share an opening stay together."""
        order = sorted(range(len(answers)), key=lambda place: answers[place].prompt)
        copies = np.zeros(len(answers), int)
        copies[order] = np.arange(len(answers)) * self.engine.backend.mesh.data_size // max(len(answers), 1)
        return copies.tolist()

    def _write(self, state: AdapterState, answers: list[Answer], rollout: Rollout) -> None:
        engine, settings = self.engine, DrawSettings.of(rollout.temperature, rollout.top_p)

        def stops(ids: list[int]) -> bool:
            if ids[-1] in self.renderer.stop_ids or not rollout.stop:
                return ids[-1] in self.renderer.stop_ids
            # No token is shorter than a byte.
            end = self.renderer.answer_text(ids[-max(len(stop.encode()) for stop in rollout.stop) - 1 :])
            return any(stop in end for stop in rollout.stop)

        if self.model.model_spec.takes_forest:
            sampler = Sampler.of(engine, DecodeFormat.of(engine.format, rollout.slots, rollout.max_new_tokens))
            sampler.write(state, answers, settings, stops, self._greatest)
        elif engine.backend.skips_padding:
            stock_sampler.write(engine, state, answers, settings, stops, rollout.slots)
        else:
            host = self._on_host
            stock_sampler.write(host, host.load(state.weights.cpu()), answers, settings, stops, rollout.slots)

    def _greatest(self, number: int) -> int:
        """A chip's ranks all run the same graph at the same time."""
        in_lock_step = self.engine.backend.choice.chip and self.engine.backend.mesh.data_size > 1
        return int(self.ranks.gather(number).max()) if in_lock_step else int(number)

    @cached_property
    def _on_host(self) -> Engine:
        """transformers' generation changes shapes at every token, so it cannot run where graphs are compiled."""
        choice = Choice("cpu", "this model samples on the host", self.engine.backend.choice.precision)
        spec = replace(self.engine.spec, choice=choice, layout=Layout(), trains=False)
        return Engine(spec, Backend(choice), self.model.weights)

    def _completion(self, answer: Answer, stop_strings: list[str], continues_text: bool) -> Completion:
        text = self.renderer.answer_text(answer.ids, list(answer.prompt[-CONTEXT_TOKENS:]) if continues_text else None)
        end = min((text.index(stop) for stop in stop_strings if stop in text), default=len(text))
        reason = "stop" if answer.has_stopped else "length"
        return Completion(text[:end], reason, answer.ids, answer.logps, sum(answer.entropies))
