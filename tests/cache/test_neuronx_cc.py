"""Extracting, compiling and publishing trn1's graphs. AWS's packages are stand-ins, and a graph is a number."""

import json
import os
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

import neuron_po
from neuron_po import Refused, RunFailed
from neuron_po.backends import hardware
from neuron_po.backends.opening import compiler_for
from neuron_po.backends.selection import choose_backend
from neuron_po.cache.registry import Registry
from neuron_po.distributed.ranks import Ranks
from neuron_po.learner.graphs import Graphs
from tests.support import trn1
from tests.support.processes import Running, call


@pytest.fixture(autouse=True)
def on_trn1(tmp_path, monkeypatch):
    for name, value in trn1.with_stand_ins(tmp_path).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(tempfile, "tempdir", os.environ["TMPDIR"])
    monkeypatch.setattr(hardware, "ROOT", tmp_path / "machine")
    monkeypatch.syspath_prepend(hardware.ROOT)
    monkeypatch.syspath_prepend(trn1.STAND_INS)
    yield
    for module in ("neuronxcc", "neuron_wrapper"):
        sys.modules.pop(module, None)


def run(numbers="123", extracting=True, required=False, name="first", then=None, **settings):
    """Meet some graphs as a command would, and settle the cache. `name` stands for the rest of the key."""
    job = neuron_po.load_job({"type": "dpo", "model": "owner/model", "cache_dir": "cache"} | settings)
    compiler = compiler_for(job, choose_backend(job))
    record = {"model_type": "llama", "neuron": compiler.identity() | {"name": name}}
    graphs = Graphs(SimpleNamespace(job=job, compiler=compiler, record=lambda: record), Ranks(), required)
    with graphs.staged(extracting):
        for number in numbers:
            __import__("neuron_wrapper").meet(number)
        if then:
            then()
        graphs.settle()
    return graphs


def train(numbers="123", **options):
    return run(numbers, extracting=False, **options)


def is_cached():
    return [record["state"] for record in neuron_po.cache_list("cache")["records"]] == ["cached"]


def test_precompiled_graphs_serve_training_and_leave_no_folder_or_variable_behind():
    before = dict(os.environ)
    assert run().compiled == trn1.compiles() == 3
    assert train(required=True).hit and trn1.compiles() == 3
    assert not list(Path("tmp").rglob("MODULE_*")) and dict(os.environ) == before


def test_graphs_that_another_key_compiled_are_reused():
    run("123")
    assert run("124", name="second").compiled == 1 and trn1.compiles() == 4


def test_flags_reach_the_compiler_and_the_key_but_a_cache_path_does_not(monkeypatch):
    first = run()
    monkeypatch.setenv("NEURON_CC_FLAGS", "--cache_dir /elsewhere --retry_failed_compilation")
    assert run().key == first.key
    second = run(compiler_flags=["-O1"])
    assert second.key != first.key and second.compiled == 3
    flags = json.loads(next(Path("cache").glob(f"*/{second.names[0]}/compile_flags.json")).read_text())
    assert {"-O1", "--model-type=transformer", "--auto-cast=none"} <= set(flags)


@pytest.mark.parametrize("extracting", [True, False])
@pytest.mark.parametrize(
    ("error", "remedy"),
    [
        ("[NCC_EVRF007]", "too many instructions"),
        ("[NCC_EOOM001]", "core's memory"),
        ("[NCC_EVRF024]", "4 GB"),
        ("Killed", "host ran out"),
    ],
)
def test_a_failed_graph_is_named_with_its_log_and_remedy_and_is_the_only_one_lost(
    monkeypatch, extracting, error, remedy
):
    monkeypatch.setenv("STAND_IN_FAIL_AT", "2")
    monkeypatch.setenv("STAND_IN_ERROR", error)
    with pytest.raises(RunFailed, match=remedy) as raised:
        run(extracting=extracting)
    log = next(Path("tmp").absolute().rglob("model.log"))
    assert f"Graph {log.parent.name} did not compile; its log is {log}" in str(raised.value) and not is_cached()
    run(extracting=extracting)
    assert is_cached() and trn1.compiles() == 4


def test_an_error_after_a_successful_compile_costs_no_second_compile():
    def fail():
        raise TypeError("expected str, bytes or os.PathLike object, not NoneType")

    with pytest.raises(TypeError):
        train(then=fail)
    train()
    assert is_cached() and trn1.compiles() == 3


def test_a_non_zero_exit_after_success_is_success(monkeypatch):
    monkeypatch.setenv("STAND_IN_EXIT", "1")
    run()
    assert is_cached()


def test_a_kill_halfway_caches_nothing_and_its_stale_lock_does_not_block():
    Running(run, (), env={"STAND_IN_KILL_AT": 2}, before=trn1.become_one).wait(-9)
    assert list(Path("tmp").rglob("*.pb.lock")) and not is_cached()
    with pytest.raises(Refused, match="precompile"):
        train(required=True)
    run()
    assert is_cached() and trn1.compiles() == 4


def be_a_node_that_publishes_slowly():
    trn1.become_one()
    publish = Registry.publish
    Registry.publish = lambda *arguments: (time.sleep(0.2), publish(*arguments))


def test_nodes_that_share_a_cache_compile_once_and_not_in_their_shared_home():
    call(run, ranks=2, per_node=1, before=be_a_node_that_publishes_slowly)
    compiled = Path("calls").read_text().splitlines()
    assert is_cached() and len(compiled) == 3
    assert all(Path(graph).is_relative_to(os.environ["TMPDIR"]) for graph in compiled)


def test_a_damaged_graph_is_compiled_again_despite_a_stale_lock_beside_it():
    run()
    neff = next(Path("cache").rglob("model.neff"))
    neff.write_text(neff.read_text().upper())
    neff.with_name("model.hlo_module.pb.lock").touch()
    with pytest.raises(Refused, match=r"model\.neff is altered"):
        train(required=True)
    assert run().compiled == 1
    assert train(required=True).hit


def test_require_cache_stops_before_the_compiler_starts():
    run("12")
    with pytest.raises(RunFailed, match=r"MODULE_3\S+ is outside the manifest"):
        train("123", required=True)
    assert trn1.compiles() == 2


def test_training_refuses_to_run_in_extraction_mode(monkeypatch):
    monkeypatch.setenv("NEURON_EXTRACT_GRAPHS_ONLY", "1")
    with pytest.raises(RunFailed, match="junk"):
        train()
