"""`rank` on its ranks: read records, score their answers a window at a time, and write them."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from neuron_po import console
from neuron_po.data.formats.columns import known_columns
from neuron_po.data.formats.parser import RecordParser
from neuron_po.data.formats.rankings import listed_column
from neuron_po.data.formats.transcripts import Transcripts
from neuron_po.data.formats.values import decoded
from neuron_po.data.sources.raw import BadRecord, column_key
from neuron_po.data.sources.sources import Reader
from neuron_po.data.tokenize.encoding import skip_or_refuse
from neuron_po.data.tokenize.prompt_record import prompt_record
from neuron_po.distributed.ranks import Ranks
from neuron_po.errors import Refused
from neuron_po.generation.resumable import Line, resuming
from neuron_po.job import Job
from neuron_po.learner.data import DataSource
from neuron_po.rewards.base import Record
from neuron_po.rewards.functions import Bridge
from neuron_po.rewards.weighted import Reward, open_reward

SCORES = "scores"
# Training would order the answers by these, in place of the new scores or before them.
_EARLIER_ORDER = (SCORES, "ranks", "rank")
# Records are written after each window, so a stop loses no more.
WINDOW_RECORDS = 64


class Answered(NamedTuple):
    where: str
    record: Record
    """As a reward takes it."""
    line: Line
    """What is written for it, with its scores still null."""


def rank(
    job: Job,
    ranks: Ranks,
    sources: list[Any],
    bridge: Bridge | None,
    overrides: dict[str, Any],
    source: dict[str, Any],
    output: str,
    overwrite: bool,
) -> dict[str, Any]:
    """`job` says how the records are read."""
    given = DataSource(**source)
    skipped: list[str] = []
    total, columns = 0, set[str]()
    for one in _answered(given, job, skipped):
        total += 1
        columns |= one.record.keys()
    if not total:
        raise Refused(f"{given.key}: there is no record to rank" + (f" ({skipped[0]})." if skipped else "."))
    tally = Counter(rows=0, answers=0, unscored=0)

    def count(line: Line) -> None:
        tally.update(rows=1, answers=len(line[SCORES]), unscored=line[SCORES].count(None))

    with ExitStack() as stack:
        reward = stack.enter_context(open_reward(sources, ranks, bridge=bridge, columns=columns, overrides=overrides))
        settings = {"reward": reward.identity(), "dataset.columns": job.dataset.columns}
        earlier: list[list[float | None]] = []
        if ranks.is_main:
            file = stack.enter_context(resuming(Path(output), settings, overwrite))
            for line in file.written((one.line for one in _answered(given, job, [])), (SCORES,)):
                count(line)
                earlier += [line[SCORES]] * (len(earlier) < WINDOW_RECORDS)
        resumed = ranks.share(tally["rows"])
        if resumed:
            _require_same_scores(reward, _answered(given, job, []), ranks.share(earlier), output)
            console.say(f"{output} has {resumed} of {total} records already.")
        console.say(f"Scoring answers with {', '.join(reward.names)}.")
        advance = stack.enter_context(console.progress("Ranking", total, resumed))
        remaining = islice(_answered(given, job, []), resumed, None)
        while window := list(islice(remaining, WINDOW_RECORDS * ranks.world)):
            lines = [one.line | {SCORES: values} for one, values in zip(window, _score(reward, window), strict=True)]
            if ranks.is_main:
                file.add(lines)
            for line in lines:
                count(line)
            advance(len(window))
    if tally["unscored"]:
        console.warn(
            f"{tally['unscored']} answer(s) have no score: a function returned None, or they pass the reward model's "
            "length limit. Training leaves them out."
        )
    return {"output": output, "resumed": resumed, "skipped": len(skipped), **tally}


def _score(reward: Reward, window: list[Answered]) -> list[list[float | None]]:
    return reward([one.record for one in window], [one.where for one in window]).values


def _require_same_scores(reward: Reward, answered: Iterator[Answered], earlier: list[Any], output: str) -> None:
    """No digest covers all that a function reads, so it scores the first records again."""
    if not any(scorer.is_function for scorer in reward.scorers):
        return
    window = list(islice(answered, len(earlier)))
    for one, before, now in zip(window, earlier, _score(reward, window), strict=True):
        pairs = zip(before, now, strict=True)
        # A model in the same sum rounds by how its batch was packed.
        tolerance = 0 if all(scorer.is_function for scorer in reward.scorers) else 0.02
        if not all(a == b or (None not in (a, b) and math.isclose(a, b or 0, abs_tol=tolerance)) for a, b in pairs):
            raise Refused(
                f"--output: {output} was begun with another reward: {one.where} scored {before}, and now {now}. "
                "Name another file, or start again with --overwrite."
            )


def _answered(given: DataSource, job: Job, skipped: list[str]) -> Iterator[Answered]:
    """The message for each record that is left out is added to `skipped`."""
    for source, reader in given.reader.per_source():
        yield from _answered_in(reader, job.model_copy(update={"dataset": job.dataset.for_source(source)}), skipped)


def _answered_in(reader: Reader, job: Job, skipped: list[str]) -> Iterator[Answered]:
    parser = RecordParser(job, Transcripts(), has_template=True, as_chat=False)
    for raw in reader.records(known_columns(job.dataset)):
        if raw.is_empty:
            skipped.append(f"{raw.where} is empty")
            continue
        try:
            parsed, columns = parser.read_prompt(raw)
            if (name := listed_column(columns)) is None:
                raise Refused(
                    f"{raw.where}: needs a list of answers under `responses`, as `neuron-po generate` writes them. "
                    "If another column holds it, set dataset.columns.responses=NAME. For pairs, use `neuron-po score`."
                )
            answers = decoded(columns.get(name))
            if not isinstance(answers, list) or not all(isinstance(answer, str | list | dict) for answer in answers):
                raise BadRecord("must be a list of answers", name)
        except BadRecord as error:
            skipped.append(skip_or_refuse(job, raw, error))
            continue
        assert isinstance(raw.content, dict)
        record = {key: value for key, value in prompt_record(parsed, columns, with_system=False).items() if key != name}
        kept = {
            f"earlier_{key}" if column_key(key) in _EARLIER_ORDER else key: value for key, value in raw.content.items()
        }
        yield Answered(raw.where, record | {"responses": answers}, kept | {SCORES: [None] * len(answers)})
