"""The cost model against the real graphs: each one's counts, and a run's FLOPs as often as it calls each."""

import math
from unittest import mock

import numpy as np
import pytest
import torch

import neuron_po
from benchmarks.graphs import Graph
from neuron_po.engine.engine import Engine
from neuron_po.learner import graphs as compiling
from neuron_po.learner.launch import claim_process
from tests.support import tiny
from tests.support.processes import call
from tests.xla.tracing import each_graph, hlo

SIZES = {"hidden_size": 64, "intermediate_size": 160}
WIDE = {"hidden_size": 256, "intermediate_size": 768}


def counts_in(hlo):
    graph = Graph(hlo)
    elementwise = sum(math.prod(shape) for _, shape in graph.elementwise())
    return np.array([sum(flops for _, flops in graph.matmuls()), elementwise, graph.least_bytes()], float)


def counting(backend, calls):
    """Each program is traced once and never compiled. Every call is listed by its FLOPs, and gives ones."""
    import torch_xla

    def program(function):
        traced = []

        def run(*inputs):
            if not traced:
                outputs = list(function(*inputs))
                ones = [torch.ones(output.shape, dtype=output.dtype) for output in outputs]
                traced.extend([counts_in(torch_xla._XLAC._get_xla_tensors_hlo(outputs))[0], ones])
            calls.append(traced[0])
            return tuple(map(backend.put, traced[1]))

        return run

    backend.program = program
    return backend


def compare_with_runs(jobs):
    claim_process()
    calls, open_backend = [], compiling.open_backend
    compiling.open_backend = lambda *arguments: counting(open_backend(*arguments), calls)
    compiling.needs_check = lambda _: False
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


def compare_with_graphs(jobs):
    for name, (job, tolerances) in jobs.items():
        setup, graphs = each_graph(job, lambda outputs: counts_in(hlo(outputs)))
        costs = setup.cost_model(setup.model_spec)
        size, later = costs.fixed_size(sees_earlier_rows="score 1" in graphs), " 1" * ("score 1" in graphs)
        # A chain's gradient starts at its last row.
        expected = {f"score{later}": costs.score(size), "accumulate": costs.accumulate(size)}
        if decoding := setup.decoding:
            expected["decode"] = costs.decode(decoding.slots, decoding.tokens, setup.pool_tokens)
        for program, cost in expected.items():
            ratios = np.array([cost.flops, cost.elementwise, cost.bytes]) / graphs[program]
            print(name, program, ratios.round(3))
            # The graph of `decode` returns the whole cache, and pads this small vocabulary to draw from it.
            assert (abs(ratios - 1) < ([0.05, 0.4, 0.4] if program == "decode" else tolerances)).all(), (
                name,
                program,
                ratios,
            )


def test_each_programs_flops_elementwise_results_and_bytes_are_those_of_its_graph(job, zoo):
    def on_trn1(family="llama", sizes=WIDE, **changes):
        chip = {"backend": "auto", "target": "trn1", "precision": "bfloat16", "world_size": 1, "shape": [1, 64]}
        return job(model=zoo.model(family, **sizes), **chip | changes)

    shard = {"shape": [1, 1024], "world_size": 8, "tensor_parallel_size": 8}
    # In a shard this narrow the masks outweigh the rest, and a graph does not show which bytes are codes.
    all_three, no_bytes, only_flops = [0.03, 0.3, 0.3], [0.03, 0.1, math.inf], [0.03, math.inf, math.inf]
    jobs = {
        "padded heads": (on_trn1(sizes=tiny.NINE_HEADS, **shard), only_flops),
        "dense": (on_trn1(scored_tokens=32, train__gradient_checkpointing=True, rollout={"slots": 16}), all_three),
        "context": (on_trn1(shape=[1, 256], context=512), all_three),
        "mixture": (on_trn1("qwen3_moe"), all_three),
        "nf4": (on_trn1(quantization="nf4"), no_bytes),
    }
    print(call(compare_with_graphs, jobs).out)
