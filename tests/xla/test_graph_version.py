"""A cache key holds GRAPH_VERSION in place of the code, so no graph may change while that number stays."""

import hashlib
import json
from pathlib import Path

from neuron_po.engine.spec import GRAPH_VERSION
from tests.support.processes import call
from tests.xla.tracing import device_check_graph, each_graph, hlo

STORED = Path(__file__).with_name("graph_digests.json")
SHARDED = {"backend": "auto", "target": "trn1", "world_size": 2, "tensor_parallel_size": 2}


def write_digests(jobs):
    def digest(outputs):
        return hashlib.sha256(hlo(outputs).encode()).hexdigest()[:16]

    digests = {name: each_graph(job, digest)[1] for name, job in jobs.items()}
    Path("digests.json").write_text(json.dumps(digests | {"device check": device_check_graph(jobs["dpo"], digest)}))


def test_the_graphs_are_those_stored_for_this_version(job, zoo):
    extras = {"lora__dropout": 0.1, "train__gradient_checkpointing": True, "dataset__chat_template": "phi_3"}
    jobs = {
        "dpo": job(**SHARDED, shape=[1, 512], precision="bfloat16"),
        "kto with context": job("kto", **SHARDED, model=zoo.model("gemma2"), context=128, **extras),
        "reward in nf4": job("reward", **SHARDED, quantization="nf4", dataset__answers=3),
        "sft of a mixture": job("sft", **SHARDED, model=zoo.model("mixtral")),
    }
    jobs["grpo"] = job("grpo", **SHARDED, reward="mine.py:reward")
    call(write_digests, jobs)
    found, stored = json.loads(Path("digests.json").read_text()), json.loads(STORED.read_text())
    assert found == stored.get(str(GRAPH_VERSION)), (
        f"Raise GRAPH_VERSION, and add this to {STORED.name} under the new number:\n{json.dumps(found, indent=2)}"
    )
