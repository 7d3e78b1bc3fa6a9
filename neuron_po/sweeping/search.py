"""A sweep from start to end, on its ranks."""

from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from neuron_po.data.examples import Examples
from neuron_po.data.sources.snapshots import Snapshot
from neuron_po.distributed.ranks import Ranks
from neuron_po.errors import Refused
from neuron_po.evaluation.judge import Judge, Judging
from neuron_po.evaluation.sets import HELD_OUT, DataSet
from neuron_po.files import digest_json
from neuron_po.job import Job, load_job
from neuron_po.job.on_policy import Rollout
from neuron_po.learner.data import DataSource
from neuron_po.learner.device import open_device
from neuron_po.learner.graphs import Graphs
from neuron_po.learner.open import Model
from neuron_po.reports.figure_text import Report
from neuron_po.runs.examples import Sources
from neuron_po.runs.identity import settings
from neuron_po.runs.prompts import Seen
from neuron_po.sweeping import halving
from neuron_po.sweeping.choosing import Chooser, Trial
from neuron_po.sweeping.grid import Grid, trial_jobs, trial_name, trial_settings
from neuron_po.sweeping.state import open_state
from neuron_po.sweeping.turns import Turns


def search(
    job: Job,
    ranks: Ranks,
    grid: Grid,
    stops_early: bool,
    choosing: dict[str, Any],
    fitting: dict[str, Any],
    overwrite: bool,
    train_dataset: Any = None,
    eval_dataset: Any = None,
) -> Report:
    """`choosing` holds the judge and the sets to retain, and `fitting` further arguments of `fit`."""
    jobs = trial_jobs(job, grid)
    first = Model(jobs[0])
    first.setup.renderer.date = ranks.share(first.setup.renderer.date)
    _require_same_graphs(first, job, grid)
    examples = Sources(first.setup, train_dataset, eval_dataset).examples()
    examples.require_some()
    identity = {
        "its settings": digest_json([settings(trial) for trial in jobs]),
        "its data": examples.digest(),
        "its model": first.identity()[:2],
        "how it chooses": choosing["identity"],
    }
    with ExitStack() as stack:
        held_out = _held_out(
            job, examples, train_dataset, eval_dataset, Path(stack.enter_context(TemporaryDirectory()))
        )
        judge = Judge(choosing["sources"], choosing["bridge"])
        judging = Judging(Rollout(**choosing["rollout"]), 0, choosing["prompts"]) if choosing["sources"] else None
        retained = [DataSet(name, DataSource(**source)) for name, source in choosing["retain"].items()]
        chooser = Chooser(held_out, retained, choosing["tolerance"], judging, judge)
        chooser.read(Trial(trial_name(0), first, first.start, Seen(), []))

        state = stack.enter_context(open_state(job.output_dir, identity, overwrite, ranks))
        device = stack.enter_context(open_device(Graphs(first.setup, ranks, fitting.pop("require_cache"))))
        stack.callback(judge.close)
        fitting |= {"train_dataset": train_dataset, "eval_dataset": eval_dataset}
        turns = Turns(jobs, grid, examples, chooser, state, device, fitting, overwrite)
        order, standings = halving.search(len(jobs), stops_early, turns.take)
        winner = None if standings[order[0]].damage else order[0]
        verdict = None if winner is None else chooser.verdict(turns.finish(winner), device)
        return ranks.share(turns.report(job.output_dir, order, standings, verdict) if ranks.is_main else None)


def _require_same_graphs(first: Model, job: Job, grid: Grid) -> None:
    """Where nothing is compiled, a trial with other graphs costs only another load."""
    if (record := first.setup.record()) is None:
        return
    base = trial_settings(grid)[0]
    for key, values in grid.items():
        if any(Model(load_job(job, base | {key: value})).setup.record() != record for value in values[1:]):
            raise Refused(
                f"--vary {key}: its values need different graphs, and a sweep compiles one set. Run a sweep for each "
                "value, and give the winners to `evaluate`."
            )


def _held_out(job: Job, examples: Examples, train_dataset: Any, eval_dataset: Any, scratch: Path) -> DataSet:
    prompts = np.unique(examples.text_hashes[examples.eval])
    if len(prompts) < 2:
        raise Refused(
            f"dataset.eval: a sweep chooses on half of the held-out prompts and gives its verdict on the rest, and "
            f"there are {len(prompts)}. Hold some out, as with dataset.eval=0.2."
        )
    key, given = ("train", train_dataset) if examples.is_split else ("eval", eval_dataset)
    if isinstance(given, Snapshot):
        return DataSet(HELD_OUT, DataSource(f"dataset.{key}", snapshot=str(given.path)), prompts)
    given = job.dataset.model_dump(mode="json")[key] if given is None else given
    return DataSet(HELD_OUT, DataSource.of(given, f"dataset.{key}", scratch), prompts)
