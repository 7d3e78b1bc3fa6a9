"""Each backend's compiler: what identifies it, how it is pointed at a folder, and what it leaves there."""

import os
import platform
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from neuron_po.backends.hardware import installed
from neuron_po.backends.selection import Choice
from neuron_po.files import digest_json, files_under
from neuron_po.job import Job

# Variables that change what torch-xla traces, or what a compiler makes of it.
XLA_VARIABLES = ("XLA_DENSE_GATHER_FACTOR", "XLA_DENSE_SCATTER_FACTOR", "XLA_FLAGS")
_NEURON_FLAGS = ("--model-type=transformer", "--auto-cast=none", "--enable-mixed-precision-accumulation")
# The wrapper reads these itself; the compiler never sees them. True: it takes a value.
_WRAPPER_FLAGS = {"--cache_dir": True, "--log_level": True, "--no_cache": False, "--retry_failed_compilation": False}


def _variable(name: str) -> str:
    """Without the flag that importing torch-xla adds, so that the key does not depend on who imported it."""
    words = os.environ.get(name, "").split()
    return " ".join(_without_path(word) for word in words if word != "--xla_cpu_enable_fast_math=false")


def _without_path(flag: str) -> str:
    """Records are shared, so a flag that holds a path counts by its digest."""
    return digest_json(flag)[:12] if "/" in flag else flag


class Compiler:
    name: str
    package: str
    libraries: tuple[str, ...] = ("torch", "transformers")
    variables: tuple[str, ...] = ()
    """Part of the key."""

    def __init__(self, job: Job, choice: Choice) -> None:
        self.job, self.choice = job, choice

    def version(self, package: str) -> str:
        assumed = self.choice.chip.pins if self.choice.chip and self.choice.devices is None else {}
        return str(assumed.get(package) or installed(package)).partition("+")[0]

    @property
    def folder(self) -> str:
        return f"{self.name}-{self.version(self.package)}"

    def identity(self) -> dict[str, Any]:
        return {
            "compiler": self.name,
            "compiler_version": self.version(self.package),
            "libraries": {package: self.version(package) for package in self.libraries},
            "environment": {name: value for name in self.variables if (value := _variable(name))},
        }

    def environment(self, root: Path, extracting: bool) -> dict[str, str]:
        raise NotImplementedError

    @contextmanager
    def writing_to(self, root: Path, extracting: bool = False, forbidden: bool = False) -> Iterator[None]:
        """The compiler reads and writes `root / folder`. Most read their settings once, at import."""
        (root / self.folder).mkdir(parents=True, exist_ok=True)
        variables = self.environment(root, extracting)
        if forbidden:
            variables |= self.forbid_compiling(root / str(os.getpid()))
        before = {name: os.environ[name] for name in variables if name in os.environ}
        os.environ.update(variables)
        try:
            yield
        finally:
            for name in variables:
                os.environ.pop(name, None)
            os.environ.update(before)

    def forbid_compiling(self, root: Path) -> dict[str, str]:
        """Variables that make a miss fail at once, where noticing it afterwards would be too costly."""
        return {}

    def drop_unfinished(self, root: Path) -> None:
        """Clear away what an earlier process left half done. Most compilers write only complete files."""

    def finish(self, root: Path, cache: Path) -> None:
        """Within `writing_to`, compile the graphs that were only extracted. Most compilers leave nothing to do."""

    def failure(self, root: Path) -> str | None:
        """A graph that did not compile, with its log and the remedy."""
        return None

    def graphs(self, root: Path) -> list[str]:
        return sorted(path.name for path in (root / self.folder).glob("*"))

    def finished(self, root: Path) -> list[str]:
        return self.graphs(root)

    def files(self, root: Path) -> list[Path]:
        """What to keep of a folder that the compiler wrote."""
        return [path for path in files_under(root / self.folder) if path.suffix not in (".lock", ".log")]


class TorchXla(Compiler):
    """The CPU plugin writes one file a graph. It cannot load them, so they serve only as a record."""

    name = package = "torch-xla"
    variables = XLA_VARIABLES

    def environment(self, root: Path, extracting: bool) -> dict[str, str]:
        cache = str(root / self.folder)
        return {"PJRT_DEVICE": "CPU", "XLA_PERSISTENT_CACHE_PATH": cache, "TF_CPP_MIN_LOG_LEVEL": "2"}


class Inductor(Compiler):
    name, package = "inductor", "torch"

    def identity(self) -> dict[str, Any]:
        import torch

        on_gpu = self.choice.name == "cuda"
        device = torch.cuda.get_device_name(0) if on_gpu else torch.backends.cpu.get_cpu_capability()
        return super().identity() | {"device": device, "python": platform.python_version()}

    def environment(self, root: Path, extracting: bool) -> dict[str, str]:
        return {"TORCHINDUCTOR_CACHE_DIR": str(root / self.folder), "TORCHINDUCTOR_COMPILE_THREADS": "1"}

    def graphs(self, root: Path) -> list[str]:
        return sorted(path.name for path in (root / self.folder).glob("fxgraph/*/*"))

    def files(self, root: Path) -> list[Path]:
        return [path for path in super().files(root) if "precompiled_headers" not in path.parts]


class NeuronCompiler(Compiler):
    package = "neuronx-cc"

    def __init__(self, job: Job, choice: Choice) -> None:
        super().__init__(job, choice)
        self.flags = self._flags()

    def _flags(self) -> list[str]:
        """Order and spelling are part of the compiler's own hash, so they are kept as given."""
        words, given = iter(shlex.split(os.environ.get("NEURON_CC_FLAGS", "")) + self.job.compiler_flags), []
        for word in words:
            name, equals, _ = word.partition("=")
            if name not in _WRAPPER_FLAGS:
                given.append(word)
            elif _WRAPPER_FLAGS[name] and not equals:
                next(words, None)
        names = {word.partition("=")[0] for word in given}
        return [flag for flag in _NEURON_FLAGS if flag.partition("=")[0] not in names] + given

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"compiler_flags": [_without_path(flag) for flag in self.flags]}


class NativeNeuron(NeuronCompiler):
    name = "torch-neuronx"
    libraries = ("torch", "transformers", "torch-neuronx")

    def identity(self) -> dict[str, Any]:
        assert self.choice.chip is not None
        return super().identity() | {"logical_nc_config": self.choice.chip.cores_per_worker}

    def graphs(self, root: Path) -> list[str]:
        """They lie two folders deep, at ab/cd/abcd....neff."""
        folder = root / self.folder
        return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*.neff"))

    def environment(self, root: Path, extracting: bool) -> dict[str, str]:
        return {
            "NEURON_CC_FLAGS": shlex.join(self.flags),
            "TORCH_NEURONX_NEFF_CACHE_DIR": str(root / self.folder),
            "TORCH_NEURONX_HLO_CACHE_DIR": str(root / "hlo"),
            "TORCH_NEURONX_NEFF_LOCAL_CACHE_DIR": str(root / "locks"),
        }
