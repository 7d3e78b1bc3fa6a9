"""The run's own copy of the tokenizer and template that it trained with. Later edits to the originals miss it."""

from dataclasses import replace
from pathlib import Path

from neuron_po.data.tokenize.renderer import Renderer, load_renderer
from neuron_po.errors import Refused
from neuron_po.files import digest_files, digest_json, files_under, read_json
from neuron_po.job import Job
from neuron_po.model.describe.config import local_file
from neuron_po.model.describe.peft_files import adapter_folder, tokenizer_source, trained_tokens
from neuron_po.runs import migrate
from neuron_po.runs.folder import ADAPTER, GENERATION_CONFIG, MERGED, START_TOKENIZER, RunFolder
from neuron_po.runs.record import RunRecord

TEMPLATE = "chat_template.jinja"
_ORIGINALS = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *(TEMPLATE, "chat_template.json"),
)


def find(folder: RunFolder) -> Path | None:
    """A run that has no start_tokenizer/ still has a copy in each export."""
    for name in (START_TOKENIZER, ADAPTER, MERGED):
        if (folder.path / name / "tokenizer_config.json").is_file():
            if name == START_TOKENIZER:
                _require_whole(folder)
            return folder.path / name
    return None


def _require_whole(folder: RunFolder) -> None:
    listed = [name for name in folder.ledger() if name.startswith(f"{START_TOKENIZER}/")]
    missing = [name for name in listed if not (folder.path / name).is_file()]
    if faulty := missing or folder.changed(listed):
        raise Refused(
            f"{folder.path / faulty[0]} is not what the run trained with: it is changed, damaged or missing. "
            f"Restore it, or remove {folder.path / START_TOKENIZER}."
        )


def files(folder: RunFolder) -> dict[Path, Path]:
    """What each export holds of the tokenizer: from its name there, to the run's copy."""
    copy = find(folder)
    if copy is None or copy.name != START_TOKENIZER:
        return {}
    return {path.relative_to(copy): path for path in files_under(copy)}


def digests_of_originals(job: Job) -> dict[str, str]:
    """Of the files that the job, which names local ones, takes its tokenizer and template from."""
    template = job.dataset.chat_template
    if Path(template).is_absolute():
        template = digest_json(Path(template).read_text("utf-8-sig", "replace"))
    source = tokenizer_source(job.model, adapter_folder(job.adapter) if job.adapter else None)
    paths = (local_file(source, name, optional=True) for name in _ORIGINALS)
    return {"dataset.chat_template": template, "tokenizer": digest_files(filter(None, paths))}


def load(copy: Path, job: Job, record: RunRecord, adapter: Path) -> Renderer:
    """`adapter` is a folder that the run saved its adapter in, which lists the tokens that it trained."""
    # The copy holds the template and the added tokens already.
    template = job.dataset.chat_template if job.dataset.chat_template in ("auto", "none") else "model"
    renderer = load_renderer(_with_template(job, template), str(copy), record.kept.date)

    def model_size() -> int:
        source = tokenizer_source(job.model, Path(job.adapter) if job.adapter else None)
        return len(load_renderer(_with_template(job, "none"), source, record.kept.date).tokenizer)

    added = migrate.added_tokens(record.format_1, record.added_tokens, model_size, len(renderer.tokenizer))
    trained = trained_tokens(adapter)
    stop_ids = dict.fromkeys([*renderer.stop_ids, *_stop_ids(copy)])
    return replace(renderer, added=added, trained=trained, stop_ids=list(stop_ids))


def _with_template(job: Job, template: str) -> Job:
    dataset = job.dataset.model_copy(update={"chat_template": template})
    return job.model_copy(update={"dataset": dataset, "lora": job.lora.model_copy(update={"trainable_tokens": "auto"})})


def _stop_ids(copy: Path) -> list[int]:
    """Those of the model's own tokenizer too, which a named template replaces."""
    try:
        return list(read_json(copy / GENERATION_CONFIG)["eos_token_id"])
    except (OSError, ValueError, KeyError, TypeError):
        return []
