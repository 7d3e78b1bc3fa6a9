import json
import shutil
from pathlib import Path

import pytest

import neuron_po
from neuron_po.files import files_under
from tests.support.plain import Curve, log_of


class Crash(BaseException):
    pass


def broken(job, step, **options):
    """Train until the log entry of `step`, and end as a kill would."""

    def on_log(entry):
        if entry["step"] == step:
            raise Crash

    with pytest.raises(Crash):
        neuron_po.train(job, on_log=on_log, **options)


def assert_identical(first, second):
    assert log_of(first)[:-1] == log_of(second)[:-1]
    Curve.of_run(first).assert_close(Curve.of_run(second), 0)


def contents(folder):
    paths = (path for path in files_under(Path(folder)) if not path.name.startswith("."))
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def logps(*arguments, **options):
    return [value for row in neuron_po.score(*arguments, **options) for value in row["logps"]]


def edit_json(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


def without_digests(folder):
    """Leave a run as the first release stored it: no copy of the tokenizer, no markers in exports, names alone."""
    folder = Path(folder)
    shutil.rmtree(folder / "start_tokenizer")
    for marker in folder.glob("*/export.json"):
        marker.unlink()
    shutil.rmtree(folder / "start_examples")
    (folder / "prompts.safetensors").unlink()
    record = json.loads((folder / "run.json").read_text())
    kept = record["kept"] | {"row": record["kept"]["max_example_tokens"]}
    identity = record["identity"] | {"dataset.train": "unknown", "dataset.eval": "unknown"}
    old = {"format_version": 1, "kept": kept, "identity": identity, "finished": record["finished"]}
    (folder / "run.json").write_text(json.dumps(old))
    names = [name for name in json.loads((folder / ".neuron_po.files").read_text()) if (folder / name).exists()]
    (folder / ".neuron_po.files").write_text(json.dumps(names))
