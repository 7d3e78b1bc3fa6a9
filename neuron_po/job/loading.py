"""From a file, a packaged example or a dict, with overrides, to a checked Job with absolute paths."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from neuron_po.errors import Refused
from neuron_po.files import check_version
from neuron_po.job import documents
from neuron_po.job.documents import Document
from neuron_po.job.importers import account, foundry, tool_of
from neuron_po.job.importers.conversion import Conversion, Tool
from neuron_po.job.overrides import OPTIONAL_SECTIONS, Overrides, assignments, flatten
from neuron_po.job.paths import anchor
from neuron_po.job.problems import describe, in_their_words, refuse_unread_format
from neuron_po.job.schema import ADAPTER_LAYOUT, JOB_FORMAT, Job
from neuron_po.job.upgrade import upgrade_job

JobLike = Job | Mapping[str, Any] | str | os.PathLike[str]
Changes = list[tuple[str, Any]]

EXAMPLES = Path(__file__).parents[1] / "examples"
MAX_PROBLEMS = 100


def load_job(source: JobLike, overrides: Overrides | None = ()) -> Job:
    """Read and check a job, or a config of Foundry, TRL, Axolotl or LLaMA-Factory.

    `overrides` are `dotted.key=value` strings, or a dict with dotted or nested keys.
    """
    job, conversion = _load(source, overrides)
    if conversion:
        account.tell(conversion)
    return job


@contextmanager
def in_the_configs_words(source: Any, overrides: Overrides | None) -> Iterator[None]:
    """Around a command. If `source` is another tool's config, a refusal that begins with our key begins with its."""
    try:
        yield
    except Refused as refusal:
        with suppress(Refused, TypeError):
            if conversion := _load(source, overrides)[1]:
                refusal.args = (in_their_words(str(refusal), conversion.sources_of_keys),)
        raise


def convert_job(source: JobLike, overrides: Overrides | None = ()) -> str:
    job, conversion = _load(source, overrides)
    return account.as_yaml(job.given(), conversion)


def dump_job(job: Job) -> str:
    """With every default written out, but for those that a start adapter overrules."""
    overruled = set(ADAPTER_LAYOUT) - job.lora.model_fields_set if job.adapter else set()
    return documents.to_yaml(job.model_dump(mode="json", exclude={"lora": overruled}))


def _load(source: JobLike, overrides: Overrides | None) -> tuple[Job, Conversion | None]:
    document, folder = _read(source)
    changes, conversion = list(assignments(overrides)), None
    if tool := tool_of(document):
        conversion, changes = _convert(tool, document, changes, folder)
        document = conversion.job
        folder = folder if tool.paths_follow_the_file else Path.cwd()

    anchor(document, folder)
    for key, value in changes:
        if not (key in OPTIONAL_SECTIONS and value == {} and document.get(key)):
            documents.assign(document, key, value)
    anchor(document, Path.cwd())
    if isinstance(document.get("format_version"), int):
        check_version(document, "The job", newest=JOB_FORMAT)
        if document["format_version"] == 1:
            document = upgrade_job(document)

    if not conversion:
        refuse_unread_format(document)
    job = _check_converted(document, conversion) if conversion else _check(document)
    foundry.refuse_assets(document)
    if "://" not in job.output_dir:
        job.output_dir = os.path.abspath(job.output_dir)
    return job, conversion


def _read(source: JobLike) -> tuple[Document, Path]:
    """The document, and the folder that its paths start from."""
    if isinstance(source, Job):
        # JSON would hold only the name of a reward function.
        rewards = source.model_dump(include={"reward"}, exclude_unset=True)
        return source.given() | rewards, Path.cwd()
    if isinstance(source, Mapping):
        return documents.plain(source, "the job"), Path.cwd()
    path = _find(os.fspath(source)).absolute()
    document = documents.read(path)
    if path.parent == EXAMPLES and "output_dir" in document:
        document["output_dir"] = os.path.abspath(document["output_dir"])
    return document, path.parent


def _find(name: str) -> Path:
    path = Path(name).expanduser()
    examples = {example.stem: example for example in EXAMPLES.glob("*.yaml")}
    if path.is_file():
        return path
    if name in examples:
        return examples[name]
    raise Refused(f"There is no job file {name}. The packaged examples are {', '.join(sorted(examples))}.")


def _convert(tool: Tool, config: Document, changes: Changes, folder: Path) -> tuple[Conversion, Changes]:
    """Overrides in the tool's own keys change the config first. Those in ours are returned, to change the job."""
    ours = []
    for key, value in changes:
        if tool.claims and (tool.claims(key, value) or key.partition(".")[0] not in Job.model_fields):
            documents.assign(config, key, value)
        else:
            ours.append((key, value))
    conversion = Conversion(tool, config, dict(flatten(dict(ours))), folder)
    conversion.run()
    return conversion, ours


def _check(document: Document) -> Job:
    try:
        return Job.model_validate(document)
    except ValidationError as error:
        raise Refused("\n".join(describe(error, document)[:MAX_PROBLEMS])) from None


def _check_converted(document: Document, conversion: Conversion) -> Job:
    """One message holds all that the conversion refused, and all that is wrong with the job that it made."""
    problems = list(dict.fromkeys(conversion.refusals))
    try:
        job = Job.model_validate(document)
    except ValidationError as error:
        if "type" in document:
            problems += [in_their_words(line, conversion.sources_of_keys) for line in describe(error, document)]
    else:
        if not problems:
            return job
    listed = "".join(f"\n  {problem}" for problem in problems[:MAX_PROBLEMS])
    raise Refused(f"This {conversion.tool.name} cannot be run as it is:{listed}")
