"""Local copies of the inputs and runs that s3:// URLs name. What has not changed is not downloaded again."""

import fnmatch
import glob
import re
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock

from neuron_po import console
from neuron_po.errors import Refused
from neuron_po.job import Job
from neuron_po.job.data import Source
from neuron_po.job.schema import Reference
from neuron_po.runs.folder import CHECKPOINT, LEDGER, MERGED, RUN, is_output, top
from neuron_po.storage.bucket import SCHEME, Bucket, Listing, is_url
from neuron_po.storage.local_copy import LocalCopy

Holder = TypeVar("Holder", Job, Reference)
_GLOB = re.compile(r"[*?[]")
_MODEL_FILE = re.compile(r"([^/]+\.(json|model|txt|safetensors)|(additional_chat_templates/)?[^/]+\.jinja)")


def with_inputs(job: Job, replace: Callable[[str, str], str]) -> Job:
    """The job with `replace(key, url)` in place of each input's URL."""

    def replaced(key: str, value: Any) -> Any:
        if isinstance(value, list):
            return [replaced(key, item) for item in value]
        if isinstance(value, Source):
            return value.model_copy(update={"path": replaced(key, value.path)})
        return replace(key, value) if is_url(value) else value

    def section(holder: Any, prefix: str, *names: str) -> Any:
        return holder.model_copy(update={name: replaced(prefix + name, getattr(holder, name)) for name in names})

    dataset = section(job.dataset, "dataset.", "train", "eval", "chat_template")
    reference = job.reference and section(job.reference, "reference.", "model", "adapter")
    return section(job, "", "model", "adapter").model_copy(update={"dataset": dataset, "reference": reference})


def local_inputs(job: Job, weights: bool = True, data: bool = True, template: bool = True) -> Job:
    """The job with a local copy for each s3:// input. A command that does without some says so."""

    def fetch(key: str, url: str) -> str:
        if key.startswith("dataset."):
            is_needed = template if key == "dataset.chat_template" else data
            return local_data(url, key) if is_needed else url
        return _local_model(url, key, weights or key.endswith("adapter"))

    local = with_inputs(job, fetch)
    reference = local.reference and job.reference and _with_adapter_of_run(local.reference, job.reference, "reference.")
    return _with_adapter_of_run(local, job, "").model_copy(update={"reference": reference})


def _with_adapter_of_run(local: Holder, given: Holder, prefix: str) -> Holder:
    """`adapter` may name a whole run."""
    if not (local.adapter and Path(local.adapter).is_absolute() and Path(local.adapter, RUN).is_file()):
        return local
    from neuron_po.runs.stored import open_run

    if (folder := open_run(Path(local.adapter)).adapter_folder()) is None:
        raise Refused(
            f"{prefix}adapter: {given.adapter} is a run whose adapter/ does not hold its result. "
            f"Run `neuron-po export {shlex.quote(str(given.adapter))} packaging=adapter` first."
        )
    return local.model_copy(update={"adapter": str(folder)})


def _download(bucket: Bucket, listing: Listing, wanted: list[str], purpose: str) -> Path:
    copy = LocalCopy(bucket, purpose)
    # The first rank of a node to get the lock downloads; the others find the result.
    with FileLock(copy.root / "lock"):
        copy.recall()
        copy.pull(listing, wanted)
    return copy.path


def _local_model(url: str, key: str, weights: bool) -> str:
    bucket = Bucket(url, key)
    listing = bucket.listing()
    if RUN in listing and key.endswith("adapter"):
        return str(local_run(url))
    names = [name for name in listing if _MODEL_FILE.fullmatch(name)]
    if not names:
        raise Refused(f"{key}: there is no model or adapter at {url}. Give the prefix that holds its files.")
    wanted = [name for name in names if weights or not name.endswith(".safetensors")]
    return str(_download(bucket, listing, wanted, "model"))


def local_data(url: str, key: str) -> str:
    """For an object, a prefix or a glob: the same on this machine."""
    fixed = _GLOB.split(url.rstrip("/"))[0]
    folder = fixed.rpartition("/")[0] if "/" in fixed.removeprefix(SCHEME) else fixed
    bucket, rest = Bucket(folder, key), url.removeprefix(folder).strip("/")
    listing = bucket.listing(fixed.removeprefix(folder).lstrip("/"))
    inside = [name for name in listing if not rest or name.startswith(f"{rest}/")]
    exact = [rest] if rest in listing else inside
    # fnmatch's star also crosses folders. The glob is applied again, exactly, to what was downloaded.
    wanted = exact or fnmatch.filter(listing, rest.replace("**/", "*"))
    if not wanted:
        raise Refused(f"{key}: there is nothing at {url}.")
    path = _download(bucket, listing, wanted, f"data {rest}")
    return str(path / rest) if exact else f"{glob.escape(str(path))}/{rest}"


def split_checkpoint(url: str) -> tuple[str, str]:
    """A run's URL, and the name of the checkpoint in it if `url` is one's."""
    run, _, name = url.rstrip("/").rpartition("/")
    return (run, name) if CHECKPOINT.fullmatch(name) else (url.rstrip("/"), "")


def local_run(url: str) -> Path:
    """A copy, to read from, of a run or of one of its checkpoints. It lacks the merged weights."""
    run, checkpoint = split_checkpoint(url)
    bucket = Bucket(run, "run")
    listing = bucket.listing()
    if RUN not in listing:
        raise Refused(f"{url} is not a run: there is no {run}/{RUN}.")

    def is_needed(name: str) -> bool:
        if CHECKPOINT.fullmatch(top(name)):
            return checkpoint in ("", top(name))
        return name == LEDGER or (is_output(name) and not (top(name) == MERGED and name.endswith(".safetensors")))

    path = _download(bucket, listing, list(filter(is_needed, listing)), "run")
    console.say(f"{run} is read from its copy in {path}.")
    return path / checkpoint
