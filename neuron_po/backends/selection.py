"""Which backend a job runs on, and why."""

import os
from dataclasses import dataclass
from importlib.util import find_spec

from neuron_po.backends import hardware
from neuron_po.backends.hardware import Chip, Instance, find_chip, instance_workers
from neuron_po.errors import Refused, RunFailed
from neuron_po.job import Job

_DOWNCASTING = ("XLA_USE_BF16", "XLA_DOWNCAST_BF16", "XLA_USE_FP16", "XLA_DOWNCAST_FP16")
# Variables that would give a wrong model with no error, and how.
HARMFUL_ON_XLA = {
    **dict.fromkeys(_DOWNCASTING, "would round the loss and the optimizer too; `precision` sets the model's"),
    "XLA_DISABLE_FUNCTIONALIZATION": "would let a tensor's split return wrong data",
}
HARMFUL_ON_TRAINIUM = {
    "NEURON_RT_STOCHASTIC_ROUNDING_EN": "would make the policy differ from the reference before any update",
    "TORCH_NEURONX_COMPILE_ONLY": "would make every result junk",
}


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


@dataclass(frozen=True)
class _Device:
    backend: str
    reason: str
    chip: Chip | None = None
    count: int | None = 1


def choose_backend(job: Job, planning: bool = False) -> Choice:
    device = _trainium(job, planning) or _other_device(job.backend)
    _require_settings_apply(job, device)
    if job.precision == "auto":
        precision = "bfloat16" if device.chip or fast_at_bfloat16(device.backend) else "float32"
    else:
        precision = job.precision
    compiled = device.backend == "neuron" if job.compile == "auto" else bool(job.compile)
    return Choice(device.backend, device.reason, precision, compiled, device.chip, device.count)


def _require_settings_apply(job: Job, device: _Device) -> None:
    name = device.backend
    if job.compile is True and name == "xla":
        raise Refused("compile: the xla backend traces its own graphs, and does not use torch.compile; remove it.")
    if job.replay is True and name != "xla":
        raise Refused(f"replay: only the xla backend replays graphs, and this job runs on {name}.")
    if job.compiler_flags and (not device.chip or (name, job.compile) == ("neuron", False)):
        raise Refused(f"compiler_flags: they are for neuronx-cc, and this job runs on {name} without it.")
    harmful = (HARMFUL_ON_XLA if name == "xla" else {}) | (HARMFUL_ON_TRAINIUM if device.chip and device.count else {})
    for variable in filter(is_set, harmful):
        raise Refused(f"{variable} {harmful[variable]}. Unset it.")


def is_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() not in ("", "0", "false")


def _trainium(job: Job, planning: bool) -> _Device | None:
    """The chip that the job names or this machine has, unless the job asks for another kind of device."""
    instance, asked = hardware.neuron_instance(), job.backend
    target = find_chip("trn2" if job.target == "auto" and asked == "neuron" else job.target)
    if target and asked not in ("auto", target.backend):
        raise Refused(f"target: {target.name} needs backend {target.backend}, not {asked}. Set target=auto.")
    is_here = instance and instance.chip and target and instance.chip.backend == target.backend
    if instance and instance_workers(job.target) not in (None, instance_workers(instance.kind)):
        is_here = False
    if target and not is_here:
        if planning:
            return _Device(target.backend, f"planning for {target.name}, which is not here", target, None)
        key = "backend" if job.target == "auto" else "target"
        lack = f"is no {job.target}" if instance_workers(job.target) else f"has no {target.name} devices"
        raise Refused(f"{key}: this machine {lack}. `plan` works here; to run, set {key}=auto.")
    return _local_chip(instance, asked, planning) if instance and asked in ("auto", "xla", "neuron") else None


def _local_chip(instance: Instance, asked: str, planning: bool) -> _Device:
    chip = instance.chip
    if chip is None or asked not in ("auto", chip.backend):
        raise Refused(f"backend: {asked} cannot train on this {instance.kind}. Set backend=cpu to use its CPU.")
    if not planning and (problem := hardware.stack_problem(instance)):
        raise RunFailed(f"This is a {instance.kind}, but {problem}")
    workers = instance.devices * chip.workers_per_device
    return _Device(chip.backend, f"this is a {instance.kind}", chip, workers or None)


def _other_device(asked: str) -> _Device:
    if asked == "xla":
        if find_spec("torch_xla") is None:
            raise Refused(
                "backend: xla needs torch-xla. Install the `xla` extra or, to plan for the chip, set target=trn1."
            )
        return _Device("xla", "the job asks for it; no Neuron devices, so on torch-xla's CPU plugin")
    if asked == "cpu":
        return _Device("cpu", "the job asks for it")
    import torch

    if torch.cuda.is_available():
        return _Device("cuda", "a CUDA device is here", count=torch.cuda.device_count())
    if asked == "cuda":
        raise Refused("backend: cuda was asked for, and torch finds no CUDA device.")
    return _Device("cpu", "no Neuron or CUDA device is here")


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
