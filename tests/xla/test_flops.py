"""`estimate`'s FLOPs against the products in the real graphs, as often as a real run calls each."""

import math
import re
from unittest import mock

import pytest
import torch

import neuron_po
from neuron_po.distributed.mesh import Mesh
from neuron_po.engine.engine import Engine
from neuron_po.learner import graphs as compiling
from neuron_po.learner.launch import claim_process
from neuron_po.planning.flops import FlopCounter
from neuron_po.planning.setup import prepare
from tests.support import tiny
from tests.support.processes import call

SIZES = {"hidden_size": 64, "intermediate_size": 160}


def flops_in(hlo):
    """Twice each product's outputs, times the length that it sums over."""
    shapes = {
        name: [int(size) for size in sizes.split(",") if size]
        for name, sizes in re.findall(r"%([\w.-]+) = \w+\[([\d,]*)\]", hlo)
    }
    dots = re.findall(r"%([\w.-]+) = \S+ dot\([^%]*%([\w.-]+),.*lhs_contracting_dims=\{([\d,]*)\}", hlo)
    assert len(dots) == hlo.count(" dot(")
    return sum(
        2 * math.prod(shapes[name]) * math.prod(shapes[left][int(dim)] for dim in summed.split(",") if dim)
        for name, left, summed in dots
    )


def counting(backend, calls):
    """Each program is traced once and never compiled. Every call is listed by its FLOPs, and gives ones."""
    import torch_xla

    def program(function):
        traced = []

        def run(*inputs):
            if not traced:
                outputs = list(function(*inputs))
                ones = [torch.ones(output.shape, dtype=output.dtype) for output in outputs]
                traced.extend([flops_in(torch_xla._XLAC._get_xla_tensors_hlo(outputs)), ones])
            calls.append(traced[0])
            return tuple(map(backend.put, traced[1]))

        return run

    backend.program = program
    return backend


def compare_with_runs(jobs):
    claim_process()
    calls, open_backend = [], compiling.open_backend
    compiling.open_backend = lambda *arguments: counting(open_backend(*arguments), calls)
    compiling.Graphs.settle = Engine.warm_up = lambda _: None
    for name, job in jobs.items():
        (option,) = neuron_po.estimate(job, overrides=["target=trn1.2xlarge", "world_size=1"])["options"]
        calls.clear()
        with mock.patch.dict("os.environ", NEURON_PO_HOME=name):
            neuron_po.train(job, overrides=[*option["overrides"], "target=auto"], overwrite=True)
        print(f"{name}: {option['flops'] / sum(calls):.4f}")
        assert option["flops"] == pytest.approx(sum(calls), rel=0.03), name


def test_a_runs_flops_are_those_of_its_graphs(job, zoo):
    def on_xla(type="dpo", family="llama", **changes):
        return job(type, backend="xla", model=zoo.model(family, **SIZES), dataset__eval=0.25, **changes)

    jobs = {
        "dense": on_xla(train__num_train_epochs=1.5, train__eval_steps=2),
        "mixture": on_xla(family="qwen3_moe"),
        "context": on_xla(shape=[1, 16], context=64),
        "baseline and checkpointing": on_xla("kto", train__gradient_checkpointing=True),
    }
    print(call(compare_with_runs, jobs).out)


def compare_with_a_shard(job):
    import torch_xla

    from neuron_po.backends.xla import XlaBackend

    torch_xla.device()
    setup, calls = prepare(neuron_po.load_job(job), planning=True), []
    backend = counting(XlaBackend(setup.choice, False, Mesh.consecutive(0, setup.layout)), calls)
    Engine(setup.spec(setup.model_spec, trains=True), backend, None, None).warm_up()
    counter = FlopCounter(setup.model_spec, 8, False, 2)
    size = counter.fixed_size(setup.format)
    assert list(filter(None, calls)) == pytest.approx([counter.forward(size), counter.with_gradient(size)], rel=0.03)


def test_a_shards_flops_include_its_padded_heads_and_a_long_rows_attention(job, zoo):
    layout = {"backend": "auto", "target": "trn1", "world_size": 8, "tensor_parallel_size": 8}
    call(compare_with_a_shard, job(model=zoo.model(**tiny.NINE_HEADS), shape=[1, 1024], **layout))
