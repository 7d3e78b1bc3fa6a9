"""Trace a job's programs for any rank of any layout, without running them. Call it in a process of its own."""

import os
import re
from collections import Counter
from contextlib import contextmanager
from functools import partial
from unittest import mock

import torch

from neuron_po.backends.check import run_check
from neuron_po.distributed.mesh import Mesh
from neuron_po.engine.engine import Engine
from neuron_po.engine.sampler import warm_up
from neuron_po.job import load_job
from neuron_po.planning.setup import prepare


def start_devices(count):
    """Replicas on that many of the CPU plugin's devices. Call it before anything else uses torch-xla."""
    # Each replica holds a thread of each pool while it waits in an all-reduce.
    pools = dict.fromkeys(("XLA_THREAD_POOL_SIZE", "PJRT_NPROC"), str(2 * count))
    os.environ.update(pools, CPU_NUM_DEVICES=str(count))
    import torch_xla

    torch_xla.device()


@contextmanager
def world_of(size):
    """For tracing alone: one device traces the all-reduces of any layout, which the backend names in full."""
    import torch_xla

    torch_xla.device()
    with mock.patch.dict(os.environ, XLA_ALWAYS_ALLREDUCE=str(int(size > 1))):
        yield


def tracing_backend(setup, rank, look, seen):
    """A real XLA backend whose programs return zeros, once `look` has seen their outputs and `seen` its answer."""
    from neuron_po.backends.xla import XlaBackend

    def trace(function, *inputs):
        outputs = function(*inputs)
        seen.append(look(list(outputs)))
        return tuple(torch.zeros(output.shape, dtype=output.dtype).to(output.device) for output in outputs)

    backend = XlaBackend(setup.choice, False, Mesh.consecutive(rank, setup.layout))
    backend.program = lambda function: partial(trace, function)
    return backend


def each_graph(job, look, rank=0):
    """`look` is given the outputs of each graph that `precompile` would make. Returns the setup, and what it said.

    The graphs are named in order: the reference's, then the programs', numbered if one recurs.
    """
    setup, seen = prepare(load_job(job), planning=True), []

    with world_of(setup.layout.world):
        backend, names = tracing_backend(setup, rank, look, seen), []
        for model_spec in filter(None, (setup.reference, setup.model_spec)):
            engine = Engine(setup.spec(model_spec, trains=model_spec is setup.model_spec), backend, None)
            warm_up(engine)
            programs = {"score": engine._score, "accumulate": engine._accumulate, "update": engine._update}
            programs |= {"prefill": engine._prefill, "decode": engine.sampler._decode} if engine.sampler else {}
            programs = programs if model_spec is setup.model_spec else {"reference": engine._score}
            names += [f"{name} {n}" if n else name for name, one in programs.items() for n in range(len(one.graphs))]
    return setup, dict(zip(names, seen, strict=True))


def device_check_graph(job, look):
    """What `look` says of the outputs of the device check's graph."""
    setup, seen = prepare(load_job(job), planning=True), []

    with world_of(setup.layout.world):
        run_check(tracing_backend(setup, 0, look, seen))
    return seen[0]


def graph_hash(outputs):
    import torch_xla

    return _ending_the_graph(torch_xla._XLAC._get_graph_hash(outputs).hex())


def hlo(outputs):
    import torch_xla

    return _ending_the_graph(torch_xla._XLAC._get_xla_tensors_hlo(outputs))


def _ending_the_graph(result):
    """Collectives are chained by a token, which only a sync would reset."""
    import torch_xla

    torch_xla._XLAC._set_all_reduce_token(str(torch_xla.device()), None)
    return result


def operators(text):
    return Counter(re.findall(r"^\s*(?:ROOT )?%?[\w.-]+ = .*? ([a-z][a-z0-9-]*)\(", text, re.MULTILINE))


def logged_graphs(path):
    """The hashes in torch-xla's own log of the graphs that it ran."""
    text = "".join(file.read_text() for file in path.parent.glob(f"{path.name}*"))
    return re.findall(r"Graph Hash: (\w+)", text)
