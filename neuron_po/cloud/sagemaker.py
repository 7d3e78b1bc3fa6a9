"""A job as a request for a SageMaker training job, on AWS's Neuron image."""

import io
import json
import re
import tarfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from neuron_po.backends.hardware import find_chip
from neuron_po.cloud.bundle import SAVE_MINUTES, bundle_job
from neuron_po.errors import Refused, RunFailed
from neuron_po.job import Job
from neuron_po.job.documents import assign
from neuron_po.storage.bucket import Bucket

PACKAGE = Path(__file__).parents[1]
ENTRY_POINT, JOB_FILE, SOURCE_ARCHIVE = "sagemaker_train.py", "job.json", "sourcedir.tar.gz"
# The training toolkit hands hyperparameters to a shell without quoting them, and SageMaker limits their length.
PLAIN_VALUE = re.compile(r'[\w ./:@+=,\[\]"-]{1,2500}', re.ASCII)
TRN1_IMAGE = "763104351884.dkr.ecr.{}.amazonaws.com/pytorch-training-neuronx:2.9.0-neuronx-py312-sdk2.28.0-ubuntu24.04"
CHANNELS = {"dataset.train": "train", "dataset.eval": "eval", "model": "model", "adapter": "adapter"}
METRICS = ("loss", "accuracy", "rewards/accuracies", "rewards/margins", "mean_token_accuracy", "reward")


@dataclass(frozen=True)
class Hosts:
    role: str
    region: str
    instance: str
    count: int
    spot: bool
    max_hours: float
    disk_gb: int
    name: str | None
    image: str | None


def _channel(key: str, url: str) -> dict[str, Any]:
    # Without its slash, a folder's prefix would match its neighbours too.
    is_file = key.startswith("dataset.") and Path(url).suffix and not url.endswith("/")
    source = {"S3DataType": "S3Prefix", "S3Uri": url if is_file else f"{url.rstrip('/')}/"}
    return {
        "ChannelName": CHANNELS[key],
        "DataSource": {"S3DataSource": source | {"S3DataDistributionType": "FullyReplicated"}},
    }


def build_request(job: Job, hosts: Hosts, vary: Sequence[str] = ()) -> tuple[dict[str, Any], dict[str, str]]:
    """The request for CreateTrainingJob, and the files that travel with the package."""
    if not hosts.image and not hosts.instance.startswith("ml.trn1"):
        raise Refused(f"--image: the default is for ml.trn1 instances. Name one for {hosts.instance}.")
    name = hosts.name or time.strftime("neuron-po-%Y-%m-%d-%H-%M-%S")
    bundle = bundle_job(job, hosts.instance, hosts.count, vary)
    settings = bundle.settings
    if hosts.spot:
        # The training toolkit does not pass SIGTERM on.
        settings.setdefault("train.save_minutes", SAVE_MINUTES)
    output = settings.pop("output_dir").rstrip("/")
    # neuron-po itself reads lists, patterns and whatever else is not one prefix.
    urls = {key: url for key in CHANNELS if re.fullmatch(r"s3://[^*?\[]+", url := str(settings.get(key)))}
    free_text: dict[str, Any] = {}
    for key in [key for key, value in settings.items() if not PLAIN_VALUE.fullmatch(json.dumps(value))]:
        assign(free_text, key, settings.pop(key))
        settings["job"] = JOB_FILE
    if vary:
        if not PLAIN_VALUE.fullmatch(json.dumps(vary)):
            raise Refused("--vary: SageMaker passes it through a shell, so its values must be numbers or plain words.")
        settings["vary"] = list(vary)
    settings["sagemaker_program"] = ENTRY_POINT
    settings["sagemaker_submit_directory"] = f"{output}/{name}/source/{SOURCE_ARCHIVE}"
    settings["sagemaker_region"] = hosts.region
    metrics = [*METRICS, *(f"eval_{name}" for name in METRICS), "grad_norm", "learning_rate"]
    seconds = round(3600 * hosts.max_hours)
    request: dict[str, Any] = {
        "TrainingJobName": name,
        "RoleArn": hosts.role,
        "AlgorithmSpecification": {
            "TrainingImage": hosts.image or TRN1_IMAGE.format(hosts.region),
            "TrainingInputMode": "File",
            "MetricDefinitions": [{"Name": name, "Regex": f" {name}=([^;]+);"} for name in metrics],
        },
        "HyperParameters": {key: json.dumps(value) for key, value in settings.items()},
        "OutputDataConfig": {"S3OutputPath": output},
        "CheckpointConfig": {"S3Uri": f"{output}/checkpoints", "LocalPath": "/opt/ml/checkpoints"},
        "ResourceConfig": {
            "InstanceType": hosts.instance,
            "InstanceCount": hosts.count,
            "VolumeSizeInGB": hosts.disk_gb,
        },
        "EnableManagedSpotTraining": hosts.spot,
        "StoppingCondition": {"MaxRuntimeInSeconds": seconds},
    }
    if hosts.spot:
        request["StoppingCondition"]["MaxWaitTimeInSeconds"] = 2 * seconds
    if urls:
        request["InputDataConfig"] = [_channel(key, url) for key, url in urls.items()]
    return request, bundle.files | ({JOB_FILE: json.dumps(free_text)} if free_text else {})


def requirements(instance: str) -> list[str]:
    """This installation's own, with the chip's extra."""
    chip = find_chip(instance.removeprefix("ml."))
    markers = ["", *(f'extra == "{extra}"' for extra in ("s3", chip and chip.extra))]
    lines = ["--extra-index-url https://pip.repos.neuron.amazonaws.com"]
    if chip and chip.backend == "xla":
        lines.append("-c neuron_po/cloud/constraints-xla.txt")
    declared = [line.partition(";") for line in metadata.requires("neuron-po") or ()]
    return lines + [requirement for requirement, _, marker in declared if marker.strip() in markers]


def source_archive(instance: str, files: dict[str, str]) -> bytes:
    """The training toolkit unpacks it, installs its requirements.txt, and runs the entry point beside the package."""
    own = {
        ENTRY_POINT: "from neuron_po.cloud.sagemaker_entry import main\n\nmain()\n",
        "requirements.txt": "\n".join(requirements(instance)),
    }
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        archive.add(PACKAGE, PACKAGE.name, filter=lambda member: None if "__pycache__" in member.name else member)
        for name, text in (own | files).items():
            member, content = tarfile.TarInfo(name), text.encode()
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def default_region() -> str:
    try:
        import boto3
    except ImportError:
        raise Refused("SageMaker needs boto3. Install the `s3` extra.") from None
    if not (region := boto3.Session().region_name):
        raise Refused("Give --region, or set one for the AWS command line.")
    return region


def submit(request: dict[str, Any], files: dict[str, str], region: str) -> str:
    """Upload the package, start the job, and return its ARN."""
    source = json.loads(request["HyperParameters"]["sagemaker_submit_directory"])
    bucket = Bucket(source.removesuffix(SOURCE_ARCHIVE), "output_dir")
    bucket.write(SOURCE_ARCHIVE, source_archive(request["ResourceConfig"]["InstanceType"], files))

    import boto3
    from botocore.exceptions import BotoCoreError, ClientError

    try:
        return boto3.client("sagemaker", region_name=region).create_training_job(**request)["TrainingJobArn"]
    except (BotoCoreError, ClientError) as error:
        raise RunFailed(f"SageMaker did not start the job: {error}") from None
