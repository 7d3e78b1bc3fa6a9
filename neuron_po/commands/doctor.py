"""`doctor`: check the machine."""

import os
from typing import Any

from neuron_po.learner.locations import PathLike
from neuron_po.learner.process import as_guest


def doctor(*, self_test: bool = False, backend: str = "auto", cache_dir: PathLike | None = None) -> dict[str, Any]:
    """Check the machine. `self_test` also trains a tiny model on `backend`, and compares it with the CPU."""
    from neuron_po.diagnostics.checks import examine

    checks, cases = examine(os.fspath(cache_dir) if cache_dir else None), []
    if self_test:
        with as_guest():
            from neuron_po.diagnostics import self_test as module

            cases = module.self_test(backend)
    return {
        "ok": not any(check["remedy"] for check in checks) and all(case["passed"] for case in cases),
        "checks": checks,
        "self_test": cases,
    }
