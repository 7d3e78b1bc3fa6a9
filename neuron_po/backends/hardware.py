"""Trainium's chips and what this machine has, from local files only."""

import mmap
import os
import platform
import re
from dataclasses import dataclass, replace
from functools import cache
from importlib import metadata
from pathlib import Path

ROOT = Path("/")
GIB = 2**30
AWS_PACKAGES = ("torch-neuronx", "neuronx-cc", "libneuronxla", "neuronx-distributed")
TRN2_IMAGE = "public.ecr.aws/neuron/torch-neuronx:2.14.0-neuronx-py314-sdk2.33.0-ubuntu26.04"


@dataclass(frozen=True)
class Chip:
    name: str
    backend: str
    memory: int
    """Bytes for each worker."""
    workers_per_device: int
    instances: dict[int, str]
    """By their workers."""
    layouts: dict[int, tuple[int, ...]]
    """For each allowed count of workers on a node, the tensor-parallel sizes that are known to work."""
    unproven: dict[int, tuple[int, ...]]
    """Sizes that run only when a job names them."""
    pins: dict[str, str]
    """What the extra installs; `plan` assumes these off the chip."""
    extra: str
    cores_per_worker: int = 1


TRN1 = Chip(
    name="trn1",
    backend="xla",
    memory=16 * GIB,
    workers_per_device=2,
    instances={2: "trn1.2xlarge", 32: "trn1.32xlarge"},
    layouts={1: (1,), 2: (1, 2), 8: (1, 8), 32: (1, 8, 32)},
    unproven={8: (2,), 32: (2, 4)},
    pins={
        "torch": "2.9.0",
        "torch-xla": "2.9.0",
        "torch-neuronx": "2.9.0.2.12.22436",
        "neuronx-cc": "2.23.6484.0",
        "libneuronxla": "2.2.15515.0",
        "neuronx-distributed": "0.17.26814",
    },
    extra="trn1",
)
TRN2 = Chip(
    name="trn2",
    backend="neuron",
    memory=24 * GIB,
    workers_per_device=4,
    instances={4: "trn2.3xlarge", 64: "trn2.48xlarge"},
    layouts={1: (1,), 4: (1, 4), 16: (1, 4, 16), 64: (1, 4, 16, 64)},
    # Not 8 or 32 of 64: such groups of consecutive ranks have no direct links to each other.
    unproven={4: (2,), 16: (2, 8), 64: (2,)},
    # SDK 2.33. The last number of torch-neuronx is the build's: 1 in AWS's images, and others on its index.
    pins={"torch": "2.14.0", "torch-neuronx": "2.14.3.0.1", "neuronx-cc": "2.28.7631.0"},
    extra="trn2",
    cores_per_worker=2,
)
CHIPS = {chip.name: chip for chip in (TRN1, TRN2, replace(TRN2, name="trn3", memory=36 * GIB, instances={}))}


def find_chip(name: str) -> Chip | None:
    """By its name or an instance's, with its cores grouped as the environment says."""
    chip = CHIPS.get(name.lower()[:4])
    if chip is None or chip.cores_per_worker == 1 or os.environ.get("NEURON_LOGICAL_NC_CONFIG") != "1":
        return chip
    # Each core is a worker, and two share a bank of memory.
    return replace(
        chip,
        memory=chip.memory // 2,
        workers_per_device=8,
        instances={2 * workers: instance for workers, instance in chip.instances.items()},
        layouts={1: (1,), 4: (1, 4), 8: (1, 4, 8), 32: (1, 4, 8, 32), 128: (1, 4, 8, 32, 128)},
        unproven={},
        cores_per_worker=1,
    )


def instance_workers(name: str) -> int | None:
    """By its size, so that a trn1n counts as a trn1. None for the name of a chip, or of an unknown instance."""
    chip, size = find_chip(name), name.partition(".")[2]
    instances = chip.instances.items() if chip else ()
    return next((workers for workers, instance in instances if instance.partition(".")[2] == size), None)


@dataclass(frozen=True)
class Instance:
    kind: str
    """Such as trn1.2xlarge."""
    devices: int
    """0 where the driver is missing, or a container was not given the devices."""

    @property
    def chip(self) -> Chip | None:
        return find_chip(self.kind)


def neuron_instance() -> Instance | None:
    devices = list((ROOT / "dev").glob("neuron[0-9]*"))
    names = ["dmi/id/product_name", "neuron_device/neuron0/info/architecture/instance_type"]
    kinds = [path.read_text().strip() for name in names if (path := ROOT / "sys/devices/virtual" / name).is_file()]
    trainium = next((kind for kind in kinds if find_chip(kind)), None)
    if trainium is None and not devices:
        return None
    return Instance(trainium or next(iter(kinds), "unknown"), len(devices))


def installed(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def is_placeholder(package: str) -> bool:
    """AWS's own versions hold a build number; the empty packages on the ordinary index do not."""
    version = installed(package)
    return version is not None and not re.search(r"\d{4}|\+|(\.\d+){4}", version)


@cache
def _glibc_needed(library: Path) -> tuple[int, ...]:
    """The newest version of glibc that a shared library's symbols name."""
    with library.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return max((tuple(map(int, found)) for found in re.findall(rb"GLIBC_(\d+)\.(\d+)", content)), default=())


def glibc_problem() -> str | None:
    """torch loads native torch-neuronx by itself, so with too old a glibc not even torch can be imported."""
    name, version = platform.libc_ver()
    if name != "glibc" or release("torch-neuronx") <= (2, 9):
        return None
    package = Path(str(metadata.distribution("torch-neuronx").locate_file("torch_neuronx")))
    needed = max(map(_glibc_needed, package.glob("_C*.so")), default=())
    if needed <= tuple(map(int, version.split("."))):
        return None
    return (
        f"this build of torch-neuronx needs glibc {needed[0]}.{needed[1]}, and the system has {version}. Use the "
        f"environment that AWS's Deep Learning AMI comes with, Ubuntu 26.04, or the image {TRN2_IMAGE}."
    )


def release(package: str) -> tuple[int, ...]:
    """The installed version's first two numbers; none if it is not installed."""
    return tuple(map(int, re.findall(r"\d+", installed(package) or "")[:2]))


def stack_problem(instance: Instance) -> str | None:
    """Why nothing could train on this instance's devices, and the remedy."""
    chip = instance.chip
    if chip is None:
        return "its chip cannot train. Use a trn1 or trn2."
    if not instance.devices:
        return (
            "there is no /dev/neuron0. Install the driver, aws-neuronx-dkms, or start the container with "
            "--device=/dev/neuron0. To train on the CPU instead, set backend=cpu."
        )
    install = f"Install the `{chip.extra}` extra from AWS's index, as docs/trainium.md shows."
    for package in AWS_PACKAGES:
        if package in chip.pins and (installed(package) is None or is_placeholder(package)):
            state = "the empty placeholder from the ordinary index" if installed(package) else "not installed"
            return f"{package} is {state}. {install}"
    is_native = release("torch-neuronx") > (2, 9)
    if is_native != (chip.backend == "neuron"):
        return f"torch-neuronx {installed('torch-neuronx')} is the product for another chip than {chip.name}. {install}"
    if release("neuronx-cc") == (2, 27) and release("islpy") > (2026, 1):
        return f"neuronx-cc 2.27 fails as NCC_ISMP902 with islpy {installed('islpy')}. Install islpy==2026.1."
    return glibc_problem()
