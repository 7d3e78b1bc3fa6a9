"""The self-test's quick form, and its report. The whole is too slow for CI: run `neuron-po doctor --self-test`."""

import json
import multiprocessing
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import torch

from neuron_po.backends import selection
from neuron_po.backends.hardware import CHIPS
from neuron_po.backends.selection import Choice
from neuron_po.diagnostics import cases, self_test
from neuron_po.errors import RunFailed
from neuron_po.job import load_job
from neuron_po.planning.setup import prepare
from tests.support.processes import _torchrun, cli


def use_float32_and_forked_torchrun():
    def run(command, env, stdout):
        def as_torchrun():
            os.environ.update(env)
            os.dup2(2, 1)
            _torchrun(*command[3:])

        assert command[:3] == [sys.executable, "-m", "torch.distributed.run"]
        (process := multiprocessing.get_context("fork").Process(target=as_torchrun)).start()
        process.join()
        return subprocess.CompletedProcess(command, process.exitcode)

    self_test.subprocess, selection.fast_at_bfloat16 = SimpleNamespace(run=run), lambda _: False


def test_the_quick_form_passes_on_one_rank_on_two_and_under_torchrun():
    done = cli("doctor", "--self-test", "--quick", "--backend=cpu", "--json", before=use_float32_and_forked_torchrun)
    report = json.loads(Path(done.json()["report"]).read_text())
    assert [(case["passed"], list(case["seconds"])) for case in report["cases"]] == [(True, ["precompile", "run"])] * 3
    assert torch.__version__.startswith(report["packages"]["torch"])


def fail_in_three_ways():
    measure, exp = self_test._measure_on_device, torch.exp

    def fail(job, case, seconds):
        if case.under_torchrun:
            raise RunFailed("Graph MODULE_1 did not compile; its log is /home/ada/model.log (NCC_EVRF007)")
        if job.world_size == 1:
            return measure(load_job(job, ["loss.beta=0.101"]), case, seconds)
        torch.exp = lambda tensor: exp(tensor) * 2
        return measure(job, case, seconds)

    self_test._measure_on_device, selection.fast_at_bfloat16 = fail, lambda _: False


def test_failures_are_reported_without_the_owners_paths():
    words = ["doctor", "--self-test", "--quick", "--backend=cpu", "--report=out/found.json"]
    done = cli(*words, before=fail_in_three_ways, env={"NEURON_CC_FLAGS": "--logfile=/home/ada/log"}, status=1)
    text = Path("out/found.json").read_text()
    differs, faulty, uncompiled = (case["found"] for case in json.loads(text)["cases"] if not case["passed"])
    assert differs.startswith("differs by 1.") and "exp is wrong" in faulty and uncompiled == "RunFailed NCC_EVRF007"
    assert "/" not in text and "ada" not in text and "/home/ada/model.log" in done.out


def test_every_case_can_be_planned_for_a_trn1(tmp_path):
    choice = Choice("xla", "test", "bfloat16", chip=CHIPS["trn1"])
    for case in cases.layout_cases(choice) + cases.feature_cases(choice):
        job = cases.base_job(case.model, Choice("cpu", "test", "float32"), tmp_path)
        setup = prepare(load_job(job, [case.on_both, case.on_device, {"target": "trn1"}]), planning=True)
        assert setup.layout.tensor == case.on_device["tensor_parallel_size"], case.name
