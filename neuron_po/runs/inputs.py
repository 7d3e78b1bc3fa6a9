"""What a job reads, so that no command writes over it."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from neuron_po.errors import Refused
from neuron_po.files import is_stream, require_writable
from neuron_po.job import Job, load_job
from neuron_po.job.on_policy import FUNCTION_IN_FILE
from neuron_po.runs.folder import LEDGER, RUN, RunFolder, is_output
from neuron_po.runs.s3.fetching import with_inputs

_MODEL_FILES = ("*.safetensors", "*.json", "*.jinja", "*.model", "merges.txt", "vocab.txt")


def models_of(job: Job) -> dict[str, str]:
    """The models and adapters that the job names, by their keys."""
    named = {"model": job.model, "adapter": job.adapter}
    if job.reference:
        named |= {"reference.model": job.reference.model, "reference.adapter": job.reference.adapter}
    named |= {f"reward[{place}]": str(one.source) for place, one in enumerate(job.reward or ()) if not one.is_function}
    return {key: source for key, source in named.items() if source}


def inputs_of(job: Job) -> Iterator[tuple[str, Path]]:
    """Each local file or model folder that the job names, with its key."""
    from neuron_po.data.sources.sources import local_files

    named = models_of(job)
    named["loss.function"] = (job.loss.function or "").rpartition(":")[0]
    for place, one in enumerate(job.reward or ()):
        if isinstance(one.source, str) and (function := FUNCTION_IN_FILE.fullmatch(one.source)):
            named[f"reward[{place}]"] = function["file"]
    named["dataset.chat_template"] = job.dataset.chat_template
    yield from ((key, Path(path)) for key, path in named.items() if path and os.path.isabs(path))
    for key, other in (("train", "eval"), ("eval", "train")):
        alone = job.dataset.model_copy(update={other: None, "chat_template": "auto"})
        yield from ((f"dataset.{key}", path) for path in local_files(alone))


def require_inputs_outside(job: Job, folder: RunFolder, location: str, key: str = "output_dir") -> None:
    """`location` is the folder's path, or the URL that it is a copy of."""
    prefix = f"{location.rstrip('/')}/"

    def in_folder(_: str, url: str) -> str:
        return str(folder.path / f"{url}/".removeprefix(prefix)) if f"{url}/".startswith(prefix) else url

    for name, path in inputs_of(with_inputs(job, in_folder)):
        if folder.holds(path):
            raise Refused(
                f"{name}: {path} is an output in {key}, which would be replaced. "
                f"Copy it elsewhere, or choose another {key}."
            )


def require_safe_output(target: Path, jobs: Iterable[Job], files: Iterable[str | Path] = ()) -> None:
    """Refuse an `--output` that would replace a job, an input of `jobs`, one of `files`, or a file of any run."""
    real = Path(os.path.realpath(target))
    if target.is_dir():
        raise Refused(f"--output: {target} is a folder. Name a file.")
    if is_stream(target):
        return
    if what := _role_in_a_run(real) or (target.exists() and _role_as_input(target, jobs, files)):
        raise Refused(f"--output: {target} is {what}. Name another file.")
    require_writable(real.parent, "--output")


def _role_in_a_run(path: Path) -> str | None:
    for folder in path.parents[:3]:
        name = path.relative_to(folder).as_posix()
        if (folder / RUN).is_file() and (
            name in (LEDGER, *RunFolder(folder).ledger()) or (name == path.name and is_output(name))
        ):
            return f"a file of the run in {folder}"
    return None


def _role_as_input(target: Path, jobs: Iterable[Job], files: Iterable[str | Path]) -> str | None:
    inputs = [("an input", Path(file)) for file in files]
    for job in jobs:
        for key, path in inputs_of(job):
            role = f"the data itself ({key})" if key in ("dataset.train", "dataset.eval") else f"read as {key}"
            inside = [file for pattern in _MODEL_FILES for file in path.glob(pattern)] if path.is_dir() else [path]
            inputs += [(role, file) for file in inside]
    for role, path in inputs:
        if path.exists() and path.samefile(target):
            return role
    if target.suffix == ".safetensors":
        return "a model's weights"
    return "a job file" if _is_job_file(target) else None


def _is_job_file(path: Path) -> bool:
    try:
        load_job(path)
    except Refused:
        return False
    return True
