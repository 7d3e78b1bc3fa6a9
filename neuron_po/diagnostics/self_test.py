"""`doctor --self-test`: precompile and run each case on this machine's device, and compare it with the CPU."""

import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from neuron_po import console
from neuron_po.backends.selection import choose_backend
from neuron_po.diagnostics.cases import Case, base_job, feature_cases, layout_cases
from neuron_po.diagnostics.measuring import Measurement, measure, measure_each, read_curve
from neuron_po.errors import DeviceFault, NeuronPoError, RunFailed
from neuron_po.files import digest_json, write_json
from neuron_po.job import Job, load_job
from neuron_po.learner.launch import launch_apart
from neuron_po.learner.precompile import fill_cache

Outcome = dict[str, Any]

TOLERANCE = {"float32": 1e-3, "bfloat16": 5e-2}
# A device draws other masks than the CPU, so dropout must move the curve from the plain one, but not far.
DROPOUT_RANGE = 1e-3, 0.25
# Rounding can tip a draw to the next token.
MIN_EQUAL_ANSWERS = 0.75


def self_test(backend: str, quick: bool) -> list[Outcome]:
    choice = choose_backend(load_job({"type": "dpo", "model": "none", "backend": backend}))
    cases = layout_cases(choice) + ([] if quick else feature_cases(choice))
    with tempfile.TemporaryDirectory(prefix="neuron-po-") as name:
        folder = Path(name)
        jobs = {case.name: load_job(base_job(case.model, choice, folder), case.on_both) for case in cases}
        on_cpu, on_device, outcomes = _measure_on_cpu(jobs, folder / "cpu"), {}, []
        for number, case in enumerate(cases):
            console.say(f"Self-test {number + 1} of {len(cases)}: {case.name}", "bold")
            job = load_job(jobs[case.name], case.on_device | {"output_dir": str(folder / str(number) / "run")})
            outcome: Outcome = {"case": case.name, "passed": False, "seconds": {}}
            try:
                on_device[case.name] = _measure_on_device(job, case, outcome["seconds"])
            except NeuronPoError as error:
                outcome |= {"found": str(error), "error": _without_paths(error)}
            else:
                expected = on_device.get(case.equals) if case.equals else on_cpu[case.name]
                outcome |= _compare(job, case, on_device[case.name], expected)
            outcomes.append(outcome)
    return outcomes


def _measure_on_cpu(jobs: dict[str, Job], folder: Path) -> dict[str, Measurement]:
    """In one process, and each distinct job once."""
    console.say("Self-test: the expected results, on the CPU", "bold")
    keys = {name: digest_json(job.given()) for name, job in jobs.items()}
    distinct = {
        keys[name]: load_job(job, {"backend": "cpu", "output_dir": str(folder / keys[name])})
        for name, job in jobs.items()
    }
    arguments = {"jobs": {key: job.given() for key, job in distinct.items()}}
    found = launch_apart(measure_each, next(iter(distinct.values())), arguments, 1, _own_home(folder))
    return {name: found[key] for name, key in keys.items()}


def _own_home(folder: Path) -> dict[str, str]:
    """So that no case reuses another's reference scores."""
    return {"NEURON_PO_HOME": str(folder / "home")}


def _measure_on_device(job: Job, case: Case, seconds: dict[str, float]) -> Measurement:
    """Notes in `seconds` how long each phase that finished took."""
    run, ranks = Path(job.output_dir), case.on_device["world_size"]
    variables, job_file = _own_home(run.parent), run.parent / "job.json"
    write_json(job_file, job.given())
    started = time.monotonic()
    if case.under_torchrun:
        _torchrun(ranks, ["precompile", str(job_file)], variables)
    elif choose_backend(job).compiles:
        launch_apart(fill_cache, job, {}, ranks, variables)
    precompiled = time.monotonic()
    seconds["precompile"] = round(precompiled - started, 1)
    if case.under_torchrun:
        _torchrun(ranks, ["train", str(job_file), "--require-cache"], variables)
        found = read_curve(run)
    else:
        found = launch_apart(measure, job, {}, ranks, variables)
    seconds["run"] = round(time.monotonic() - precompiled, 1)
    return found


def _torchrun(ranks: int, words: list[str], variables: dict[str, str]) -> None:
    options = ["--standalone", "--local_addr=127.0.0.1", f"--nproc_per_node={ranks}"]
    command = [sys.executable, "-m", "torch.distributed.run", *options, "-m", "neuron_po", *words]
    if subprocess.run(command, env=os.environ | variables, stdout=2).returncode:
        raise RunFailed(f"`{words[0]}` failed under torchrun. Its error is above.")


def _without_paths(error: NeuronPoError) -> str:
    if isinstance(error, DeviceFault):
        return str(error)
    return " ".join([type(error).__name__, *re.findall(r"\b(?:NCC_[A-Z]+\d+|SIG[A-Z]+)\b", str(error))])


def _compare(job: Job, case: Case, found: Measurement, expected: Measurement | None) -> Outcome:
    if expected is None:
        return {"found": f"cannot be compared, as the case {case.equals!r} did not run"}
    if "token_ids" in found:
        return _compare_samples(found, expected)
    # Relative, in the losses and the gradient norms of all steps.
    difference = float(np.abs(np.divide(found["curve"], expected["curve"]) - 1).max())
    low, high = DROPOUT_RANGE if job.has_dropout and not case.equals else (0, TOLERANCE[job.precision])
    return {"passed": low <= difference <= high, "found": f"differs by {difference:.1e}"}


def _compare_samples(found: Measurement, expected: Measurement) -> Outcome:
    count = len(expected["token_ids"])
    equal = [place for place in range(count) if found["token_ids"][place] == expected["token_ids"][place]]
    gaps = [np.subtract(found["logprobs"][place], expected["logprobs"][place]) for place in equal]
    difference = float(np.abs(np.concatenate([[0], *gaps])).max())
    cache = {True: "written in place", False: "copied at each token", None: "not observable"}[found["cache_in_place"]]
    return {
        "passed": len(equal) >= MIN_EQUAL_ANSWERS * count and difference <= TOLERANCE["float32"],
        "found": f"{len(equal)} of {count} answers are equal, and differ by {difference:.1e}; the cache is {cache}",
    }
