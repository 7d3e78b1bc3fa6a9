"""The file that a self-test leaves, for a bug report. It holds no path or text of the owner's."""

import platform
from typing import Any

from neuron_po.backends import hardware
from neuron_po.backends.selection import is_set
from neuron_po.diagnostics.checks import HARMFUL, PACKAGES
from neuron_po.version import __version__


def self_test_report(outcomes: list[dict[str, Any]], failed_checks: list[str]) -> dict[str, Any]:
    instance, driver = hardware.neuron_instance(), hardware.ROOT / "sys/module/neuron/version"
    packages = (*PACKAGES, "nki", "islpy", "numpy", "scipy", "networkx")
    return {
        "neuron_po": __version__,
        "python": platform.python_version(),
        "system": " ".join([platform.system(), platform.machine(), *platform.libc_ver()]),
        "instance": instance and instance.kind,
        "devices": instance and instance.devices,
        "driver": driver.read_text().strip() if driver.is_file() else None,
        "packages": {package: version for package in packages if (version := hardware.installed(package))},
        "variables_set": list(filter(is_set, ["NEURON_CC_FLAGS", "NEURON_FUSE_SOFTMAX", "XLA_FLAGS", *HARMFUL])),
        "failed_checks": failed_checks,
        "cases": [
            {name: outcome[name] for name in ("case", "passed", "seconds")}
            | {"found": outcome.get("error", outcome["found"])}
            for outcome in outcomes
        ],
    }
