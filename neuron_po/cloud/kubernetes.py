"""A job as a PyTorchJob of Kubeflow's training operator, as in AWS's samples for EKS and HyperPod."""

import copy
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from neuron_po.backends.hardware import find_chip, instance_workers
from neuron_po.cloud.bundle import SAVE_MINUTES, Bundle, bundle_job
from neuron_po.cloud.node import EFA_VARIABLES
from neuron_po.errors import Refused
from neuron_po.job import Job
from neuron_po.job.documents import assign

JOB_VARIABLE, FILES_VARIABLE = "NEURON_PO_JOB", "NEURON_PO_FILES"
# Linux takes 128 KiB in one variable.
MAX_VARIABLE_BYTES = 120_000
# To finish a step, save, and upload.
GRACE_SECONDS = 600
RESTARTS_PER_NODE = 6
EFA_DEVICES = {"trn1.32xlarge": 8, "trn1n.32xlarge": 16, "trn2.48xlarge": 16}
WORKING_FOLDER = "/scratch"
# A pod's service is called NAME-worker-N, in at most 63 characters.
MAX_NAME_LENGTH = 50
_NAME = re.compile(rf"[a-z]([a-z0-9-]{{0,{MAX_NAME_LENGTH - 2}}}[a-z0-9])?")
_VOLUME = re.compile(r"([a-z0-9][a-z0-9.-]*):(/[^:]+)")


@dataclass(frozen=True)
class Pods:
    image: str
    instance: str
    nodes: int = 1
    name: str | None = None
    service_account: str | None = None
    hf_secret: str | None = None
    volumes: Sequence[str] = ()
    """Each as CLAIM:/path."""


def manifest(job: Job, pods: Pods, vary: Sequence[str] = ()) -> dict[str, Any]:
    claims = dict(map(_parse_volume, pods.volumes))
    bundle = bundle_job(job, pods.instance, pods.nodes, vary, mounts=list(claims))
    if not bundle.settings.get("cache_remote"):
        bundle.settings["cache_remote"] = _cache_beside(job.output_dir)
    bundle.settings.setdefault("train.save_minutes", SAVE_MINUTES)
    template = {"spec": _pod(job, pods, bundle, claims, vary)}
    replicas = {"Master": 1, "Worker": pods.nodes - 1}
    return {
        "apiVersion": "kubeflow.org/v1",
        "kind": "PyTorchJob",
        "metadata": {"name": _name(job, pods)},
        "spec": {
            "runPolicy": {"backoffLimit": RESTARTS_PER_NODE * pods.nodes},
            "pytorchReplicaSpecs": {
                role: {"replicas": count, "restartPolicy": "OnFailure", "template": copy.deepcopy(template)}
                for role, count in replicas.items()
                if count
            },
        },
    }


def _parse_volume(text: str) -> tuple[str, str]:
    if not (found := _VOLUME.fullmatch(text)):
        raise Refused(f"--volume: {text!r} is not a claim and a folder. Write it as fsx-claim:/fsx.")
    return found[2], found[1]


def _cache_beside(output_dir: str) -> str:
    """So that runs under one prefix share their graphs."""
    bucket, *folders = output_dir.removeprefix("s3://").rstrip("/").split("/")
    return "/".join([f"s3://{bucket}", *folders[:-1], "compile_cache"])


def _name(job: Job, pods: Pods) -> str:
    if pods.name is None:
        run = re.sub("[^a-z0-9]+", "-", job.output_dir.rstrip("/").rpartition("/")[2].lower())
        return f"neuron-po-{run}"[:MAX_NAME_LENGTH].rstrip("-")
    if not _NAME.fullmatch(pods.name):
        raise Refused(f"--name: use up to {MAX_NAME_LENGTH} lower-case letters, digits and hyphens, a letter first.")
    return pods.name


def _pod(job: Job, pods: Pods, bundle: Bundle, claims: dict[str, str], vary: Sequence[str]) -> dict[str, Any]:
    volumes: dict[str, dict[str, Any]] = {
        # A container's own /dev/shm has 64 MiB.
        "/dev/shm": {"name": "shared-memory", "emptyDir": {"medium": "Memory"}},
        WORKING_FOLDER: {"name": "scratch", "emptyDir": {}},
    }
    for number, (path, claim) in enumerate(claims.items()):
        volumes[path] = {"name": f"claim-{number}", "persistentVolumeClaim": {"claimName": claim}}
    devices = _devices(job, pods)
    container = {
        # The operator looks for this name.
        "name": "pytorch",
        "image": pods.image,
        "command": ["python", "-m", "neuron_po.cloud.pod", *vary],
        "workingDir": WORKING_FOLDER,
        "env": _environment(pods, bundle, has_efa="vpc.amazonaws.com/efa" in devices),
        "resources": {"requests": devices, "limits": dict(devices)},
        "volumeMounts": [{"name": volume["name"], "mountPath": path} for path, volume in volumes.items()],
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    account = {"serviceAccountName": pods.service_account} if pods.service_account else {}
    return account | {
        "nodeSelector": {"node.kubernetes.io/instance-type": pods.instance},
        "tolerations": [{"key": name, "operator": "Exists", "effect": "NoSchedule"} for name in devices],
        "terminationGracePeriodSeconds": GRACE_SECONDS,
        "containers": [container],
        "volumes": list(volumes.values()),
    }


def _devices(job: Job, pods: Pods) -> dict[str, int]:
    """All of a node's."""
    if job.backend == "cpu":
        return {}
    kind = pods.instance.removeprefix("ml.")
    chip, workers = find_chip(kind), instance_workers(kind)
    if not chip or not workers or (pods.nodes > 1 and kind not in EFA_DEVICES):
        known = ", ".join(["trn1.2xlarge", "trn2.3xlarge", *EFA_DEVICES])
        raise Refused(f"--instance: {pods.instance} is not one of {known}. To train on its CPU, set backend=cpu.")
    efa = {"vpc.amazonaws.com/efa": EFA_DEVICES[kind]} if pods.nodes > 1 else {}
    return {"aws.amazon.com/neuron": workers // chip.workers_per_device} | efa


def _environment(pods: Pods, bundle: Bundle, has_efa: bool) -> list[dict[str, Any]]:
    job: dict[str, Any] = {}
    for key, value in bundle.settings.items():
        assign(job, key, value)
    values = {JOB_VARIABLE: _as_variable(job), "MALLOC_ARENA_MAX": "64"}
    if bundle.files:
        values[FILES_VARIABLE] = _as_variable(bundle.files)
    if has_efa:
        values |= EFA_VARIABLES | {"CCOM_SOCKET_IFNAME": "eth0"}
    variables: list[dict[str, Any]] = [{"name": name, "value": value} for name, value in values.items()]
    if pods.hf_secret:
        variables.append({"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": {"name": pods.hf_secret, "key": "token"}}})
    return variables


def _as_variable(value: dict[str, Any]) -> str:
    # Kubernetes would expand $(NAME) and $$.
    text = json.dumps(value).replace("$", "\\u0024")
    if len(text) > MAX_VARIABLE_BYTES:
        raise Refused(f"The job, or its files, are over {MAX_VARIABLE_BYTES:,} bytes. Put the files on a --volume.")
    return text
