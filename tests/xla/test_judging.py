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


def test_a_sweep_needs_only_trainings_graphs_and_refuses_a_key_that_changes_them(job):
    made = job(dataset__eval=tiny.rows(count=4, seed=1), train__max_steps=2, backend="xla")
    before, after = Path("before").resolve(), Path("after").resolve()
    cli("train", made, "output_dir=alone", env={"XLA_SAVE_TENSORS_FILE": before})
    flags = ["--vary", "train.learning_rate=1e-9,2e-3", "cache_dir=other", "--json"]
    best = cli("sweep", made, *flags, env={"XLA_SAVE_TENSORS_FILE": after}).json()["best"]
    assert set(logged_graphs(after)) <= set(logged_graphs(before))
    ours, alone = (Path(run, "adapter/adapter_model.safetensors").read_bytes() for run in (best, "alone"))
    assert ours == alone
    assert "--vary lora.rank" in cli("sweep", made, "--vary", "lora.rank=2,4", status=2).err
