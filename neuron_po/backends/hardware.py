"""Trainium's chips and what this machine has, from local files only."""

from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

ROOT = Path("/")
GIB = 2**30
AWS_PACKAGES = ("torch-neuronx", "neuronx-cc", "libneuronxla", "neuronx-distributed")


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


CHIPS = {
    "trn1": Chip(
        "trn1",
        "xla",
        16 * GIB,
        2,
        {2: "trn1.2xlarge", 32: "trn1.32xlarge"},
        {1: (1,), 2: (1, 2), 8: (1, 8), 32: (1, 8, 32)},
        {8: (2,), 32: (2, 4)},
        {
            "torch": "2.9.0",
            "torch-xla": "2.9.0",
            "torch-neuronx": "2.9.0.2.12.22436",
            "neuronx-cc": "2.23.6484.0",
            "libneuronxla": "2.2.15515.0",
            "neuronx-distributed": "0.17.26814",
        },
    ),
    "trn2": Chip(
        "trn2",
        "neuron",
        24 * GIB,
        4,
        {4: "trn2.3xlarge", 64: "trn2.48xlarge"},
        {1: (1,), 4: (1, 4), 16: (1, 4, 16), 64: (1, 4, 16, 64)},
        {4: (2,), 16: (2, 8), 64: (2, 8, 32)},
        {"torch": "2.14.0", "torch-neuronx": "2.14.3.0", "neuronx-cc": "2.27.5334.0"},
    ),
}


@dataclass(frozen=True)
class Instance:
    kind: str
    """Such as trn1.2xlarge."""
    devices: int

    @property
    def chip(self) -> Chip | None:
        family = self.kind.lower()[:4]
        return CHIPS.get("trn2" if family == "trn3" else family)


def neuron_instance() -> Instance | None:
    devices = list((ROOT / "dev").glob("neuron[0-9]*"))
    if not devices:
        return None
    names = ["neuron_device/neuron0/info/architecture/instance_type", "dmi/id/product_name"]
    files = [path for name in names if (path := ROOT / "sys/devices/virtual" / name).is_file()]
    return Instance(files[0].read_text().strip() if files else "unknown", len(devices))


def installed(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def is_placeholder(package: str) -> bool:
    """AWS's own versions end in a build number; the empty packages on the ordinary index do not."""
    version = installed(package)
    return version is not None and not any(len(part) >= 4 for part in version.replace("+", ".").split("."))


def stack_problem(chip: Chip) -> str | None:
    install = f"Install the `{chip.name}` extra from AWS's index, as docs/trainium.md shows."
    for package in AWS_PACKAGES:
        if package in chip.pins and (installed(package) is None or is_placeholder(package)):
            state = "the empty placeholder from the ordinary index" if installed(package) else "not installed"
            return f"{package} is {state}. {install}"
    version = str(installed("torch-neuronx"))
    if (tuple(map(int, version.split(".")[:2])) > (2, 9)) != (chip.backend == "neuron"):
        return f"torch-neuronx {version} is the product for another chip than {chip.name}. {install}"
    return None
