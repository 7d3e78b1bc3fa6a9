"""Which backend a job runs on, and why."""

import os
from dataclasses import dataclass
from importlib.util import find_spec

from neuron_po.backends import hardware
from neuron_po.backends.hardware import CHIPS, Chip
from neuron_po.errors import Refused, RunFailed
from neuron_po.job import Job

DOWNCASTING_VARIABLES = ("XLA_USE_BF16", "XLA_DOWNCAST_BF16", "XLA_USE_FP16", "XLA_DOWNCAST_FP16")


@dataclass(frozen=True)
class Choice:
    name: str
    reason: str
    precision: str
    compile: bool = False
    chip: Chip | None = None
    devices: int | None = 1
    """Accelerators on this node; None when planning for a chip that is not here."""

    @property
    def compiles(self) -> bool:
        """Graphs have fixed shapes, and a compiler whose settings last as long as the process."""
        return self.compile or self.name == "xla"

    def memory(self) -> int:
        """Bytes for each accelerator or, on a CPU, for the whole node."""
        if self.chip:
            return self.chip.memory
        if self.name == "cuda":
            import torch

            return torch.cuda.get_device_properties(0).total_memory
        import psutil

        return psutil.virtual_memory().total

    @property
    def shares_memory(self) -> bool:
        return self.chip is None and self.name != "cuda"


def choose_backend(job: Job, planning: bool = False) -> Choice:
    name, reason, chip, devices = _device(job, planning)
    if job.compile is True and name == "xla":
        raise Refused("compile: the xla backend traces its own graphs, and does not use torch.compile; remove it.")
    if job.replay and name != "xla":
        raise Refused(f"replay: only the xla backend replays graphs, and this job runs on {name}.")
    if job.compiler_flags and (not chip or (name, job.compile) == ("neuron", False)):
        raise Refused(f"compiler_flags: they are for neuronx-cc, and this job runs on {name} without it.")
    if name == "xla" and (harmful := [key for key in DOWNCASTING_VARIABLES if os.environ.get(key, "0") != "0"]):
        raise Refused(f"{harmful[0]} would round the loss and the optimizer too. Unset it, and use `precision`.")
    fast = chip is not None or fast_at_bfloat16(name) if job.precision == "auto" else job.precision == "bfloat16"
    compiled = name == "neuron" if job.compile == "auto" else bool(job.compile)
    return Choice(name, reason, "bfloat16" if fast else "float32", compiled, chip, devices)


def _device(job: Job, planning: bool) -> tuple[str, str, Chip | None, int | None]:
    instance, asked = hardware.neuron_instance(), job.backend
    target = CHIPS.get("trn2" if job.target == "auto" and asked == "neuron" else job.target)
    if target and asked not in ("auto", target.backend):
        raise Refused(f"target: {target.name} needs backend {target.backend}, not {asked}. Set target=auto.")
    if target and (instance is None or instance.chip != target):
        if planning:
            return target.backend, f"planning for {target.name}, which is not here", target, None
        key = "backend" if job.target == "auto" else "target"
        raise Refused(f"{key}: this machine has no {target.name} devices. `plan` works here; to run, set {key}=auto.")
    if instance and asked in ("auto", "xla", "neuron"):
        chip = instance.chip
        if chip is None or asked not in ("auto", chip.backend):
            raise Refused(f"backend: {asked} cannot train on this {instance.kind}. Set backend=cpu to use its CPU.")
        if not planning and (problem := hardware.stack_problem(chip)):
            raise RunFailed(f"This {instance.kind} has Neuron devices, but {problem}")
        return chip.backend, f"this is a {instance.kind}", chip, instance.devices * chip.workers_per_device
    if asked == "xla":
        if find_spec("torch_xla") is None:
            raise Refused(
                "backend: xla needs torch-xla. Install the `xla` extra or, to plan for the chip, set target=trn1."
            )
        return "xla", "the job asks for it; no Neuron devices, so on torch-xla's CPU plugin", None, 1
    if asked == "cpu":
        return "cpu", "the job asks for it", None, 1
    import torch

    if torch.cuda.is_available():
        return "cuda", "a CUDA device is here", None, torch.cuda.device_count()
    if asked == "cuda":
        raise Refused("backend: cuda was asked for, and torch finds no CUDA device.")
    return "cpu", "no Neuron or CUDA device is here", None, 1


def fast_at_bfloat16(name: str) -> bool:
    import torch

    if name == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    # Without these instructions bfloat16 saves memory, but no time.
    return torch.cpu._is_avx512_bf16_supported()


def keep_libraries_off_xla() -> None:
    """accelerate and transformers would import torch-xla, which reads its settings before we have made them."""
    os.environ["USE_TORCH_XLA"] = "0"


def host_device() -> str:
    """Where plain transformers code, such as sampling, runs without compiling."""
    import torch

    return "cuda" if torch.cuda.is_available() and "WORLD_SIZE" not in os.environ else "cpu"
