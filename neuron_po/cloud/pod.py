"""The command of a manifest's container. The training operator gives each pod its place among the nodes.

The arguments, if any, are a sweep's KEY=A,B,C.
"""

import json
import os
import signal
import sys
from pathlib import Path

from neuron_po import console
from neuron_po.cloud.kubernetes import FILES_VARIABLE, JOB_VARIABLE
from neuron_po.cloud.node import run_job
from neuron_po.distributed.nodes import Node
from neuron_po.errors import explain
from neuron_po.job import load_job

# Under the working folder, which outlives a restart of the container.
_FOLDERS = {"NEURON_PO_HOME": "home", "HF_HOME": "huggingface", "TMPDIR": "tmp"}


def main() -> None:
    # A container's first process ignores a signal that it has no handler for.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    for variable, name in _FOLDERS.items():
        Path(os.environ.setdefault(variable, os.path.abspath(name))).mkdir(parents=True, exist_ok=True)
    for name, text in json.loads(os.environ.get(FILES_VARIABLE, "{}")).items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text, encoding="utf-8")
    # The operator's RANK and WORLD_SIZE count pods. Left in place, they would make this process a rank.
    index, count = int(os.environ.pop("RANK")), int(os.environ.pop("WORLD_SIZE"))
    node = Node(index, count, os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    run_job(load_job(json.loads(os.environ[JOB_VARIABLE])), node, vary=sys.argv[1:], push=True)


if __name__ == "__main__":
    try:
        main()
    except Exception as error:
        if (known := explain(error)) is None:
            raise
        console.say(str(known), "red")
        sys.exit(known.exit_status)
