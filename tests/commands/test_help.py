import re

import neuron_po
from tests.support import tiny
from tests.support.processes import cli


def test_a_command_on_a_run_takes_the_override_that_its_help_shows(job, tmp_path):
    neuron_po.train(job())
    pairs = tiny.write_rows(tmp_path / "pairs.jsonl", tiny.rows(count=2))
    flags = {
        "score": ["--output", "scores.jsonl"],
        "generate": ["--prompts", pairs, "--output", "answers.jsonl", "--max-new-tokens", 2],
        "export": [],
    }
    for command, own in flags.items():
        (override,) = re.findall(r"Such\s+as\s+(\S+=\S+)\.", cli(command, "--help").out)
        cli(command, "run", override, *own)
