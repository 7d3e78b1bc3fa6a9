"""The commands that turn a job into a request to Kubernetes or SageMaker."""

import json
from typing import Annotated

import typer

from neuron_po import console
from neuron_po.cli.common import JobArgument, Json, printed_json
from neuron_po.cloud import kubernetes as k8s
from neuron_po.cloud import sagemaker as sm
from neuron_po.job import documents, load_job

app = typer.Typer()

Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as output_dir=s3://team/runs/first.")
]
Vary = Annotated[list[str] | None, typer.Option(metavar="KEY=A,B,C", help="Run a sweep. Repeat it for a grid.")]


@app.command()
def kubernetes(
    job: JobArgument,
    image: Annotated[str, typer.Option(help="An image with neuron-po, such as launch/Dockerfile builds.")],
    overrides: Overrides = None,
    instance: Annotated[
        str, typer.Option(help="The nodes' instance type. On HyperPod it starts with ml.")
    ] = "trn1.2xlarge",
    nodes: Annotated[int, typer.Option(min=1, help="Several train as one, over EFA.")] = 1,
    name: Annotated[str | None, typer.Option(help="Default: from the end of output_dir.")] = None,
    service_account: Annotated[str | None, typer.Option(help="One whose IAM role may use the buckets.")] = None,
    hf_secret: Annotated[str | None, typer.Option(help="A Secret whose key `token` is a Hugging Face token.")] = None,
    volume: Annotated[
        list[str] | None,
        typer.Option(metavar="CLAIM:/PATH", help="Mount a claim, for the job's paths. May be repeated."),
    ] = None,
    vary: Vary = None,
    as_json: Json = False,
) -> None:
    """Print a PyTorchJob manifest for EKS or HyperPod. Submits nothing."""
    pods = k8s.Pods(image, instance.strip().lower(), nodes, name, service_account, hf_secret, volume or ())
    manifest = k8s.manifest(load_job(job, overrides or ()), pods, vary or ())
    if not printed_json(manifest, as_json):
        print(documents.to_yaml(manifest), end="")


@app.command()
def sagemaker(
    job: JobArgument,
    role: Annotated[str, typer.Option(help="The ARN of SageMaker's execution role.")],
    overrides: Overrides = None,
    instance: Annotated[str, typer.Option(help="The hosts' instance type.")] = "ml.trn1.2xlarge",
    hosts: Annotated[int, typer.Option("--nodes", "--hosts", min=1, help="Several train as one, over EFA.")] = 1,
    spot: Annotated[bool, typer.Option("--spot", help="Use spot capacity, and wait as long again for it.")] = False,
    max_hours: Annotated[float, typer.Option(min=0.01, help="SageMaker stops the job after this.")] = 24,
    disk_gb: Annotated[int, typer.Option(min=1, help="Each host's disk.")] = 200,
    name: Annotated[str | None, typer.Option(help="Default: from the time.")] = None,
    region: Annotated[str | None, typer.Option(help="Default: that of the AWS command line.")] = None,
    image: Annotated[str | None, typer.Option(help="Default: AWS's image for trn1, with Neuron SDK 2.28.")] = None,
    vary: Vary = None,
    submit: Annotated[bool, typer.Option("--submit", help="Upload the package, and start the job.")] = False,
) -> None:
    """Print the request for a SageMaker training job or, with --submit, send it."""
    region = region or sm.default_region()
    instance = "ml." + instance.strip().lower().removeprefix("ml.")
    machines = sm.Hosts(role, region, instance, hosts, spot, max_hours, disk_gb, name, image)
    request, files = sm.build_request(load_job(job, overrides or ()), machines, vary or ())
    if submit:
        print(sm.submit(request, files, region))
        return
    print(json.dumps(request, indent=2))
    if sm.JOB_FILE in files:
        console.say(f"{sm.JOB_FILE} would hold: {files[sm.JOB_FILE]}")
    console.say("Nothing was sent. Add --submit to upload the package and start the job.")
