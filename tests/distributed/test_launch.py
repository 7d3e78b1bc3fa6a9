"""Real torchrun, our own launcher, and the scripts in launch/."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import neuron_po
from neuron_po.learner import launch as launcher
from tests.support.plain import Curve
from tests.support.processes import ROOT, cli, job_file, start, torchrun, wait_until

PATH = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"


@pytest.fixture
def shuffled(job):
    made = job("kto", train__shuffle=True, train__num_train_epochs=2)
    neuron_po.train(made | {"output_dir": "alone"})
    return os.path.abspath(job_file(made)), Curve.of_run("alone")


def test_the_cpu_script_trains_under_real_torchrun_with_one_voice(shuffled, tmp_path):
    path, expected = shuffled
    Path("torchrun").write_text('#!/bin/bash\nIFS="|"; echo "$*"\n')
    Path("torchrun").chmod(0o755)
    command = [ROOT / "launch/cpu.sh", path, "tensor_parallel_size=2"]
    asked = subprocess.check_output(command, env={"PATH": f"{tmp_path}{os.pathsep}{PATH}"}, text=True)
    _, done = (torchrun(*line.split("|")) for line in asked.splitlines())
    assert done.err.count("step 8/8") == done.out.count("Adapter:") == 1, done.err
    Curve.of_run("run").assert_close(expected)


def have_a_disk_of_its_own():
    os.mkdir(node := f"node-{os.environ['RANK']}")
    os.chdir(node)
    os.environ["NEURON_PO_HOME"] = os.path.abspath("home")


def test_two_nodes_that_share_no_disk(shuffled):
    path, expected = shuffled
    cli("train", path, "output_dir=own", ranks=2, per_node=1, before=have_a_disk_of_its_own)
    Curve.of_run("node-0/own").assert_close(expected)


def has_ended(process):
    """In a container, nothing may reap an orphan."""
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    ("victim", "number", "status", "message"),
    [
        ("launcher", signal.SIGINT, 1, "Resume with: neuron-po train"),
        ("launcher", signal.SIGKILL, -signal.SIGKILL, " is gone."),
        ("rank", signal.SIGKILL, 1, "Rank 1 was killed by SIGKILL"),
    ],
)
def test_world_size_starts_its_own_ranks_and_leaves_none_behind(job, victim, number, status, message):
    running = start("train", job(world_size=2, train__max_steps=100_000))
    wait_until(lambda: "step      2/" in running.err or not running.processes[0].is_alive())
    launcher = psutil.Process(running.processes[0].pid)
    ranks = launcher.children()
    assert len(ranks) == 2, running.err
    (launcher if victim == "launcher" else ranks[1]).send_signal(number)
    running.wait(status)
    if status < 0:
        # A killed launcher cannot wait for its ranks.
        wait_until(lambda: all(map(has_ended, ranks)))
    else:
        assert not any(rank.is_running() for rank in ranks)
    assert message in running.err


def test_ranks_that_were_given_different_jobs_are_refused(job):
    assert "another job or other data" in cli("train", job(), ranks=2, before=give_each_rank_its_own_beta, status=2).err


def give_each_rank_its_own_beta():
    run_here, beta = launcher._run_here, f"loss.beta={1 + int(os.environ['RANK'])}"
    launcher._run_here = lambda command, job, arguments: run_here(command, neuron_po.load_job(job, [beta]), arguments)


@pytest.mark.parametrize(
    ("script", "options", "defaults"),
    [
        ("cpu.sh", "--standalone --local_addr 127.0.0.1 --nproc_per_node 2", "backend=cpu|target=auto|world_size=auto"),
        ("trn1.2xlarge.sh", "--nproc_per_node 2", "target=trn1"),
        ("trn1.32xlarge.sh", "--nproc_per_node 32", "target=trn1"),
        (
            "slurm.sh",
            "--nproc_per_node 32 --nnodes 2 --node_rank 1 --master_addr first --master_port 29500",
            "target=trn1|world_size=auto",
        ),
    ],
)
def test_each_script_precompiles_then_trains_and_passes_overrides_through(tmp_path, script, options, defaults):
    stand_ins = {
        "torchrun": 'IFS="|"; echo "$MALLOC_ARENA_MAX|${FI_PROVIDER:-}|$*"; exit "${FAIL:-0}"',
        "scontrol": r"printf 'first\nsecond\n'",
    }
    for name, body in stand_ins.items():
        Path(name).write_text(f"#!/bin/bash\n{body}\n")
        Path(name).chmod(0o755)
    environment = {
        "PATH": f"{tmp_path}:{PATH}",
        "SLURM_JOB_NODELIST": "n[1-2]",
        "SLURM_NNODES": "2",
        "SLURM_NODEID": "1",
    }
    command = [ROOT / "launch" / script, "my job.yaml", "--overwrite", "shape=[1, 512]"]
    start, job = (
        f"64|{'efa' * (script == 'slurm.sh')}|{options.replace(' ', '|')}|-m|neuron_po",
        f"my job.yaml|{defaults}|shape=[1, 512]",
    )
    lines = [f"{start}|precompile|{job}", f"{start}|train|{job}|--require-cache|--overwrite"]
    assert (
        subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout.splitlines()
        == lines
    )
    failed = subprocess.run(command, env=environment | {"FAIL": "2"}, capture_output=True, text=True)
    assert (failed.returncode, failed.stdout.splitlines()) == (2, lines[:1])
    sweep = ["--vary", "loss.beta=0.1,0.2", "--vary=train.seed=1,2", "--retain", "chat=chat.jsonl", "--no-halving"]
    swept = subprocess.run([*command[:2], *sweep, command[3]], env=environment, capture_output=True, text=True)
    assert swept.stdout.splitlines() == [lines[0], "|".join([start, "sweep", job, "--require-cache", *sweep])]
