"""`doctor`: what this machine has, what is wrong with it, and the remedy. Reads local files only."""

import os
import platform
import shlex
import shutil
from collections.abc import Iterator
from pathlib import Path

from neuron_po import console
from neuron_po.backends import hardware
from neuron_po.backends.hardware import AWS_PACKAGES, GIB, installed
from neuron_po.backends.selection import HARMFUL_ON_TRAINIUM, HARMFUL_ON_XLA, host_device, is_set
from neuron_po.cache import upkeep
from neuron_po.cache.registry import Registry
from neuron_po.errors import Refused
from neuron_po.files import home
from neuron_po.version import __version__

Check = dict[str, str | None]
TESTED = {"torch": ("2.9.", "2.13."), "transformers": ("4.57.", "5."), "peft": ("0.17.", "0.22.")}
PACKAGES = (*TESTED, "torch-xla", *AWS_PACKAGES)
NATIVE_RELEASE = "2.14.3.0."
MIN_FREE_DISK = 10 * GIB
HARMFUL = {
    **HARMFUL_ON_XLA,
    **HARMFUL_ON_TRAINIUM,
    "NEURON_EXTRACT_GRAPHS_ONLY": "would make every result junk",
    "TORCH_NEURONX_NEFF_DISABLE_CACHE": "turns the compile cache off",
    "TORCHINDUCTOR_FORCE_DISABLE_CACHES": "turns the compile cache off",
}


def _check(name: str, found: str, remedy: str | None = None) -> Check:
    return {"check": name, "found": found, "remedy": remedy}


def examine(cache_dir: str | None) -> list[Check]:
    instance = hardware.neuron_instance()
    system = f"{__version__} on Python {platform.python_version()}, {platform.system()} {platform.machine()}"
    return [_check("neuron-po", system), _devices(instance), *_packages(instance), *_variables(), *_storage(cache_dir)]


def _devices(instance: hardware.Instance | None) -> Check:
    if instance is None and (problem := hardware.glibc_problem()):
        return _check("devices", "no Neuron device", f"torch cannot be imported: {problem}")
    if instance is None:
        return _check("devices", f"no Neuron device; jobs run on {host_device()}")
    problem = hardware.stack_problem(instance)
    found = f"{instance.kind} with {instance.devices} Neuron device(s)"
    return _check("devices", found, problem and f"Nothing can train on them: {problem}")


def _packages(instance: hardware.Instance | None) -> Iterator[Check]:
    pins = instance.chip.pins if instance and instance.chip else {}
    for package in PACKAGES:
        if version := installed(package):
            yield _check(package, version, _package_remedy(package, version, pins))


def _package_remedy(package: str, version: str, pins: dict[str, str]) -> str | None:
    if package in AWS_PACKAGES and hardware.is_placeholder(package):
        return "This is the empty placeholder from the ordinary index. Uninstall it, and see docs/trainium.md."
    if package == "transformers" and "neuronx-distributed" in pins and hardware.release(package) >= (5,):
        return "neuronx-distributed imports transformers.utils.fx, which version 5 lacks. Install 4.57."
    if package == "torch-neuronx" and version.startswith(NATIVE_RELEASE):
        return None
    supported = (pins[package],) if package in pins else TESTED.get(package, ("",))
    if version.startswith(supported):
        return None
    return f"Untested. Install {' or '.join(one.rstrip('.') for one in supported)}."


def _variables() -> Iterator[Check]:
    for name, harm in HARMFUL.items():
        if is_set(name):
            yield _check(name, os.environ[name], f"It {harm}. Unset it.")


def _storage(cache_dir: str | None) -> Iterator[Check]:
    places = {"NEURON_PO_HOME": home()}
    try:
        registry = Registry(cache_dir)
    except Refused as error:
        yield _check("compile cache", "not a folder", str(error))
    else:
        state, places["cache_dir"] = upkeep.verify(registry, repair=False), registry.root
        found = f"{state['records']} record(s), {len(state['problems'])} problem(s)"
        repair = shlex.join(["neuron-po", "cache", "verify", "--repair", "--cache-dir", str(registry.root)])
        yield _check("compile cache", found, f"Run `{repair}`." if state["problems"] else None)
    for name, path in places.items():
        nearest = next(folder for folder in (path, *Path(path).absolute().parents) if folder.exists())
        free = shutil.disk_usage(nearest).free
        remedy = "It cannot be written. Choose another folder." if not os.access(nearest, os.W_OK) else None
        remedy = remedy or (
            f"Free {console.size(MIN_FREE_DISK)}, or choose another disk." if free < MIN_FREE_DISK else None
        )
        yield _check(name, f"{path}, {console.size(free)} free", remedy)
