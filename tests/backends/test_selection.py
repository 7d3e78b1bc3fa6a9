"""Which backend and layout a job gets on this machine."""

import subprocess
import sys

import pytest

import neuron_po
from neuron_po import Refused, RunFailed
from neuron_po.backends import hardware
from neuron_po.backends.eager import max_unfused_keys
from neuron_po.backends.opening import compiler_for
from neuron_po.backends.selection import HARMFUL_ON_TRAINIUM, HARMFUL_ON_XLA, choose_backend
from tests.support import trn1
from tests.support.processes import ROOT

NATIVE = {"torch-neuronx": "2.14.3.0.1+b1b6c66", "neuronx-cc": "2.28.7631.0+8f7b0cf5"}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def become(kind="trn1.2xlarge", **options):
        monkeypatch.setattr(hardware, "ROOT", trn1.machine(tmp_path / kind, kind, **options))
        monkeypatch.syspath_prepend(hardware.ROOT)

    return become


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"world_size": 4}, "runs 1, 2, 8, 32 workers"),
        ({"world_size": 48}, "whole nodes of 32"),
        ({"world_size": 32, "tensor_parallel_size": 16}, "can run 1, 2, 4, 8, 32, not 16"),
        ({"target": "trn2", "world_size": 64, "tensor_parallel_size": 8}, "can run 1, 2, 4, 16, 64, not 8"),
        ({"target": "trn2", "world_size": 64, "tensor_parallel_size": 32}, "can run 1, 2, 4, 16, 64, not 32"),
        ({"compile": True}, "does not use torch.compile"),
        ({"backend": "cpu"}, "needs backend xla"),
    ],
)
def test_what_a_chip_cannot_run_is_refused_with_what_it_can(job, changes, message):
    with pytest.raises(Refused, match=message):
        neuron_po.plan(job(backend="auto", target="trn1") | changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"target": "trn1", "backend": "auto"}, "has no trn1 devices"),
        ({"backend": "neuron"}, "has no trn2 devices"),
        ({"backend": "cuda"}, "no CUDA device"),
        ({"replay": True}, "only the xla backend"),
        ({"compiler_flags": ["-O1"]}, "for neuronx-cc"),
        ({"train__eval_steps": 1}, "nothing to evaluate on"),
        ({"lora__target_modules": ["q_proj", "nope"]}, "no layer 'nope'"),
    ],
)
def test_what_this_machine_or_model_will_not_do_is_refused(job, changes, message):
    with pytest.raises(Refused, match=message):
        neuron_po.train(job(**changes))


@pytest.mark.parametrize(
    ("versions", "message"),
    [
        ({}, "not installed"),
        ({"torch-neuronx": "1.0"}, "placeholder"),
        (dict.fromkeys(hardware.AWS_PACKAGES, "2.14.3.0.1234"), "another chip"),
    ],
)
def test_neuron_devices_with_a_broken_stack_are_an_error_and_doctor_says_why(job, machine, versions, message):
    machine(versions=versions)
    with pytest.raises(RunFailed, match=message):
        neuron_po.train(job(backend="auto"))
    assert message in neuron_po.doctor()["checks"][1]["remedy"]
    assert neuron_po.plan(job(backend="auto"))["instance"] == "trn1.2xlarge"


def remedies():
    return {check["check"]: check["remedy"] for check in neuron_po.doctor()["checks"]}


def test_a_trainium_instance_without_its_devices_does_not_fall_back_on_its_cpu(job, machine):
    machine(devices=0)
    with pytest.raises(RunFailed, match="--device=/dev/neuron0"):
        neuron_po.train(job(backend="auto"))
    assert "--device=/dev/neuron0" in remedies()["devices"]
    assert choose_backend(neuron_po.load_job(job(backend="cpu"))).name == "cpu"


def test_another_instance_without_devices_is_an_ordinary_machine(job, machine):
    machine("c7i.large", devices=0)
    assert choose_backend(neuron_po.load_job(job(backend="auto"))).name == "cpu"


def test_the_islpy_that_breaks_every_compile_is_named(job, machine):
    machine("trn2.3xlarge", versions=NATIVE | {"neuronx-cc": "2.27.5334.0", "islpy": "2026.2"})
    with pytest.raises(RunFailed, match=r"Install islpy==2026\.1"):
        neuron_po.train(job(backend="auto"))


def test_a_plan_off_the_chip_names_the_key_of_a_real_trn2(job, machine):
    made = job(backend="auto", target="trn2.3xlarge")
    planned = neuron_po.plan(made)["key"]
    machine("trn2.3xlarge", versions=NATIVE | {"torch": "2.14.0+cpu"})
    assert neuron_po.plan(made)["key"] == planned


@pytest.mark.parametrize(("needs", "status"), [("2.17", 0), ("9.43", 1)])
def test_a_wheel_for_a_newer_glibc_is_named_without_importing_torch(machine, needs, status):
    machine("trn2.3xlarge", versions=NATIVE | {"torch-neuronx": "2.14.3.0.282"})
    (hardware.ROOT / "torch_neuronx").mkdir()
    (hardware.ROOT / "torch_neuronx/_C.so").write_bytes(f"\0GLIBC_2.2.5\0GLIBC_{needs}\0GLIBCXX_99.1\0".encode())
    program = f"""
import sys, pathlib, neuron_po
from neuron_po.backends import hardware
hardware.ROOT = pathlib.Path({str(hardware.ROOT)!r})
sys.path.insert(0, str(hardware.ROOT))
sys.modules["torch"] = None
sys.exit(neuron_po.doctor()["checks"][1]["remedy"])
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, "needs glibc 9.43" in done.stderr) == (status, bool(status)), done.stderr


@pytest.mark.parametrize("variable", [*HARMFUL_ON_TRAINIUM, *HARMFUL_ON_XLA])
def test_a_variable_that_would_spoil_the_results_is_refused_on_the_chip(job, machine, monkeypatch, variable):
    machine()
    monkeypatch.setenv(variable, "1")
    with pytest.raises(Refused, match=f"^{variable} would"):
        neuron_po.train(job(backend="auto"))


def test_doctor_says_that_a_trn1_cannot_use_transformers_5(machine):
    machine(versions={"transformers": "5.1.0"})
    assert "transformers.utils.fx" in remedies()["transformers"]


def test_the_chip_and_its_grouping_of_cores_set_the_key_the_workers_and_their_memory(job, machine, monkeypatch):
    def found():
        plan = neuron_po.plan(made)
        choice = choose_backend(neuron_po.load_job(made))
        return plan["key"], choice.devices, choice.memory() / hardware.GIB

    made = job(backend="neuron", world_size=4)
    machine("trn3.48xlarge", versions=NATIVE)
    on_trn3 = found()
    machine("trn2.3xlarge", versions=NATIVE)
    on_trn2 = found()
    monkeypatch.setenv("NEURON_LOGICAL_NC_CONFIG", "1")
    keys, workers, memory = zip(on_trn3, on_trn2, found(), strict=True)
    assert (len(set(keys)), workers, memory) == (3, (4, 4, 8), (36, 24, 12))


def test_native_graphs_are_found_in_their_nested_folders(job, tmp_path):
    made = neuron_po.load_job(job(backend="neuron"))
    compiler = compiler_for(made, choose_backend(made, planning=True))
    graphs = ["ab/cd/abcd01.neff", "ab/cd/abcd02.neff", "ab/ef/abef01.neff"]
    for name in graphs:
        (path := tmp_path / compiler.folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    assert compiler.graphs(tmp_path) == graphs


def test_trn2_is_counted_as_holding_all_attention_scores(job):
    choice = choose_backend(neuron_po.load_job(job(backend="neuron")), planning=True)
    assert max_unfused_keys(choice) >= 8192
