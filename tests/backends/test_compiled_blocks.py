"""What torch.compile makes of a sharded block, as the `neuron` backend would get it."""

import json
import os
from pathlib import Path

import torch

from neuron_po.backends.eager import Backend
from tests.support import plain
from tests.support.plain import Curve
from tests.support.processes import cli


def compile_each_block_whole():
    def note_collectives(graph, _):
        with open(f"graphs-{os.environ['RANK']}", "a") as file:
            print(json.dumps("all_reduce" in graph.print_readable(print_output=False)), file=file)
        return graph

    Backend.compile_block = lambda _, forward: torch.compile(
        forward, backend=note_collectives, fullgraph=True, dynamic=False
    )
    start = Backend.start

    def start_with_fixed_shapes(backend, *arguments):
        backend.skips_padding, backend.max_batch_tokens = False, None
        start(backend, *arguments)

    Backend.start = start_with_fixed_shapes


def test_a_sharded_block_is_one_graph_with_its_collectives_inside(job, zoo):
    made = job(adapter=zoo.adapter(zoo.model()), train__batch_size=8)
    cli("train", made, "tensor_parallel_size=2", ranks=2, before=compile_each_block_whole)
    assert set(Path("graphs-0").read_text().split()) == {"true"}
    Curve.of_run("run").assert_close(plain.train(made))
