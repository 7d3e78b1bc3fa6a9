"""trn1's compiler: extract graphs without running them, then compile them with AWS's parallel compiler."""

import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path

from filelock import FileLock

from neuron_po import console
from neuron_po.backends.compilers import XLA_VARIABLES, NeuronCompiler
from neuron_po.errors import RunFailed
from neuron_po.files import home, replacing

DONE, NEFF, LOG = "model.done", "model.neff", "model.log"
# optimum-neuron installs a script under the name of AWS's, so AWS's module is started instead.
_PARALLEL_COMPILE = (
    "import sys; from torch_neuronx.parallel_compile.neuron_parallel_compile import main; sys.exit(main())"
)
_SMALLER = "Use a smaller shape or a larger tensor_parallel_size"
_REMEDIES = {
    ("EVRF007", "EBVF030", "EXTP004", "XTP003"): f"It has too many instructions. {_SMALLER}, or compiler_flags=[-O1].",
    (
        "EOOM",
        "EVRF009",
        "EXSP001",
    ): f"It does not fit a core's memory. {_SMALLER}, or train.gradient_checkpointing=true.",
    ("Killed", "F137", "MemoryError"): f"The host ran out of memory. {_SMALLER}, or compile on a larger instance.",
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
        return {
            "NEURON_CC_FLAGS": shlex.join(self.flags),
            "NEURON_COMPILE_CACHE_URL": str(root),
            # With it off, as Neuron has it, splitting a tensor can return wrong data.
            "XLA_DISABLE_FUNCTIONALIZATION": os.environ.get("XLA_DISABLE_FUNCTIONALIZATION", "0"),
            **({"NEURON_EXTRACT_GRAPHS_ONLY": "1"} if extracting else {}),
        }

    @contextmanager
    def writing_to(self, root: Path, extracting: bool = False) -> Iterator[None]:
        if not extracting and os.environ.get("NEURON_EXTRACT_GRAPHS_ONLY", "0") != "0":
            raise RunFailed(
                "NEURON_EXTRACT_GRAPHS_ONLY is set, so every result would be junk. Use `neuron-po precompile`."
            )
        with super().writing_to(root, extracting), ExitStack() as stack:
            remote = self.job.cache_remote or ""
            if remote.startswith("hf://") and find_spec("optimum") and find_spec("optimum.neuron"):
                from optimum.neuron.cache import hub_neuronx_cache

                stack.enter_context(hub_neuronx_cache(cache_repo_id=remote.removeprefix("hf://"), cache_dir=root))
            yield

    def forbid_compiling(self, root: Path) -> None:
        """AWS's wrapper starts the compiler by its bare name, so a script earlier on PATH can refuse."""
        script = root / "bin" / "neuronx-cc"
        real = shlex.quote(shutil.which(script.name) or "false")
        with replacing(script) as scratch:
            scratch.write_text(f'#!/bin/sh\n[ "$1" = compile ] && exit 1\nexec {real} "$@"\n')
            scratch.chmod(0o755)
        os.environ["PATH"] = f"{script.parent}{os.pathsep}{os.environ['PATH']}"

    def graphs(self, root: Path) -> list[str]:
        return [name for name in super().graphs(root) if name.startswith("MODULE_")]

    def finished(self, root: Path) -> list[str]:
        return [name for name in self.graphs(root) if _is_done(root / self.folder / name)]

    def finish(self, root: Path, cache: Path, key: str) -> None:
        """Compile in a folder that outlives this process, so that a kill loses only the graph in hand."""
        work = home() / "compiling" / key
        work.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{work}.lock"):
            graphs = [root / self.folder / name for name in self.graphs(root)]
            places = [base / self.folder for base in (root, cache, work)]
            if pending := [graph for graph in graphs if not any(_is_done(place / graph.name) for place in places)]:
                for graph in pending:
                    # Only this process is in the folder, so a lock there is stale and a failure deserves a retry.
                    shutil.rmtree(places[2] / graph.name, ignore_errors=True)
                    shutil.copytree(graph, places[2] / graph.name, ignore=shutil.ignore_patterns("*.lock", LOG))
                self._compile(work, len(pending))
            for graph in graphs:
                source = next((place / graph.name for place in places if _is_done(place / graph.name)), None)
                if source is None:
                    raise RunFailed(_failure(places[2] / graph.name, work / "compile.log"))
                if source != graph:
                    shutil.copytree(source, graph, dirs_exist_ok=True)
            shutil.rmtree(work, ignore_errors=True)

    def _compile(self, work: Path, count: int) -> None:
        console.say(f"Compiling {count} graph(s) with neuronx-cc. This can take an hour; see {work / 'compile.log'}")
        command = ["--command", "compile", "--parallel_compile_workdir", str(work / "scratch")]
        environment = os.environ | self.environment(work, extracting=False)
        environment.pop("NEURON_EXTRACT_GRAPHS_ONLY", None)
        with (work / "compile.log").open("w") as log:
            # Its exit status is not read: it is known to fail after a successful compile.
            subprocess.run([sys.executable, "-c", _PARALLEL_COMPILE, *command], env=environment, stdout=log, stderr=log)


def _is_done(graph: Path) -> bool:
    return (graph / DONE).is_file() and (graph / NEFF).is_file()


def _failure(graph: Path, run_log: Path) -> str:
    log = graph / LOG if (graph / LOG).is_file() else run_log
    text = log.read_text(errors="replace")
    unknown = f"{_SMALLER}, or compiler_flags=[-O1]. If the compiler was killed, run this again."
    remedy = next((remedy for codes, remedy in _REMEDIES.items() if any(code in text for code in codes)), unknown)
    return f"Graph {graph.name} did not compile; its log is {log}\n{remedy}"
