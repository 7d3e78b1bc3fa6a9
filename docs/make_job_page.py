"""Print docs/job.md, from the job's schema. `make docs` runs it."""

import json
import re

from neuron_po.job.data import Source
from neuron_po.job.documents import MAX_BYTES, MAX_DEPTH, MAX_VALUES
from neuron_po.job.keys import job_keys

INTRODUCTION = f"""\
# The job file

<!-- Made by `make docs`, from the schema. -->

A job is a YAML or JSON file, [another tool's config](from-trl.md), or a packaged example such as `demo`.
Only `type`, `model` and `dataset.train` are required. Defaults are in brackets.

- Overrides follow the job as dotted keys with YAML values: `train.learning_rate=5e-5 shape=[1,512]`.
  `dataset.system` is taken as typed.
- Paths in a file start from that file; paths in overrides, from the working directory.
- An unknown key is refused. One that would do nothing is refused or named.
- Exit status: 0 done; 1 failed or stopped; 2 refused.
- `neuron-po schema` prints a JSON Schema for editors.
- Limits: {MAX_BYTES // 1024} KiB, {MAX_DEPTH} levels of nesting, {MAX_VALUES:,} values."""
SECTIONS = ("dataset", "loss", "lora", "train", "rollout")


def show(title, fields):
    print(f"\n## {title}\n")
    for key, field in fields.items():
        default = None if field.is_required() else field.get_default(call_default_factory=True)
        shown = "" if default in (None, "", [], {}) else f" [{json.dumps(default).strip(chr(34))}]"
        meaning = re.sub(r"docs/([\w-]+\.md)", r"[\1](\1)", field.description)
        print(f"- `{key}`{shown.replace('[[', '[').replace(']]', ']')}: {meaning}")


print(INTRODUCTION)
keys = job_keys()
show("Top level", {key: field for key, field in keys.items() if key.partition(".")[0] not in SECTIONS})
for section in SECTIONS:
    show(f"`{section}`", {key.partition(".")[2]: field for key, field in keys.items() if key.startswith(f"{section}.")})
    if section == "dataset":
        show("A source in `dataset.train` or `dataset.eval`", Source.model_fields)
