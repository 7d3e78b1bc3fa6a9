"""How mixing and the search for repeats grow with the data: `python -m benchmarks.mixing [COUNT...]`.

Both work on the tables that tokenizing leaves, so those are drawn at random: pairs from three weighted sources, in
which most prompts and many pairs occur again. benchmarks/plan_scale.py measures the tokenizing itself.
"""

import json
import sys
import time
import tracemalloc
from collections.abc import Callable

import numpy as np

from neuron_po.data.cutting import LengthLimits
from neuron_po.data.examples import Examples
from neuron_po.data.schedule import Schedule
from neuron_po.data.tokenize.entries import ANSWER, ENTRY, SPAN, Tally
from neuron_po.data.tokenize.store import Store
from neuron_po.job import Job


def drawn_pairs(count: int) -> Store:
    draw, entries, answers = np.random.RandomState(0), np.zeros(count, ENTRY), np.zeros(2 * count, ANSWER)
    numbers, chosen = np.arange(count), draw.randint(0, 4, count)
    entries["row"], entries["first_answer"], entries["answers"], entries["prompt"] = numbers, 2 * numbers, 2, 20
    entries["source"] = np.searchsorted([0.9 * count, 0.99 * count], numbers)
    entries["text_hash"] = draw.choice(draw.randint(0, 2**64, count // 2, np.uint64), count)
    answers["text_hash"] = np.stack([chosen, (chosen + draw.randint(1, 4, count)) % 4], 1).ravel()
    answers["length"], answers["rank"] = 10, np.tile([0, 1], count)
    ids, spans, columns = np.zeros(0, np.int32), np.zeros(0, SPAN), np.zeros(0, np.uint8)
    return Store(ids, entries, answers, spans, columns, [Tally()] * 3, list("abc"), [2, 1, 1], reused=True)


def cost(work: Callable[[], object]) -> dict[str, float]:
    started = time.process_time()
    work()
    seconds = time.process_time() - started
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return {"cpu_seconds": round(seconds, 3), "peak_MiB": round(peak / 2**20, 1)}


def measure(count: int) -> dict[str, object]:
    job = Job(type="dpo", model="unused", dataset={"drop": ["duplicates", "contradictions"], "eval": 0.05})
    stores, limits = [drawn_pairs(count)], LengthLimits.of(job, 1024)
    examples = Examples(job, stores, limits)
    return {
        "records": count,
        "dropped": examples.dropped_counts(),
        "repeats_and_split": cost(lambda: Examples(job, stores, limits)),
        "mixing_an_epoch": cost(lambda: Schedule(examples)[0]),
    }


if __name__ == "__main__":
    for size in [int(word) for word in sys.argv[1:]] or [100_000, 1_000_000]:
        print(json.dumps(measure(size)), flush=True)
