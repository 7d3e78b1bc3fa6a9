"""The host's side of sampling: keep the slots filled, drive `decode`, and look for the answers' ends."""

import math
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from neuron_po.engine.calling import OnDevice
from neuron_po.engine.draws import DrawSettings
from neuron_po.engine.engine import Engine
from neuron_po.engine.key_values import KeyValues
from neuron_po.engine.pool import NO_ANCHOR, Pooled, Wave, waves_of
from neuron_po.engine.programs import Pool
from neuron_po.engine.spec import DecodeFormat
from neuron_po.engine.state import AdapterState
from neuron_po.model.network.decoding import Slots

# Reading results makes the host wait for the device, so a compiled backend is read only after so many steps.
STEPS_BETWEEN_READS = 4
CACHE_GROWTH = 64


@dataclass(eq=False)
class Answer:
    prompt: tuple[int, ...]
    uniforms: np.ndarray
    """One for each token that it may have."""
    ids: list[int] = field(default_factory=list)
    logps: list[float] = field(default_factory=list)
    entropies: list[float] = field(default_factory=list)
    has_stopped: bool = False

    @property
    def is_finished(self) -> bool:
        return self.has_stopped or len(self.ids) == len(self.uniforms)

    def add(self, token: int, logp: float, entropy: float, stops: Callable[[list[int]], bool]) -> None:
        self.ids.append(token)
        self.logps.append(logp)
        self.entropies.append(entropy)
        self.has_stopped = not math.isfinite(logp) or stops(self.ids)


@dataclass
class _Slot:
    answer: Answer
    pooled: Pooled
    anchor: int


@dataclass
class SlotUse:
    """Over the steps during which some answer waited for a slot."""

    working: int = 0
    total: int = 0


class Sampler:
    """Slots and a pool on one copy of the model. With fixed shapes they keep their buffers from call to call."""

    def __init__(self, engine: Engine, format: DecodeFormat) -> None:
        self.engine, self.format, self.backend = engine, format, engine.backend
        self._decode = OnDevice(engine.programs.decode, self.backend)
        self.use = SlotUse()
        self._pooled: list[Pooled] = []
        self._caches: list[Tensor] = []

    @classmethod
    def of(cls, engine: Engine, format: DecodeFormat) -> "Sampler":
        """An engine keeps the last one, with its graphs and buffers."""
        if engine.sampler is None or engine.sampler.format != format:
            engine.sampler = cls(weakref.proxy(engine), format)
        return engine.sampler

    def warm_up(self) -> None:
        """Meet its graphs once. A device that only extracts graphs returns junk, so nothing is read."""
        state = self.engine.load_zeros()
        (wave,) = waves_of([[0]], self.engine.format, self.backend.skips_padding)
        self._prefill(state, wave, min(self.engine.format.context_rows, 2), [])
        ((_, values),) = self._steps(state, [None] * self.format.slots, DrawSettings.of(1.0, 1.0), 1)
        values.cpu()

    def write(
        self,
        state: AdapterState,
        answers: Sequence[Answer],
        settings: DrawSettings,
        stops: Callable[[list[int]], bool],
        greatest: Callable[[int], int] = int,
    ) -> None:
        """Fill the answers in. `greatest` gives a number's maximum over the copies that must run in lock step."""
        by_prompt: dict[tuple[int, ...], list[Answer]] = {}
        for answer in answers:
            if not answer.is_finished:
                by_prompt.setdefault(answer.prompt, []).append(answer)
        prompts = sorted(by_prompt)
        waves = deque(waves_of(prompts, self.engine.format, self.backend.skips_padding))
        waiting: deque[_Slot] = deque()
        slots: list[_Slot | None] = [None] * self.format.slots
        while True:
            busy = [slot.pooled for slot in (*slots, *waiting) if slot]
            has_room = self.backend.skips_padding or len(set(busy)) < self.format.pool_chains
            wave = waves.popleft() if waves and has_room and len(waiting) < slots.count(None) else None
            if length := greatest(wave.length if wave else 0):
                pooled = self._prefill(state, wave, length, busy)
                for number, anchor in sorted(pooled.anchors.items()):
                    waiting.extend(_Slot(answer, pooled, anchor) for answer in by_prompt[prompts[number]])
                continue
            slots = [slot or (waiting.popleft() if waiting else None) for slot in slots]
            if not greatest(any(slots)):
                break
            slots = self._compacted(slots) if self.backend.skips_padding else slots
            working, steps = self._advance(state, slots, settings, stops)
            if waiting or waves:
                self.use.working += working
                self.use.total += steps * len(slots)
            slots = [None if slot is None or slot.answer.is_finished else slot for slot in slots]
        if self.backend.skips_padding:
            self._pooled, self._caches = [], []

    def _prefill(self, state: AdapterState, wave: Wave | None, length: int, busy: list[Pooled]) -> Pooled:
        """Score a wave into the place of one that no slot reads. With no wave, only keep in step with the others."""
        backend, rows = self.backend, self.engine.format.context_rows
        free = next((one for one in self._pooled if one not in busy), None)
        reuses = free and wave and not backend.skips_padding
        key_values = free.key_values if free and reuses else KeyValues(rows, backend)
        chain = (wave or Wave(self.engine.format, [], [], length)).chain(length)
        self.engine.prefill(state, chain, key_values)
        pooled = Pooled.of(chain, key_values, backend.skips_padding)
        if backend.skips_padding:
            self._pooled = [*(one for one in self._pooled if one in busy), pooled]
        elif not self._pooled:
            empty = (
                Pooled(key_values.zeros_like(), pooled.keys[:, :0], {}, 0) for _ in range(self.format.pool_chains - 1)
            )
            self._pooled = [pooled, *empty]
        elif reuses:
            self._pooled = [pooled if one is free else one for one in self._pooled]
        return pooled

    def _compacted(self, slots: list[_Slot | None]) -> list[_Slot | None]:
        """The last working slots move into the idle ones, so that a step can leave those out."""
        working, slots = len(slots) - slots.count(None), list(slots)
        holes = [place for place in range(working) if slots[place] is None]
        last = [place for place in range(working, len(slots)) if slots[place]]
        for hole, place in zip(holes, last, strict=True):
            slots[hole], slots[place] = slots[place], None
            for cache in self._caches if place < len(self._caches[0]) else ():
                cache[hole] = cache[place]
        return slots

    def _advance(
        self, state: AdapterState, slots: list[_Slot | None], settings: DrawSettings, stops: Callable[[list[int]], bool]
    ) -> tuple[int, int]:
        """Take a few steps and read them. Returns the tokens that were kept, and the steps."""
        running = list(filter(None, slots)) if self.backend.skips_padding else slots
        count = 1 if self.backend.skips_padding else STEPS_BETWEEN_READS
        steps, kept = self._steps(state, running, settings, count), 0
        for ids, values in steps:
            for slot, token, (logp, entropy) in zip(running, ids.cpu().tolist(), values.cpu().tolist(), strict=True):
                if slot and not (answer := slot.answer).is_finished:
                    answer.add(token, logp, entropy, stops)
                    kept += 1
        return kept, len(steps)

    def _steps(
        self, state: AdapterState, slots: Sequence[_Slot | None], settings: DrawSettings, count: int
    ) -> list[tuple[Tensor, Tensor]]:
        """Each step's ids and values, still on the device. A drawn token goes to the next step without the host."""
        put, is_fixed = self.backend.put, not self.backend.skips_padding
        pool, offsets = self._pool(slots)
        numbers, previous = put(torch.tensor(settings)), put(torch.zeros(len(slots), dtype=torch.int64))
        seeks_threshold = is_fixed or settings.least_threshold < settings.most_threshold
        results = []
        for ahead in range(count):
            inputs = [_inputs(slot, offsets, ahead) for slot in slots]
            stacked = torch.tensor([own for own, _ in inputs]).t().contiguous()
            uniform = torch.tensor([number for _, number in inputs], dtype=torch.float32)
            caches = self._caches_for(len(slots), int(Slots(*stacked).cached.max()) + 1)
            drawn, caches = self._decode(
                state.shard,
                state.zero_loras,
                put(stacked),
                previous,
                pool,
                caches,
                put(uniform),
                numbers,
                seeks_threshold,
            )
            self._caches, previous = caches if is_fixed else self._caches, drawn.ids
            results.append((drawn.ids, drawn.values))
        return results

    def _pool(self, slots: Sequence[_Slot | None]) -> tuple[Pool, dict[Pooled, int]]:
        """And what each wave's indices are shifted by, so that no two waves share one."""
        starts = np.cumsum([0, *(one.size for one in self._pooled)]).tolist()
        offsets = dict(zip(self._pooled, starts, strict=False))
        buffers = [buffer for one in self._pooled for buffer in one.key_values.buffers]
        if not self.backend.skips_padding:
            keys = np.concatenate([one.whole_keys(offset) for one, offset in offsets.items()], 1)
            return Pool(self.backend.put(torch.from_numpy(keys)), buffers, None), offsets
        parts, spans = [], []
        for number, (one, offset) in enumerate(offsets.items()):
            seen, own = one.seen_keys(offset, [slot.anchor for slot in slots if slot and slot.pooled is one])
            parts.append(seen)
            spans += [(number, *span) for span in own]
        return Pool(self.backend.put(torch.from_numpy(np.concatenate(parts, 1))), buffers, torch.tensor(spans)), offsets

    def _caches_for(self, slots: int, tokens: int) -> list[Tensor]:
        """With fixed shapes, all of them. Otherwise views of what is in use, which `decode` writes through."""
        backend, shapes = self.backend, self.engine.programs.key_value_layout.shapes
        if not backend.skips_padding:
            sizes = [(self.format.slots, heads, self.format.tokens, width) for _, heads, _, width in shapes]
            self._caches = self._caches or [backend.donated(torch.zeros(size, dtype=backend.dtype)) for size in sizes]
            return self._caches
        if not self._caches:
            self._caches = [
                backend.put(torch.zeros(0, heads, 0, width, dtype=backend.dtype)) for _, heads, _, width in shapes
            ]
        held_slots, _, held_tokens, _ = self._caches[0].shape
        if slots > held_slots or tokens > held_tokens:
            more_tokens = max(CACHE_GROWTH, held_tokens // 2) * (tokens > held_tokens)
            for place, cache in enumerate(self._caches):
                self._caches[place] = torch.nn.functional.pad(
                    cache, (0, 0, 0, more_tokens, 0, 0, 0, max(slots - held_slots, 0))
                )
        return [cache[:slots, :, :tokens] for cache in self._caches]


def warm_up(engine: Engine) -> None:
    """Meet every graph of the engine's spec once."""
    engine.warm_up()
    if engine.spec.decoding:
        Sampler.of(engine, engine.spec.decoding).warm_up()


def _inputs(slot: _Slot | None, offsets: dict[Pooled, int], ahead: int) -> tuple[Slots, float]:
    """For the step that lies `ahead` steps after the last one that was read."""
    if slot is None:
        return Slots(ids=0, position=0, cached=0, anchor=NO_ANCHOR), 0.0
    answer = slot.answer
    # Past its last token a slot writes that one again and again, and nothing reads the result.
    cached = min(len(answer.ids) + ahead, len(answer.uniforms) - 1)
    last_token = -1 if ahead else (answer.ids or answer.prompt)[-1]
    anchor = NO_ANCHOR if slot.anchor == NO_ANCHOR else slot.anchor + offsets[slot.pooled]
    return Slots(last_token, len(answer.prompt) - 1 + cached, cached, anchor), float(answer.uniforms[cached])
