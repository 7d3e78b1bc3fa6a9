"""Several answers to each prompt of a source, from the engine or a server, into a file that can be resumed."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from neuron_po import console
from neuron_po.data.prompts import Prompt
from neuron_po.distributed.ranks import Ranks
from neuron_po.errors import Refused
from neuron_po.generation.endpoint import Endpoint
from neuron_po.generation.resumable import resuming
from neuron_po.job.on_policy import Rollout
from neuron_po.learner.data import DataSource, reading_settings
from neuron_po.learner.device import open_device
from neuron_po.learner.graphs import Graphs
from neuron_po.learner.learner import Learner
from neuron_po.learner.open import Model
from neuron_po.learner.sampling import FINISH_REASONS, LOGPROBS, RESPONSES, TOKEN_IDS, Completion, answered

# Records are written after each slot has had about so many answers. More would lose more to a kill, and fewer would
# leave slots idle more often.
ANSWERS_A_SLOT = 8

Answered = Iterator[tuple[Prompt, list[Completion]]]


@dataclass
class Request:
    """Its fields are JSON, so that it can be handed to other ranks."""

    source: dict[str, Any]
    rollout: dict[str, Any]
    seed: int
    logprobs: bool
    output: str
    overwrite: bool


def generate_on_ranks(model: Model, ranks: Ranks, **fields: Any) -> dict[str, Any]:
    request = Request(**fields)
    rollout = Rollout.model_construct(**request.rollout)

    def answer(prompts: Iterator[Prompt]) -> Answered:
        console.say(f"Generating with {model}.")
        with open_device(Graphs(model.setup, ranks)) as device:
            learner = Learner.on(model, device)
            size = max(ANSWERS_A_SLOT * rollout.slots * model.setup.layout.data // rollout.n, 1)
            while window := list(islice(prompts, size)):
                yield from zip(window, learner.answer(window, rollout, request.seed), strict=True)

    return _write(model, request, {"model": model.identity()}, answer, ranks)


def generate_through(endpoint: Endpoint, model: Model, request: Request) -> dict[str, Any]:
    def answer(prompts: Iterator[Prompt]) -> Answered:
        console.say(f"Generating with {endpoint.model} at {endpoint.url}.")
        return endpoint.write(model, prompts, Rollout.model_construct(**request.rollout), request.seed)

    # The server has the weights, so a job's need not be here.
    writer = model.identity() if model.run else [model.job.model, model.job.adapter, model.renderer.name]
    return _write(model, request, {"model": writer, "endpoint_model": endpoint.model}, answer, Ranks())


def _write(
    model: Model, request: Request, writer: dict[str, Any], answer: Callable[[Iterator[Prompt]], Answered], ranks: Ranks
) -> dict[str, Any]:
    source, output = DataSource(**request.source), Path(request.output)
    # A malformed record is met before hours of generation.
    if not (total := sum(1 for _ in model.prompts(source))):
        raise Refused("--prompts: there is no prompt in it.")
    drawing = {key: value for key, value in request.rollout.items() if key != "slots"}
    settings = {"model": None, "endpoint_model": None} | writer | drawing | reading_settings(model.job_reading(source))
    settings |= {"seed": request.seed, "logprobs": request.logprobs}
    added = (RESPONSES, FINISH_REASONS, *(TOKEN_IDS, LOGPROBS) * request.logprobs)
    tally = Counter(rows=0, answers=0, cut_off=0, unanswered=0)

    def count(line: dict[str, Any]) -> None:
        reasons = line[FINISH_REASONS]
        tally.update(rows=1, answers=len(reasons), cut_off=reasons.count("length"), unanswered=int(not reasons))

    with ExitStack() as stack:
        if ranks.is_main:
            file = stack.enter_context(resuming(output, settings, request.overwrite))
            for line in file.written((prompt.output for prompt in model.prompts(source)), added):
                count(line)
        if resumed := ranks.share(tally["rows"]):
            console.say(f"{output} has {resumed} of {total} records already.")
        advance = stack.enter_context(console.progress("Generating", total, resumed))
        for prompt, group in answer(islice(model.prompts(source), resumed, None)) if resumed < total else ():
            count(line := answered(prompt, group, request.logprobs))
            if ranks.is_main:
                file.add([line])
            advance(1)
    if tally["unanswered"]:
        console.warn(
            f"{tally['unanswered']} prompt(s) are too long for the model, or were refused: they have no answer."
        )
    return {"output": str(output), "resumed": resumed, **tally}
