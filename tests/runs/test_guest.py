"""In a caller's process, results depend on the job alone, and the process is left as it was found."""

import os
import random
import signal
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager

import numpy as np
import pytest
import torch

import neuron_po
from neuron_po.runs.folder import RunFolder
from tests.runs.helpers import assert_identical, contents, logps


@contextmanager
def setting(write, value, default):
    write(value)
    try:
        yield
    finally:
        write(default)


@contextmanager
def mixed_precision():
    with (
        torch.autocast("cpu", torch.bfloat16),
        setting(torch.set_default_dtype, torch.float64, torch.float32),
        setting(torch.set_float32_matmul_precision, "medium", "highest"),
        torch.no_grad(),
    ):
        yield


@contextmanager
def inference_on_meta():
    with setting(torch.set_default_dtype, torch.bfloat16, torch.float32), torch.inference_mode(), torch.device("meta"):
        yield


def process_state():
    return (
        dict(os.environ),
        torch.get_rng_state().tolist(),
        np.random.get_state()[1].tolist(),
        random.getstate(),
        (torch.get_default_dtype(), torch.get_default_device(), torch.get_float32_matmul_precision()),
        (torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_autocast_enabled("cpu")),
        (torch.get_num_threads(), signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)),
    )


@pytest.mark.parametrize("caller", [mixed_precision, inference_on_meta])
def test_a_callers_settings_change_no_result_and_stay(finished, monkeypatch, caller):
    monkeypatch.delenv("USE_TORCH_XLA")
    with caller():
        before = process_state()
        neuron_po.train(finished | {"output_dir": "inside"})
        assert process_state() == before
    assert_identical("inside", "run")


def test_the_other_commands_are_guests_too(finished, monkeypatch):
    def results(folder):
        neuron_po.export("run", overrides=["packaging=merged_model"], to=folder)
        planned = neuron_po.plan(finished)["steps"]
        return planned, logps("run"), neuron_po.sample("run", "why", max_new_tokens=4), contents(folder)

    expected = results("clean")
    monkeypatch.setenv("USE_TORCH_XLA", "1")
    with mixed_precision():
        before = process_state()
        assert results("inside") == expected and process_state() == before


def test_plans_in_threads_leave_every_layer_with_its_weights(job):
    made, before = job(), process_state()[0]
    with ThreadPoolExecutor(3) as pool:
        plans = [pool.submit(neuron_po.plan, made) for _ in range(3)]
        while wait(plans, timeout=0.001).not_done:
            assert not torch.nn.Linear(1, 1).weight.is_meta
    assert {plan.result()["steps"] for plan in plans} == {4}
    assert not torch.nn.Linear(1, 1).weight.is_meta and process_state()[0] == before


def test_a_second_interrupt_is_an_exception_and_frees_the_run(job):
    def press_twice(entry):
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt, match="Stopped at once") as raised:
        neuron_po.train(job(), on_log=press_twice)
    with RunFolder("run").locked():
        assert isinstance(raised.value, neuron_po.Interrupted)
