"""What is required of any model's graphs, on real torch-xla."""

import re
from pathlib import Path

from tests.support import plain
from tests.support.processes import call, cli
from tests.support.runs import run
from tests.xla.test_graphs import ACCEPTED, DOCUMENTED
from tests.xla.tracing import each_graph, hlo, logged_graphs, operators

# AWS's compiler documents its limits for `convolution`, so it takes it.
TAKEN = {*DOCUMENTED.split(), *ACCEPTED.split(), "convolution"}


def lint(job):
    for name, text in each_graph(job, hlo)[1].items():
        assert set(operators(text)) <= TAKEN, (name, set(operators(text)) - TAKEN)
        assert not re.search(r"\[[^\]]*(<=|\?)", text), "a dynamic shape"


def check_graphs(job, model, shards):
    """`precompile` sees zeros, which send every token to the same experts. The run's weights and data route freely."""
    made = job(model=model, shape=[1, 48], train__max_steps=2)
    expected, before, after = run(made), Path("before").resolve(), Path("after").resolve()
    cli("precompile", made, "backend=xla", env={"XLA_SAVE_TENSORS_FILE": before})
    cli("train", made, "backend=xla", "--overwrite", "--require-cache", env={"XLA_SAVE_TENSORS_FILE": after})
    assert len(set(logged_graphs(after))) == 4 and set(logged_graphs(after)) == set(logged_graphs(before))
    plain.Curve.of_run("run").assert_close(expected)
    chip = {"backend": "auto", "target": "trn1", "precision": "bfloat16", "world_size": 2}
    call(lint, made | chip | {"tensor_parallel_size": 2 if shards else 1})
