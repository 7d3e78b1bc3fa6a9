"""The trn1 path on real torch-xla, with stand-ins for AWS's packages that follow their documented behaviour."""

from pathlib import Path

import pytest

import neuron_po
from tests.support import trn1
from tests.support.processes import cli


@pytest.fixture
def on_trn1(job, tmp_path):
    variables = trn1.with_stand_ins(tmp_path)

    def run(command, *words, ranks=1, **env):
        made = job(backend="auto")
        return cli(command, made, *words, ranks=ranks, env=variables | env, before=trn1.become_one)

    return run


def test_precompile_then_train_compiles_each_graph_once(on_trn1, job):
    result = on_trn1("precompile", "--json").json()
    assert (result["graphs"], result["compiled"], trn1.compiles()) == (4, 4, 4)
    assert len(list(Path("cache/neuronxcc-2.23.6484.0+standin").glob("MODULE_*/model.done"))) == 4
    assert not Path("run").exists() and not list(Path("home").rglob("*.safetensors"))
    on_trn1("train", "--require-cache")
    assert trn1.compiles() == 4
    # Off the chip, plan assumes the extra's versions and finds the same key.
    plan = neuron_po.plan(job(backend="auto", target="trn1", world_size=1))
    assert (plan["key"], plan["cached"]) == (result["key"], True)


def test_on_two_ranks_the_parallel_compiler_can_import_torch_xla(on_trn1):
    result = on_trn1("precompile", "tensor_parallel_size=2", "--json", ranks=2, STAND_IN_IMPORTS_XLA=1).json()
    assert (result["graphs"], trn1.compiles()) == (4, 4)
    assert [record["state"] for record in neuron_po.cache_list("cache")["records"]] == ["cached"]
