"""What a model's or an adapter's folder holds is used, or the job is refused by its name."""

import filecmp
import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import transformers

from neuron_po.errors import Refused
from neuron_po.model.describe.config import local_file
from neuron_po.model.describe.peft_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, EXTRA_WEIGHT_FILES, VALUE_HEAD_FILES

_MOST_PATTERNS = 4


def not_ignored(names: Iterable[str], ignored: Sequence[str]) -> list[str]:
    return [name for name in names if not any(fnmatchcase(name, pattern) for pattern in ignored)]


def ignoring(names: Iterable[str], ignored: Sequence[str]) -> str:
    """The override that lets these go unused too."""
    patterns = sorted({re.sub(r"(?<=\.)\d+(?=\.)", "*", name) for name in names})
    if len(patterns) > _MOST_PATTERNS:
        patterns = sorted({f"*.{name.rpartition('.')[2]}" if "." in name else name for name in patterns})
    quoted = ",".join(f'"{pattern}"' for pattern in (*ignored, *patterns))
    return f"'ignore_files=[{quoted}]'"


def require_files_used(source: str, config: Any, adapter: Path | None, reward: bool, ignored: Sequence[str]) -> None:
    def held(folder: str | Path, *names: str) -> Path | None:
        paths = (local_file(str(folder), name, optional=True) for name in not_ignored(names, ignored))
        return next(filter(None, paths), None)

    if held(source, ADAPTER_CONFIG) and not (adapter and _is_beside(adapter, source)):
        raise Refused(
            f"model: {source} also holds an adapter ({ADAPTER_CONFIG}), which transformers would load with it. To "
            f"continue that adapter, set adapter={source}. To leave it out, set {ignoring([ADAPTER_CONFIG], ignored)}."
        )
    if code := not_ignored(_own_code(config), ignored):
        raise Refused(
            f"model: {source} is a {config.architectures[0]}, which only its own {code[0]} defines, and a model's code "
            f"is never run. To run it as transformers' {config.model_type}, set {ignoring(code, ignored)}."
        )
    # Only a reward model has a use for a value head.
    value_head = VALUE_HEAD_FILES if reward else ()
    unread = [("model", source, value_head), ("adapter", adapter, (*value_head, *EXTRA_WEIGHT_FILES))]
    for key, folder, names in unread:
        if folder and (path := held(Path(folder).resolve() if key == "adapter" else folder, *names)):
            raise Refused(
                f"{key}: {folder} holds trained weights in {path.name}, which only the tool that wrote it reads. "
                f"Merge them with that tool or, to go on without them, set {ignoring([path.name], ignored)}."
            )


def _is_beside(adapter: Path, source: str) -> bool:
    """By contents, since a run keeps a copy of its start adapter."""
    weights = local_file(source, ADAPTER_WEIGHTS, optional=True)
    return weights is not None and filecmp.cmp(weights, adapter / ADAPTER_WEIGHTS, shallow=False)


def _own_code(config: Any) -> list[str]:
    """The files that define the checkpoint's class, if transformers has none of that name."""
    references = [value for value in (getattr(config, "auto_map", None) or {}).values() if isinstance(value, str)]
    classes = [reference.rpartition("--")[2].rpartition(".") for reference in references]
    own = [(module, name) for module, _, name in classes if name in (config.architectures or ())]
    return sorted({f"{module}.py" for module, name in own if not hasattr(transformers, name)})
