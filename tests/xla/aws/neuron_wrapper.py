"""A stand-in for what AWS's wrapper does with each new graph, over real torch-xla on its CPU plugin."""

import hashlib
import json
import os
import shlex
import subprocess
import tempfile
from pathlib import Path

import neuronxcc


def cache_folder():
    return Path(os.environ["NEURON_COMPILE_CACHE_URL"]) / f"neuronxcc-{neuronxcc.__version__}"


def compile_module(module):
    lock = module / "model.hlo_module.pb.lock"
    assert not lock.exists(), "the real wrapper would wait for ever"
    lock.touch()
    result = subprocess.run(["neuronx-cc", "compile", module], capture_output=True, text=True)
    if result.returncode:
        (module / "model.log").write_text(result.stdout)
    else:
        (module / "model.done").touch()
    lock.unlink()
    return result.returncode == 0


def meet(graph):
    flags = json.dumps(["--target=trn1", *shlex.split(os.environ["NEURON_CC_FLAGS"])])
    module = cache_folder() / f"MODULE_{int(graph[:15], 16)}+{hashlib.md5(flags.encode()).hexdigest()[:8]}"
    if (module / "model.done").exists():
        return
    module.mkdir(parents=True, exist_ok=True)
    (module / "model.hlo_module.pb").write_text(graph)
    (module / "compile_flags.json").write_text(flags)
    if os.environ.get("NEURON_EXTRACT_GRAPHS_ONLY") != "1" and (
        (module / "model.log").exists() or not compile_module(module)
    ):
        raise RuntimeError(f"Failed compilation of {module.name}")


def install():
    """The plugin names a file after each graph that it compiles, which shows the graphs that a process has met."""
    import _XLAC
    import torch
    from torch_xla import runtime

    os.environ["XLA_PERSISTENT_CACHE_PATH"] = seen = tempfile.mkdtemp(dir=".")
    # The runtime knows every rank's core, and gives each process its own.
    os.environ["CPU_NUM_DEVICES"] = os.environ.get("WORLD_SIZE", "1")
    step_marker, warm_up, run = _XLAC._xla_step_marker, _XLAC._xla_warm_up_cache, _XLAC._run_cached_graph
    outputs_of = {}

    def device_type():
        _XLAC._xla_set_default_device(f"xla:{os.environ.get('RANK', 0)}")
        return "NEURON"

    def meet_all():
        for graph in os.listdir(seen):
            meet(graph)

    def sync(*arguments, **options):
        step_marker(*arguments, **options)
        meet_all()

    def compile_only(outputs, devices):
        outputs_of[_XLAC._get_graph_hash(outputs)] = [(one.shape, one.dtype, one.device) for one in outputs]
        warm_up(outputs, devices)
        meet_all()

    def run_unless_extracting(graph, inputs):
        if os.environ.get("NEURON_EXTRACT_GRAPHS_ONLY") != "1":
            return run(graph, inputs)
        return [torch.zeros(shape, dtype=dtype).to(device) for shape, dtype, device in outputs_of[graph]]

    _XLAC._xla_step_marker, _XLAC._xla_warm_up_cache = sync, compile_only
    _XLAC._run_cached_graph, runtime.device_type = run_unless_extracting, device_type
