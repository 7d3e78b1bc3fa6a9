"""`doctor`: check the machine."""

import os
from pathlib import Path
from typing import Any

from neuron_po.errors import Refused
from neuron_po.files import require_writable, write_json
from neuron_po.learner.locations import PathLike
from neuron_po.learner.process import as_guest

REPORT = "neuron-po-self-test.json"


def doctor(
    *,
    self_test: bool = False,
    backend: str = "auto",
    cache_dir: PathLike | None = None,
    quick: bool = False,
    report: PathLike | None = None,
) -> dict[str, Any]:
    """Check the machine. `self_test` also runs tiny jobs on `backend`, compares them with the CPU, and writes `report`.

    `quick` leaves out all but one job on each layout of ranks.
    """
    from neuron_po.diagnostics.checks import examine
    from neuron_po.diagnostics.report import self_test_report

    if not self_test and (quick or report or backend != "auto"):
        raise Refused("--quick, --report and --backend are options of the self-test. Add --self-test.")
    checks, path = examine(os.fspath(cache_dir) if cache_dir else None), Path(report or REPORT).absolute()
    failed = [str(check["check"]) for check in checks if check["remedy"]]
    cases: list[dict[str, Any]] = []
    if self_test:
        if path.is_dir():
            raise Refused(f"--report: {path} is a folder. Name a file.")
        require_writable(path.parent, "--report")
        if "devices" in failed and backend != "cpu":
            cases = [{"case": "all", "passed": False, "found": "not run, as the devices cannot be used", "seconds": {}}]
        else:
            with as_guest():
                from neuron_po.diagnostics.self_test import self_test as run_cases

                cases = run_cases(backend, quick)
        write_json(path, self_test_report(cases, failed))
    return {
        "ok": not failed and all(case["passed"] for case in cases),
        "checks": checks,
        "self_test": cases,
        "report": str(path) if self_test else None,
    }
