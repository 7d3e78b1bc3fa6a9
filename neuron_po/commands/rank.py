"""`rank`: a reward's score for each of a record's answers."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from neuron_po import console
from neuron_po.commands.arguments import FOR_TRAINING, read_rows, rows_file, session
from neuron_po.errors import Refused
from neuron_po.job import Job, Overrides, load_job
from neuron_po.job.overrides import assignments, flatten
from neuron_po.learner.launch import launch
from neuron_po.learner.locations import PathLike
from neuron_po.rewards import python_bridge, reward_sources

if TYPE_CHECKING:
    from neuron_po.learner.data import DataSource
    from neuron_po.learner.open import Model

_READING_KEYS = ("dataset.columns", "dataset.on_error", "dataset.ignore", "dataset.speakers", "dataset.literal")
_ON_THE_HOST = {"type": "reward", "model": "none", "backend": "cpu"}


def rank(
    reward_run: Any,
    source: Any,
    *,
    output: PathLike | None = None,
    overwrite: bool = False,
    overrides: Overrides = (),
) -> Any:
    """Add `scores` to records of `prompt` and `responses`. The result trains as it is.

    `reward_run` is any reward: a function, `file.py:name`, a reward run, a classifier, or a weighted list.
    Returns the records or, if they are written to `output`, a summary.
    """
    sources = reward_sources(reward_run)
    changes = dict(flatten(dict(assignments(overrides))))
    reading = {key: value for key, value in changes.items() if key.startswith(_READING_KEYS)}
    for_models = {key: value for key, value in changes.items() if key not in reading}
    with session("rank") as scratch:
        from neuron_po.generation.resumable import is_unfinished
        from neuron_po.learner.data import DataSource
        from neuron_po.rewards import ranking
        from neuron_po.rewards.weighted import engine_models

        models = list(engine_models(sources, for_models).values())
        if for_models and not models:
            raise Refused(f"{min(for_models)}: this reward runs on the host, so the key has no effect; remove it.")
        given = DataSource.of(source, f"SOURCE, {FOR_TRAINING}", scratch)
        job = _reading_job(models[0] if models else None, given, reading)
        target = rows_file(output, scratch, [job, *(model.job for model in models)])
        if isinstance(given.sources, str) and is_unfinished(Path(given.sources)):
            console.warn(f"{given.sources} is not finished. Once it is, the same command ranks the rest.")
        summary = launch(
            ranking.rank,
            job,
            sources=[one.model_dump(mode="json") for one in sources],
            bridge=python_bridge(sources),
            overrides=for_models,
            source=asdict(given),
            output=str(target),
            overwrite=overwrite,
        )
        return read_rows(target) if output is None else summary


def _reading_job(model: "Model | None", given: "DataSource", reading: dict[str, Any]) -> Job:
    """It reads the records, with those of a reward run's columns that they have, and runs where that model does."""
    host = load_job(_ON_THE_HOST, reading)
    if model is None:
        return given.as_data_of(host)
    has_columns = any(key.startswith("dataset.columns") for key in reading)
    own = {key: getattr(model.job.dataset, key) for key in ("speakers", "literal")}
    dataset = host.dataset.model_copy(update=own | {key: getattr(host.dataset, key) for key in host.dataset.given()})
    columns = host.dataset.columns if has_columns else given.fitting_columns(model.job)
    return given.as_data_of(model.job.model_copy(update={"dataset": dataset}), columns)
