"""SageMaker's entry point in a local copy of its folders and variables, and the request that would start it."""

import io
import json
import os
import re
import runpy
import shutil
import signal
import sys
import tarfile
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import boto3
import botocore.session
import pytest
from botocore.validate import validate_parameters
from typer.testing import CliRunner

import neuron_po
from neuron_po.cli import app
from neuron_po.cloud import sagemaker, sagemaker_entry
from tests.support.plain import Curve
from tests.support.processes import ROOT, Running, job_file, reserve_port

ON_S3 = ["dataset.train=s3://team/data/dpo.jsonl", "model=s3://team/llama", "output_dir=s3://team/run"]
ROLE = "arn:aws:iam::123456789012:role/SageMaker"


def dry_run(job, *words):
    path = job_file({key: value for key, value in job.items() if key != "cache_dir"})
    result = CliRunner().invoke(app, ["sagemaker", path, f"--role={ROLE}", *words], catch_exceptions=False)
    return json.loads(result.stdout)


@contextmanager
def mirroring(folder, bucket):
    """A stand-in for SageMaker's agent, which marks each file that it sends with empty files beside it."""

    def send_all():
        for parent, _, names in os.walk(folder):
            for path in (Path(parent, name) for name in names if ".sagemaker-" not in name):
                with suppress(FileNotFoundError):
                    Path(f"{path}.sagemaker-uploading").touch()
                    (copy := bucket / path.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(path, copy)
                    Path(f"{path}.sagemaker-uploading").rename(f"{path}.sagemaker-uploaded")

    def keep_sending():
        while not stopped.wait(0.002):
            send_all()

    stopped, agent = threading.Event(), threading.Thread(target=keep_sending)
    agent.start()
    try:
        yield
    finally:
        stopped.set()
        agent.join()
    send_all()


def container(job, hyperparameters, hosts=("algo-1",)):
    """Lay out /opt/ml for a request, and return the variables that the training toolkit would set."""
    base = Path("opt/ml").absolute()
    for name in ("input/data/train", "model", "output", "checkpoints"):
        (base / name).mkdir(parents=True, exist_ok=True)
    shutil.copy(job["dataset"]["train"], base / "input/data/train")
    # The prefix matches this too.
    (base / "input/data/train/dpo.jsonl.old.jsonl").write_text('{"prompt": "a", "chosen": "b", "rejected": "c"}')
    shutil.copytree(job["model"], base / "input/data/model", dirs_exist_ok=True)
    given = {key: json.loads(value) for key, value in hyperparameters.items() if not key.startswith("sagemaker_")}
    return {
        "SM_HPS": json.dumps(given),
        "SM_CHANNELS": '["model","train"]',
        "SM_CHANNEL_TRAIN": str(base / "input/data/train"),
        "SM_CHANNEL_MODEL": str(base / "input/data/model"),
        "SM_MODEL_DIR": str(base / "model"),
        "SM_OUTPUT_DIR": str(base / "output"),
        "SM_OUTPUT_DATA_DIR": str(base / "output/data"),
        "SM_HOSTS": json.dumps(hosts),
        "SM_CURRENT_HOST": hosts[-1],
        "SM_NETWORK_INTERFACE_NAME": "lo",
    }


def enter(stop_at=None):
    def print_then_stop(*parts, **options):
        print(*parts, **options)
        if f"step={stop_at};" in parts:
            os.kill(os.getpid(), signal.SIGTERM)

    sagemaker_entry.print = print_then_stop
    runpy.run_path(str(ROOT / "launch/sagemaker_train.py"), run_name="__main__")


def test_a_job_saves_beside_the_agent_is_stopped_and_resumes_on_a_new_machine(job):
    made = job(train__save_steps=1)
    neuron_po.train(made)
    expected, request = Curve.of_run("run"), dry_run(made, *ON_S3)
    variables, mirrored, bucket = (
        container(made, request["HyperParameters"]),
        Path("opt/ml/checkpoints"),
        Path("bucket"),
    )
    with mirroring(mirrored, bucket):
        stopped = Running(enter, (2,), env=variables).wait(1)
    assert "saved at step 2" in stopped.err and not os.listdir("opt/ml/model") + os.listdir("opt/ml/output")
    assert (mirrored / "run/checkpoint-2/checkpoint.json.sagemaker-uploaded").exists()

    # A new machine gets what the bucket holds: no marker, and files that the run had deleted.
    shutil.rmtree("home")
    shutil.rmtree(mirrored)
    shutil.copytree(bucket, mirrored)
    # The mirror had sent the checkpoint, and not yet the list that names it.
    ledger = mirrored / "run/.neuron_po.files"
    listed = json.loads(ledger.read_text())
    ledger.write_text(json.dumps({name: listed[name] for name in listed if not name.startswith("checkpoint-")}))
    with mirroring(mirrored, bucket):
        resumed = Running(enter, (), env=variables).wait()
    assert "after step 2" in resumed.err and not list(Path("opt/ml/model").rglob("*.sagemaker-*"))
    Curve.of_run("opt/ml/checkpoints/run").assert_close(expected)
    adapters = {Path(folder, "adapter_model.safetensors").read_bytes() for folder in ("opt/ml/model", "run/adapter")}
    assert len(adapters) == 1 and Path("opt/ml/output/data/report.html").is_file()
    patterns = {metric["Name"]: metric["Regex"] for metric in request["AlgorithmSpecification"]["MetricDefinitions"]}
    losses = [float(value) for value in re.findall(patterns["loss"], stopped.out + resumed.out)]
    assert losses == pytest.approx(expected.losses, rel=1e-6)


def test_a_refusal_is_written_to_the_failure_file(job):
    variables = container(job(), {"type": '"dpo"', "train.learning_rat": "0.1"})
    Running(enter, (), env=variables).wait(2)
    assert "train.learning_rate" in Path("opt/ml/output/failure").read_text()


def test_two_hosts_sweep_as_one_and_the_first_exports_the_best_trial(job):
    made = job(dataset__eval=0.4, train__max_steps=2)
    settings = dry_run(made, *ON_S3, "--vary=train.learning_rate=1e-4,2e-4")["HyperParameters"]
    hosts = ("127.0.0.1", "second")
    with reserve_port() as port:
        variables = container(made, settings, hosts) | {"MASTER_PORT": port.getsockname()[1]}
        first, second = (Running(enter, (), env=variables | {"SM_CURRENT_HOST": host}) for host in hosts)
        assert "data parallel 2" in first.wait().err and second.wait()
    # The other trial was stopped half way.
    (finished,) = Path("opt/ml/checkpoints/run").glob("trial-*/checkpoint-2")
    best = finished.parent / "adapter/adapter_model.safetensors"
    assert Path("opt/ml/model", best.name).read_bytes() == best.read_bytes()


@pytest.mark.parametrize("words", [[], ["--spot", "--hosts=2", "--instance=ml.trn1.32xlarge", "dataset.eval=0.1"]])
def test_the_request_passes_botocores_validation(job, words):
    request = dry_run(job(), *ON_S3, *words)
    operation = botocore.session.get_session().get_service_model("sagemaker").operation_model("CreateTrainingJob")
    validate_parameters(request, operation.input_shape)
    sources = {one["ChannelName"]: one["DataSource"]["S3DataSource"]["S3Uri"] for one in request["InputDataConfig"]}
    assert sources == {"train": "s3://team/data/dpo.jsonl", "model": "s3://team/llama/"}
    assert ("MaxWaitTimeInSeconds" in request["StoppingCondition"]) == request["EnableManagedSpotTraining"]
    assert ("train.save_minutes" in request["HyperParameters"]) == request["EnableManagedSpotTraining"]


@pytest.mark.parametrize("local", range(3))
def test_what_lies_on_this_machine_is_refused_by_its_key(job, local):
    with pytest.raises(neuron_po.Refused, match=f"^{ON_S3[local].partition('=')[0]}: "):
        dry_run(job(), *ON_S3[:local], *ON_S3[local + 1 :])


@pytest.mark.parametrize("needs", ["target=trn2", "target=trn1.32xlarge", "world_size=32"])
def test_an_instance_that_cannot_run_the_job_is_refused_before_it_is_rented(needs):
    with pytest.raises(neuron_po.Refused, match="--instance: "):
        dry_run({"type": "dpo"}, *ON_S3, needs)
    large = ["--instance=ml.trn2.48xlarge", "--image=mine"] if "trn2" in needs else ["--instance=ml.trn1n.32xlarge"]
    assert dry_run({"type": "dpo"}, *ON_S3, needs, *large)["ResourceConfig"]["InstanceCount"] == 1


@pytest.mark.parametrize("remote", ["s3"], indirect=True)
def test_what_is_submitted_holds_the_package_free_text_and_the_users_code(job, remote, monkeypatch):
    Path("mine.py").write_text("def loss(answers):\n    return answers.score.sum()  # é\n", encoding="utf-8")
    text = {"dataset__system": "You're kind (mostly); say $1.", "lora__target_modules": ".*(q|v)_proj"}
    made, requests = job(**text, loss={"function": "mine.py:loss"}), []
    call_aws = botocore.client.BaseClient._make_api_call

    def keep_the_request(client, operation, request):
        if operation != "CreateTrainingJob":
            return call_aws(client, operation, request)
        requests.append(request)
        return {"TrainingJobArn": "arn"}

    monkeypatch.setattr(botocore.client.BaseClient, "_make_api_call", keep_the_request)
    monkeypatch.setattr("neuron_po.cli.claim_process", lambda: None)
    words = [job_file(made), *ON_S3, f"output_dir={remote}", "cache_dir=null", f"--role={ROLE}", "--name=first"]
    for flags in (["--dry-run"], []):
        assert not requests
        monkeypatch.setattr(sys, "argv", ["sagemaker_submit.py", *words, *flags])
        with pytest.raises(SystemExit, match="0"):
            runpy.run_path(str(ROOT / "launch/sagemaker_submit.py"), run_name="__main__")
    hyperparameters = requests[0]["HyperParameters"]
    assert not re.search(r"['$;(|*]", "".join(hyperparameters.values()))

    bucket, _, key = json.loads(hyperparameters["sagemaker_submit_directory"]).removeprefix("s3://").partition("/")
    content = boto3.client("s3").get_object(Bucket=bucket, Key=key)["Body"].read()
    with tarfile.open(fileobj=io.BytesIO(content), mode="r:gz") as archive:
        archive.extractall("code", filter="data")
    for name, value in container(made, hyperparameters).items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir("code")
    lines = Path("requirements.txt").read_text().splitlines()
    assert {"neuronx-cc==2.23.6484.0", "boto3>=1.36", "torch>=2.9"} <= set(lines) and "pytest" not in lines
    assert all(map(os.path.isfile, (lines[1].removeprefix("-c "), sagemaker.ENTRY_POINT, "neuron_po/version.py")))
    arrived = sagemaker_entry.read_job()
    assert (arrived.dataset.system, arrived.lora.target_modules) == tuple(text.values())
    assert Path(arrived.loss.function.removesuffix(":loss")).read_bytes() == Path("../mine.py").read_bytes()
