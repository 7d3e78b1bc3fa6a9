"""Several ranks on torch-xla's own CPU devices, a thread each, with its real all-reduces."""

import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch

from neuron_po.backends.check import run_check
from neuron_po.backends.hardware import CHIPS
from neuron_po.backends.selection import Choice
from neuron_po.distributed.mesh import Layout, Mesh
from neuron_po.distributed.nodes import Node, host_store
from neuron_po.distributed.ranks import Ranks
from neuron_po.engine.optimizer import AdamStep
from neuron_po.errors import DeviceFault
from neuron_po.job.on_policy import Rollout
from tests.support import tiny, trees, trn1
from tests.support.parity import load_plain
from tests.support.processes import call
from tests.support.sampling import PROMPTS, plain_answer
from tests.xla.test_graphs import ACCEPTED, DOCUMENTED, SHARDED
from tests.xla.tracing import device_check_graph, hlo, operators, start_devices

RANKS = 4
LAYOUT = Layout(RANKS, RANKS, tensor=2)
STRIDED = [[0, 2], [1, 3]], [[0, 1], [2, 3]]


class Replicas:
    """One thread runs at a time, until it has started a program or come to a sum on the host."""

    def __init__(self):
        self.turn, self.given = threading.Lock(), [None] * RANKS
        self.met = threading.Barrier(RANKS, action=self._add, timeout=120)

    def _add(self):
        self.total = sum(self.given)

    def sum(self, rank, values):
        self.given[rank] = np.array(values, float)
        self.turn.release()
        try:
            self.met.wait()
            return self.total
        finally:
            self.turn.acquire()

    def share_bytes(self, rank, data, source):
        size = int(self.sum(rank, len(data) * (rank == source)))
        return self.sum(rank, list(data) if rank == source else np.zeros(size)).astype(np.uint8).tobytes()

    def open(self, rank, replay, groups=None):
        """A backend that has joined as it does on a trn1, and its ranks."""
        import torch_xla

        from neuron_po.backends.xla import XlaBackend

        torch_xla._XLAC._xla_set_default_device(f"xla:{rank}")
        ranks = Ranks.__new__(Ranks)
        ranks.rank, ranks.local_rank, ranks.world = rank, rank, RANKS
        ranks.sum = lambda values: self.sum(rank, values)
        ranks.share_bytes = lambda data, source=0: self.share_bytes(rank, data, source)
        backend = XlaBackend(Choice("xla", "test", "float32"), replay)
        backend.start(ranks, LAYOUT)
        backend.choice = replace(backend.choice, chip=CHIPS["trn1"])
        if groups:
            backend.mesh = Mesh(rank, *groups)
        program = backend.program
        backend.program = lambda function: self._in_step(rank, program, function)
        return backend, ranks

    def _in_step(self, rank, prepare, function):
        def traced_by_all(*inputs):
            outputs = function(*inputs)
            # The plugin aborts if an all-reduce waits ten seconds for a rank that is still tracing.
            self.sum(rank, 0)
            return outputs

        program = prepare(traced_by_all)

        def run(*inputs):
            outputs = program(*inputs)
            self.sum(rank, 0)
            # The plugin tells two runs of a graph apart only by their order.
            outputs[0].cpu()
            self.sum(rank, 0)
            return outputs

        return run

    def run(self, function):
        def one(rank):
            with self.turn:
                try:
                    return function(rank)
                except Exception:
                    self.met.abort()
                    raise

        with ThreadPoolExecutor(RANKS) as pool:
            futures = [pool.submit(one, rank) for rank in range(RANKS)]
        futures.sort(key=lambda future: isinstance(future.exception(), threading.BrokenBarrierError))
        return [future.result() for future in futures]


def as_under_torchrun():
    """Returns the agent's store, which must live on. Only neuronx-distributed is a stand-in."""
    start_devices(RANKS)
    sys.path.append(str(trn1.STAND_INS))
    store = host_store(Node())
    os.environ.update(MASTER_ADDR=store.host, MASTER_PORT=str(store.port), TORCHELASTIC_USE_AGENT_STORE="True")
    os.environ.update(RANK="0", WORLD_SIZE=str(RANKS), LOCAL_WORLD_SIZE=str(RANKS))
    return store


def take_a_step(job, replay, groups, plain):
    replicas, (step, reference, loss, gradient) = Replicas(), plain

    def as_rank(rank):
        backend, ranks = replicas.open(rank, replay, groups)
        learner = trees.open_learner(job, backend, ranks)
        trees.assert_same_step(trees.take_step(learner, step, reference), loss, gradient)
        before, norm = (
            learner.state.weights.cpu(),
            learner.engine.update(learner.state, AdamStep.of(1, 0.1, epsilon=1.0)),
        )
        torch.testing.assert_close(norm.cpu()[0], gradient.norm())
        torch.testing.assert_close(learner.state.weights.cpu(), before - 0.1 * gradient / (gradient.abs() + 1))

    replicas.run(as_rank)


def sample(job):
    replicas, model, rollout = Replicas(), load_plain(job["model"], job["adapter"]), Rollout(**job["rollout"])

    def as_rank(rank):
        learner = trees.open_learner(job, *replicas.open(rank, True, STRIDED))
        return learner.complete(PROMPTS, range(len(PROMPTS)), rollout), learner.model.renderer.stop_ids

    for answers, stop_ids in replicas.run(as_rank):
        for seed, (prompt, answer) in enumerate(zip(PROMPTS, answers, strict=True)):
            ids, logps = plain_answer(model, prompt, seed, rollout, stop_ids)
            assert answer.token_ids == ids and answer.logprobs == pytest.approx(logps, abs=1e-5)


def plain_step(job):
    step = trees.draw_step(1, 2, context=job["context"])
    return step, *trees.plain_step(job, trees.open_learner(job | {"world_size": 1, "tensor_parallel_size": 1}), step)


def check_devices(replay, groups):
    replicas = Replicas()
    return replicas.run(lambda rank: run_check(replicas.open(rank, replay, groups)[0]))


def take_steps(cases, sampling):
    # Before any backward pass on the CPU, or later ones on XLA fail.
    start_devices(RANKS)
    expected = [plain_step(job) for job, *_ in cases]
    _store = as_under_torchrun()
    assert check_devices(False, None) == check_devices(True, STRIDED) == [{}] * RANKS
    for case, plain in zip(cases, expected, strict=True):
        take_a_step(*case, plain)
    sample(sampling)


def test_replicas_pass_the_device_check_and_give_the_single_process_update_and_samples(job, zoo):
    def made(model, **changes):
        # No trn1 runs four workers, so the layout is planned for the CPU.
        settings = {"world_size": RANKS, "tensor_parallel_size": 2, "shape": [2, 64], "context": 64} | changes
        return job(model=model, adapter=zoo.adapter(model), **settings)

    nine_heads = zoo.model(**tiny.NINE_HEADS)
    cases = [(made(nine_heads), False, None), (made(nine_heads), True, STRIDED)]
    cases += [(made(zoo.model("gemma2"), shape=[1, 32]), True, STRIDED)]
    cases += [(made(zoo.model(family)), True, STRIDED) for family in ("qwen2", "phi3")]
    call(take_steps, cases, made(nine_heads, rollout={"max_new_tokens": 4, "slots": 2, "top_p": 0.9}))


def join_too_late(job):
    _store = as_under_torchrun()
    import torch_xla.runtime as xr

    from neuron_po.backends.xla import XlaBackend

    assert xr.world_size() == 1
    with pytest.raises(DeviceFault, match="rank 0 of 4 as replica 0 of 1, so its all-reduces would be dropped"):
        Replicas().open(0, replay=True)
    faults = run_check(XlaBackend(Choice("xla", "test", "float32"), True, Mesh.consecutive(0, LAYOUT)))
    assert list(faults.values()) == ["is the rank's own value, so all-reduces do nothing"] * 3

    del os.environ["RANK"]
    found = operators(device_check_graph(job, hlo))
    assert found["all-reduce"] == 3 and set(found) <= {*DOCUMENTED.split(), *ACCEPTED.split()}


def test_a_runtime_that_drops_all_reduces_is_caught_at_the_join_and_by_the_check(job):
    call(join_too_late, job(**SHARDED, precision="bfloat16"))
