"""OUTPUT_DIR/sweep/: what a sweep has measured so far, so that it goes on after a kill, and its page."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any

from pydantic import TypeAdapter

from neuron_po.distributed.ranks import Ranks
from neuron_po.errors import Refused
from neuron_po.files import check_version, read_json, write_json
from neuron_po.runs.folder import RunFolder
from neuron_po.runs.s3.mirror import writable
from neuron_po.sweeping.halving import Standing

FOLDER, STATE, PAGE = "sweep", "sweep.json", "sweep.html"
VERSION = 1
_STANDINGS = TypeAdapter(dict[str, dict[int, Standing]])


@dataclass
class SweepState:
    """The same on every rank."""

    folder: RunFolder | None
    """On the first rank."""
    identity: dict[str, Any]
    """All that the standings depend on, by what a message calls it."""
    standings: dict[str, dict[int, Standing]] = field(default_factory=dict)
    """By a trial's name, and the step that it was to reach."""

    def note(self, trial: str, step: int, standing: Standing) -> None:
        self.standings.setdefault(trial, {})[step] = standing
        self.write()

    def write(self) -> None:
        stored = {name: {step: asdict(one) for step, one in own.items()} for name, own in self.standings.items()}
        if self.folder:
            with self.folder.writing() as scratch:
                write_json(scratch / STATE, {"format_version": VERSION, "identity": self.identity, "trials": stored})


@contextmanager
def open_state(output_dir: str, identity: dict[str, Any], overwrite: bool, ranks: Ranks) -> Iterator[SweepState]:
    with ExitStack() as stack:
        folder = stack.enter_context(writable(f"{output_dir.rstrip('/')}/{FOLDER}")) if ranks.is_main else None
        stored = ranks.share(_stored(folder, identity, output_dir) if folder and not overwrite else {})
        state = SweepState(folder, identity, _STANDINGS.validate_python(stored))
        if overwrite:
            state.write()
        yield state


def _stored(folder: RunFolder, identity: dict[str, Any], output_dir: str) -> dict[str, Any]:
    if not (path := folder.path / STATE).is_file():
        return {}
    if folder.is_altered(STATE):
        raise Refused(f"{path} is not as the sweep wrote it. Remove it, and the trials are measured again.")
    check_version(stored := read_json(path), path, VERSION)
    if stored["trials"] and (changed := [name for name in identity if stored["identity"].get(name) != identity[name]]):
        raise Refused(
            f"output_dir: {output_dir} holds a sweep that differs in {' and '.join(changed)}. Choose another, or "
            "start again with --overwrite."
        )
    return stored["trials"]
