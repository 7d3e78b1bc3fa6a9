"""What the functions take for a path and a run."""

import json
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from neuron_po import console
from neuron_po.distributed.mesh import is_a_rank
from neuron_po.errors import Refused
from neuron_po.files import is_stream
from neuron_po.job import Job
from neuron_po.learner.locations import PathLike, location
from neuron_po.learner.process import as_guest
from neuron_po.reports.findings import Finding
from neuron_po.runs.inputs import require_safe_output


@dataclass(frozen=True)
class TrainResult:
    output_dir: Path
    steps: int
    metrics: dict[str, float]
    """The last value of everything that was logged."""
    log_history: list[dict[str, float]]
    findings: list[Finding]
    adapter: Path | None
    merged: Path | None
    report: Path
    finished: bool = True
    """False if a callback stopped the run. The same job then resumes it."""
    url: str | None = None
    """Where a run on S3 is. The paths are then those of this machine's copy."""

    def __fspath__(self) -> str:
        return str(self.output_dir)


@contextmanager
def session(command: str | None = None) -> Iterator[Path]:
    """Yields a scratch folder. A `command` that is named cannot run under torchrun."""
    if command and is_a_rank():
        raise Refused(f"`{command}` starts the ranks that it needs by itself. Run it without torchrun.")
    with as_guest(), tempfile.TemporaryDirectory(prefix="neuron-po-") as scratch:
        yield Path(scratch)


def require_counts(least: int = 1, **counts: Any) -> None:
    for name, count in counts.items():
        if not isinstance(count, int) or count < least:
            raise Refused(f"{name}: needs a whole number of at least {least} (got {count!r}).")


def require_seed(seed: int) -> None:
    if not isinstance(seed, int) or not 0 <= seed < 2**32:
        raise Refused(f"seed: needs a whole number from 0 to {2**32 - 1} (got {seed!r}).")


def local_output(output: PathLike) -> Path:
    if ":/" in str(output):
        raise Refused(f"--output: {output} is a URL. Name a file, and copy it there.")
    return Path(location(output, "--output"))


def require_data(job: Job, train_dataset: Any) -> None:
    if job.dataset.train is None and train_dataset is None:
        raise Refused("dataset.train: is required")


def held_out_split(job: Job, train_dataset: Any, eval_dataset: Any) -> Any:
    """A DatasetDict's own held-out split, unless the caller or the job names other."""
    if eval_dataset is not None or job.dataset.eval is not None or not isinstance(train_dataset, Mapping):
        return eval_dataset
    from neuron_po.data.sources.snapshots import default_splits

    names = [name for name in default_splits("dataset.eval") if hasattr(train_dataset.get(name), "features")]
    if not names or len(train_dataset) == 1:
        return None
    console.say(f"dataset.eval: using the split {names[0]}.")
    return train_dataset[names[0]]


Row = dict[str, Any]

_ROWS_SUFFIXES = (".jsonl", ".ndjson", ".json")
# These rows will be trained on, so a source with splits must not give its test rows. The end of a key decides that.
FOR_TRAINING = "read as dataset.train"


def rows_file(output: PathLike | None, scratch: Path, jobs: list[Job]) -> Path:
    if output is None:
        return scratch / "rows.jsonl"
    target = local_output(output)
    require_safe_output(target, jobs)
    if target.suffix.lower() not in _ROWS_SUFFIXES and not is_stream(target):
        raise Refused(f"--output: the rows are written as JSON Lines, so end the name in .jsonl (got {target.name}).")
    return target


def read_rows(path: Path) -> list[Row]:
    with path.open("rb") as file:
        return [json.loads(line) for line in file]
