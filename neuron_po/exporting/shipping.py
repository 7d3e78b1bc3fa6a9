"""`export`: a run's adapter and merged model, into its own folder or shipped elsewhere."""

import tempfile
from dataclasses import replace
from pathlib import Path

from neuron_po import console
from neuron_po.errors import Refused
from neuron_po.exporting import hub
from neuron_po.exporting.packages import Export, Layout
from neuron_po.files import home, require_writable
from neuron_po.job import Job, Overrides, overridden_keys
from neuron_po.job.overrides import assignments
from neuron_po.learner.open import Model
from neuron_po.runs import exports
from neuron_po.runs.exports import PACKAGES
from neuron_po.runs.folder import MERGED, RUN, RunFolder, is_bookkeeping
from neuron_po.runs.inputs import require_inputs_outside
from neuron_po.runs.s3.fetching import local_run, split_checkpoint
from neuron_po.runs.s3.mirror import writable
from neuron_po.runs.starting import stored_job
from neuron_po.runs.stored import StoredRun, open_run
from neuron_po.storage.bucket import is_url

_HONOURED = ("packaging", "merged_dtype")


def export(source: str, overrides: Overrides, to: str | None, public: bool) -> list[str]:
    """`source` is a run's or a checkpoint's path or URL. Returns where each package went."""
    to_hub = to is not None and to.startswith(hub.SCHEME)
    if public and not to_hub:
        raise Refused("--public: is for --to hf://owner/repo. Remove it.")
    # To `export`, which computes nothing in it, the precision can only mean the merged model's.
    overrides = {"merged_dtype" if key == "precision" else key: value for key, value in assignments(overrides)}
    run = open_run(local_run(source) if is_url(source) else Path(source), overrides, _HONOURED)
    # A repository is loaded by its name alone, so it gets what the run asked for, not both.
    is_chosen = to_hub or "packaging" in overridden_keys(overrides)
    packages = PACKAGES[run.job.packaging if is_chosen else "model_and_adapter"]
    location = split_checkpoint(source)[0] if is_url(source) else str(run.folder.path)
    if to is None or to.rstrip("/") == location:
        with writable(location, "run") as folder:
            # Training may have gone on until now, so what was read before the lock is not written back.
            current = open_run(folder.path / run.path.relative_to(run.folder.path), overrides, _HONOURED)
            places = write_into_run(current, folder, packages)
        return [f"{location}/{place}" for place in places]
    # One package lies at the top, where loaders look. Two get a folder each.
    layout = {package: package if len(packages) > 1 else "" for package in packages}
    if to_hub:
        _upload(run, to, public, layout)
    else:
        _ship(run, to, layout)
    return [f"{to.rstrip('/')}/{place}".rstrip("/") for place in layout.values()]


def write_into_run(run: StoredRun, folder: RunFolder, packages: list[str]) -> list[str]:
    """A checkpoint's packages go into a folder of their own, so that they never replace the run's result."""
    is_checkpoint = run.path != run.folder.path
    layout = {package: f"export-{run.step}/{package}" if is_checkpoint else package for package in packages}
    exports.require_replaceable(folder, list(layout.values()), "run")
    _gather(run).write(folder, layout, "run")
    if not is_checkpoint:
        exports.warn_of_older(folder, run.trained.progress)
    return list(layout.values())


def complete_packaging(job: Job, folder: RunFolder) -> None:
    """Write what `job` asks for, and the finished run in `folder` lacks."""
    packages, stored = exports.lacking(folder, job.packaging), stored_job(folder)
    if stored and stored.merged_dtype != job.merged_dtype and MERGED in PACKAGES[job.packaging]:
        packages = sorted({*packages, MERGED})
    if packages:
        run = open_run(folder.path)
        asked = run.job.model_copy(update={"model": job.model, "merged_dtype": job.merged_dtype})
        write_into_run(replace(run, job=asked), folder, packages)


def _gather(run: StoredRun) -> Export:
    # An export has no use for the reference, which may be gone.
    model = Model(run.job.model_copy(update={"reference": None}), run, str(run.path), constants=run.record.kept)
    console.say(f"Exporting {run}.")
    return Export(
        run.folder,
        run.view(),
        model.model_spec,
        model.renderer,
        model.weights,
        model.adapter,
        run.trained.progress,
        run.job,
        run.record.identity["model"],
    )


def _ship(run: StoredRun, to: str, layout: Layout) -> None:
    with writable(to, "--to") as target:
        if (target.path / RUN).exists() or any(map(is_bookkeeping, target.present())):
            raise Refused(f"--to: {to} holds a run, whose own results would be replaced. Choose another place.")
        require_inputs_outside(run.job, target, to, "--to")
        _gather(run).write(target, layout, "--to", with_front_card=True)


def _upload(run: StoredRun, to: str, public: bool, layout: Layout) -> None:
    hub.require_no_input(to, run.own_job, run.job)
    gathered = _gather(run)
    repository = hub.Repository(to, public)
    # A merged model is too large for many machines' temporary folder.
    require_writable(home(), "NEURON_PO_HOME")
    with tempfile.TemporaryDirectory(dir=home(), prefix="upload-") as scratch:
        gathered.save(Path(scratch), layout, with_front_card=True)
        repository.commit(Path(scratch), f"Export step {run.step} with neuron-po")
