"""trn1's compiler: extract graphs without running them, then compile them with AWS's parallel compiler."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from neuron_po import console
from neuron_po.backends.compilers import XLA_VARIABLES, NeuronCompiler
from neuron_po.errors import RunFailed
from neuron_po.files import replacing

DONE, NEFF, LOG = "model.done", "model.neff", "model.log"
# optimum-neuron installs a script under the name of AWS's, so AWS's module is started instead.
# Importing torch-xla sets a process up as a worker, unless it has that script's name.
_PARALLEL_COMPILE = """
import sys
sys.argv[0] = "neuron_parallel_compile"
from torch_neuronx.parallel_compile.neuron_parallel_compile import main
sys.exit(main())
"""
# What torchrun and torch-xla tell a rank, by prefix. A child that saw them would claim a rank's core, and die.
_RANK_VARIABLES = (
    *("TORCHELASTIC_", "RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "WORLD_SIZE", "GROUP_", "ROLE_", "MASTER_"),
    *("NEURON_RT_VISIBLE_CORES", "NEURON_RT_ROOT_COMM_ID", "NEURON_PJRT_", "PJRT_LOCAL_", "NEURON_EXTRACT_GRAPHS_ONLY"),
)
_SMALLER = "Use a smaller shape or a larger tensor_parallel_size"
_TOO_LONG = f"It has too many instructions. {_SMALLER}, or compiler_flags=[-O1]."
_TOO_LARGE = f"It does not fit a core's memory. {_SMALLER}, or train.gradient_checkpointing=true."
_TENSOR_TOO_LARGE = f"One of its results is over the compiler's 4 GB for a tensor. {_SMALLER}, or a lower lora.rank."
_HOST_FULL = f"The host ran out of memory. {_SMALLER}, or compile on a larger instance."
_UNKNOWN = f"{_SMALLER}, or compiler_flags=[-O1]. If the compiler was killed, run this again."
# By a word in the compiler's log.
_REMEDIES = {
    **dict.fromkeys(("EVRF007", "EBVF030", "EXTP004", "XTP002", "XTP003"), _TOO_LONG),
    **dict.fromkeys(("EOOM", "EVRF009", "EXSP001"), _TOO_LARGE),
    "EVRF024": _TENSOR_TOO_LARGE,
    **dict.fromkeys(("Killed", "F137", "MemoryError"), _HOST_FULL),
}


class NeuronxCc(NeuronCompiler):
    name = "neuronxcc"
    libraries = ("torch", "transformers", "torch-xla", "torch-neuronx", "libneuronxla", "neuronx-distributed")
    variables = (*XLA_VARIABLES, "NEURON_FUSE_SOFTMAX", "NEURON_CUSTOM_SILU")

    @property
    def folder(self) -> str:
        """The compiler names its folder by its version with the build's suffix, which only an installation knows."""
        if self.choice.devices is None or find_spec("neuronxcc") is None:
            return super().folder
        import neuronxcc

        return f"{self.name}-{neuronxcc.__version__}"

    def environment(self, root: Path, extracting: bool) -> dict[str, str]:
        if not extracting and os.environ.get("NEURON_EXTRACT_GRAPHS_ONLY", "0") != "0":
            raise RunFailed(
                "NEURON_EXTRACT_GRAPHS_ONLY is set, so every result would be junk. Use `neuron-po precompile`."
            )
        return {
            "NEURON_CC_FLAGS": shlex.join(self.flags),
            "NEURON_COMPILE_CACHE_URL": str(root),
            # With it off, as Neuron has it, splitting a tensor can return wrong data.
            "XLA_DISABLE_FUNCTIONALIZATION": "0",
            **({"NEURON_EXTRACT_GRAPHS_ONLY": "1"} if extracting else {}),
        }

    def forbid_compiling(self, root: Path) -> dict[str, str]:
        """AWS's wrapper starts the compiler by its bare name, so a script earlier on PATH can refuse."""
        script = root / "bin" / "neuronx-cc"
        real = shlex.quote(shutil.which(script.name) or "false")
        with replacing(script) as scratch:
            scratch.write_text(f'#!/bin/sh\n[ "$1" = compile ] && exit 1\nexec {real} "$@"\n')
            scratch.chmod(0o755)
        return {"PATH": f"{script.parent}{os.pathsep}{os.environ['PATH']}"}

    def graphs(self, root: Path) -> list[str]:
        return [name for name in super().graphs(root) if name.startswith("MODULE_")]

    def finished(self, root: Path) -> list[str]:
        return [name for name in self.graphs(root) if _is_done(root / self.folder / name)]

    def _unfinished(self, root: Path) -> list[Path]:
        graphs = [root / self.folder / name for name in self.graphs(root)]
        return [graph for graph in graphs if not _is_done(graph)]

    def drop_unfinished(self, root: Path) -> None:
        """The wrapper would wait for ever on such a graph's lock, and would not try a failed one again."""
        for graph in self._unfinished(root):
            shutil.rmtree(graph)

    def finish(self, root: Path, cache: Path) -> None:
        for graph in self._unfinished(root):
            if _is_done(known := cache / self.folder / graph.name):
                shutil.copytree(known, graph, dirs_exist_ok=True)
        if pending := self._unfinished(root):
            log = root / "compile.log"
            console.say(
                f"Compiling {len(pending)} graph(s) with neuronx-cc. This can take an hour; see {shlex.quote(str(log))}"
            )
            _compile_in_parallel(root, log)
            if left := self._unfinished(root):
                raise RunFailed(self.failure(root) or _explain(left[0], log))

    def failure(self, root: Path) -> str | None:
        failed = [graph for graph in self._unfinished(root) if (graph / LOG).is_file()]
        return _explain(failed[0], failed[0] / LOG) if failed else None


def _compile_in_parallel(root: Path, log: Path) -> None:
    options = ["--command", "compile", "--parallel_compile_workdir", str(root / "scratch")]
    environment = {name: value for name, value in os.environ.items() if not name.startswith(_RANK_VARIABLES)}
    with log.open("w") as file:
        # Its exit status is not read: it is known to fail after a successful compile.
        subprocess.run([sys.executable, "-c", _PARALLEL_COMPILE, *options], env=environment, stdout=file, stderr=file)


def _is_done(graph: Path) -> bool:
    return (graph / DONE).is_file() and (graph / NEFF).is_file()


def _explain(graph: Path, log: Path) -> str:
    text = log.read_text(errors="replace")
    remedy = next((remedy for word, remedy in _REMEDIES.items() if word in text), _UNKNOWN)
    code = f" ({found[0]})" if (found := re.search(r"NCC_[A-Z]+\d+", text)) else ""
    return f"Graph {graph.name} did not compile; its log is {log}{code}\n{remedy}"
