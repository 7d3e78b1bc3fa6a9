"""The manifest, and its container's command as two nodes on loopback with separate disks."""

import itertools
import json
import os
import runpy
import signal
import sys
from pathlib import Path

import pytest
from ruamel.yaml import YAML
from typer.testing import CliRunner

import neuron_po
from neuron_po.backends.eager import Backend
from neuron_po.cli import app
from tests.runs.s3_server import Server
from tests.support.plain import Curve
from tests.support.processes import Running, job_file, reserve_port

ON_S3 = {"type": "dpo", "model": "s3://team/llama", "dataset": {"train": "s3://team/pairs.jsonl"}}
ON_S3 |= {"output_dir": "s3://team/runs/My_Run.1"}


def manifest(job, *words):
    result = CliRunner().invoke(app, ["kubernetes", job_file(job), "--image=mine", *words], catch_exceptions=False)
    # Kubernetes reads YAML 1.1.
    return YAML(typ="safe").load(f"%YAML 1.1\n---\n{result.stdout}")


def pod(made, role="Master"):
    return made["spec"]["pytorchReplicaSpecs"][role]["template"]["spec"]


def variables(made, role="Master"):
    return {one["name"]: one.get("value") for one in pod(made, role)["containers"][0]["env"]}


@pytest.mark.parametrize(
    ("instance", "nodes", "devices"),
    [
        ("trn1.2xlarge", 1, {"aws.amazon.com/neuron": 1}),
        ("trn1.32xlarge", 1, {"aws.amazon.com/neuron": 16}),
        ("ml.trn1.32xlarge", 2, {"aws.amazon.com/neuron": 16, "vpc.amazonaws.com/efa": 8}),
        ("trn1n.32xlarge", 3, {"aws.amazon.com/neuron": 16, "vpc.amazonaws.com/efa": 16}),
        ("trn2.48xlarge", 2, {"aws.amazon.com/neuron": 16, "vpc.amazonaws.com/efa": 16}),
    ],
)
def test_each_pod_asks_for_its_nodes_devices(instance, nodes, devices):
    made = manifest(ON_S3, f"--instance={instance}", f"--nodes={nodes}")
    assert sum(role["replicas"] for role in made["spec"]["pytorchReplicaSpecs"].values()) == nodes
    assert pod(made)["containers"][0]["resources"] == {"requests": devices, "limits": devices}
    assert pod(made)["nodeSelector"] == {"node.kubernetes.io/instance-type": instance}
    assert ("FI_PROVIDER" in variables(made)) == (nodes > 1) and made["metadata"]["name"] == "neuron-po-my-run-1"


def test_text_code_and_volumes_arrive_as_given():
    Path("check.py").write_text("def price(completions, **_):\n    return ['$(HOME)' in one for one in completions]\n")
    words = [
        "dataset.system=/no_think $$5 or $(HOME)",
        "reward=check.py:price",
        "model=/fsx/llama",
        "--volume=fsx:/fsx",
    ]
    made = manifest(ON_S3, *words)
    assert "$" not in "".join(variables(made).values())
    job, files = (json.loads(variables(made)[name]) for name in ("NEURON_PO_JOB", "NEURON_PO_FILES"))
    assert (job["dataset"]["system"], job["model"]) == ("/no_think $$5 or $(HOME)", "/fsx/llama")
    assert files[job["reward"][0]["source"].removesuffix(":price")] == Path("check.py").read_text()
    assert job["cache_remote"] == "s3://team/runs/compile_cache"
    assert {"name": "claim-0", "mountPath": "/fsx"} in pod(made)["containers"][0]["volumeMounts"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["output_dir=runs/first"], "^output_dir: "),
        (["dataset.eval=[{path: held-out.jsonl}]"], "^dataset.eval: .* on this machine"),
        (["model=/fsx2/llama", "--volume=fsx:/fsx"], "^model: "),
        (["reward=absent.py:check"], "^reward: .* cannot be read"),
        (["--volume=/fsx"], "^--volume: "),
        (["--name=My run"], "^--name: "),
        (["--vary=loss.beta=0.1,0.2"], "^dataset.eval: "),
        (["--vary=loss.bet=0.1,0.2", "dataset.eval=0.2"], "loss.beta"),
        (["--nodes=2"], "no EFA"),
        (["--instance=p5.48xlarge"], "set backend=cpu"),
        (["tensor_parallel_size=8"], "has 2 workers"),
    ],
)
def test_what_would_fail_on_the_cluster_is_refused_here(words, message):
    with pytest.raises(neuron_po.Refused, match=message):
        manifest(ON_S3, *words)


def run_container(command, disk):
    os.makedirs(disk, exist_ok=True)
    os.chdir(disk)
    del os.environ["NEURON_PO_HOME"]
    assert command[:2] == ["python", "-m"]
    sys.argv = command[2:]
    runpy.run_module(command[2], run_name="__main__")


def die_in_mid_run():
    all_reduce, calls = Backend._all_reduce, itertools.count(1)

    def until_the_sixth(*arguments):
        if next(calls) == 6:
            os.kill(os.getppid(), signal.SIGKILL)
            os.kill(os.getpid(), signal.SIGKILL)
        return all_reduce(*arguments)

    Backend._all_reduce = until_the_sixth


@pytest.fixture
def s3(monkeypatch):
    server = Server()
    server.new_bucket()
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.endpoint)
    yield server
    server.stop()


def test_two_nodes_train_lose_one_and_resume_to_the_unbroken_curve(job, s3):
    local = job(train__shuffle=True, train__num_train_epochs=2, train__save_steps=1)
    neuron_po.train(local)
    inputs = (
        f"model={s3.upload(local['model'], 'model')}",
        f"dataset.train={s3.upload(local['dataset']['train'], 'pairs.jsonl')}",
    )
    made = manifest(local, *inputs, f"output_dir={s3.url}/run", "cache_dir=null", "--nodes=2", "--instance=c7i.large")

    def start(role, rank, disk, before=None):
        """With the variables that the operator adds."""
        place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port.getsockname()[1], "WORLD_SIZE": 2, "RANK": rank}
        environment = variables(made, role) | place | {"GLOO_SOCKET_IFNAME": "lo"}
        return Running(
            run_container, (pod(made, role)["containers"][0]["command"], disk), env=environment, before=before
        )

    with reserve_port() as port:
        first, second = start("Master", 0, "first"), start("Worker", 1, "second", die_in_mid_run)
        second.wait(-signal.SIGKILL)
        assert "Another rank died" in first.wait(1).err
        first, second = start("Master", 0, "third"), start("Worker", 1, "fourth")
        assert "Resuming after step 3" in first.wait().err
        second.wait()
    Path("resumed/adapter").mkdir(parents=True)
    for name in ("trainer_state.json", "adapter/adapter_model.safetensors"):
        Path("resumed", name).write_bytes(s3.read(f"run/{name}"))
    Curve.of_run("resumed").assert_close(Curve.of_run("run"))
