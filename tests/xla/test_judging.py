"""`evaluate` and `rank` on real torch-xla."""

from pathlib import Path

import pytest

import neuron_po
from tests.evaluation.support import read_rows
from tests.support import tiny
from tests.support.processes import cli
from tests.xla.tracing import logged_graphs


def test_evaluate_and_rank_run_only_trainings_score_graph(job):
    before, after = Path("before").resolve(), Path("after").resolve()
    made = job("reward", dataset__eval=tiny.rows(count=4, seed=1), train__max_steps=1)
    cli("train", made, "backend=xla", env={"XLA_SAVE_TENSORS_FILE": before})
    rows = [{"prompt": "why", "responses": [" no", " yes it is"]}]
    source, logging = tiny.write_rows(Path("rows.jsonl"), rows), {"XLA_SAVE_TENSORS_FILE": after}
    result = cli("evaluate", "run", "backend=xla", "--json", env=logging).json()
    cli("rank", "run", source, "backend=xla", "--output", "ranked.jsonl", env=logging)
    assert len(set(logged_graphs(after))) == 2 and set(logged_graphs(after)) < set(logged_graphs(before))
    on_cpu = neuron_po.evaluate("run", overrides="backend=cpu")
    margins = [one["runs"][0]["sets"]["held_out"]["margin"] for one in (result, on_cpu)]
    assert margins[0] == pytest.approx(margins[1], abs=1e-5)
    (expected,) = neuron_po.rank("run", rows, overrides="backend=cpu")
    assert read_rows("ranked.jsonl")[0]["scores"] == pytest.approx(expected["scores"], abs=1e-5)
