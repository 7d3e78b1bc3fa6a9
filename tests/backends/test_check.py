"""A device that gives wrong answers stops the run."""

import os
from pathlib import Path

import pytest
import torch

from neuron_po.backends import check
from neuron_po.backends.eager import Backend
from neuron_po.backends.selection import Choice
from neuron_po.distributed.ranks import Ranks
from neuron_po.errors import DeviceFault
from tests.support.processes import call, cli


def drop_all_reduces():
    torch.distributed.all_reduce = lambda *_, **__: None


def spoil_exp_on_the_second_rank():
    if os.environ["RANK"] == "1":
        exp = torch.exp
        torch.exp = lambda tensor: exp(tensor) * 1.01


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (drop_all_reduces, "rank 0: the sum over all ranks is the rank's own value, so all-reduces do nothing"),
        (spoil_exp_on_the_second_rank, "rank 1: exp is wrong by"),
    ],
)
def test_train_stops_before_its_first_step_and_names_the_cause(job, fault, cause):
    stopped = cli("train", job(), ranks=2, before=fault, status=1)
    assert cause in stopped.err and "step 1" not in stopped.err and not Path("run/run.json").exists()


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("spoil", [torch.zeros_like, lambda tensor: tensor * torch.nan, lambda tensor: tensor.flip(0)])
def test_each_wrong_result_is_named(precision, spoil):
    backend = Backend(Choice("cpu", "test", precision))
    assert check.run_check(backend) == {}
    backend.program = lambda function: lambda *inputs: tuple(map(spoil, function(*inputs)))
    assert tuple(check.run_check(backend)) == check._NAMES


def compare_adapters():
    ranks, generator = Ranks(), torch.Generator().manual_seed(0)
    start = torch.randn(100_003, generator=generator) / 50
    adapter = start + 1e-5 * torch.randn(100_003, generator=generator)
    check.require_same_adapter(ranks, start, start)
    adapter[7] = torch.nextafter(adapter[7], adapter[7] + ranks.rank)
    check.require_same_adapter(ranks, adapter, start)
    adapter[-1] += 1e-5 * ranks.rank
    with pytest.raises(DeviceFault, match="on rank 1 differs"):
        check.require_same_adapter(ranks, adapter, start)


def test_adapters_may_differ_in_a_last_bit_but_not_in_one_weights_update():
    call(compare_adapters, ranks=2)
