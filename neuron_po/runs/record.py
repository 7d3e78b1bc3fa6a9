"""run.json: what a run is a run of, and what it settled when it began."""

import uuid
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from neuron_po.errors import Refused
from neuron_po.files import check_version, read_json, write_json
from neuron_po.planning.setup import RunConstants
from neuron_po.runs import migrate
from neuron_po.runs.folder import RUN

RUN_FORMAT = 2

Identity = dict[str, Any]
"""Dotted job keys with their values, and digests of the inputs."""


@dataclass
class RunRecord:
    kept: RunConstants
    identity: Identity
    chats: bool
    """Whether it was trained on conversations, written with the chat template."""
    inputs: Identity = field(default_factory=dict)
    """What its examples were made from: digests of the sources and the tokenizer, and the keys that name columns."""
    examples: str | None = None
    """Their digest. None where the run keeps none."""
    finished: bool = False
    added_tokens: list[int] = field(default_factory=list)
    """The ids that the job added to the model's tokenizer."""
    left_out: list[str] = field(default_factory=list)
    """The keys that the job did not give."""
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    """What trackers know the run by."""
    format_1: migrate.Format1 | None = None

    @classmethod
    def read(cls, folder: Path) -> "RunRecord | None":
        if not (folder / RUN).is_file():
            return None
        try:
            stored = read_json(folder / RUN)
            check_version(stored, folder / RUN, RUN_FORMAT)
            record = cls.from_dict(migrate.upgrade_record(stored, folder))
            if not {"model", "adapter"} <= record.identity.keys():
                raise ValueError("the identity lacks its digests")
        except Refused:
            raise
        except (ValueError, KeyError, TypeError):
            raise Refused(f"{folder / RUN} is damaged. Restore it, or start again with --overwrite.") from None
        return record

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "RunRecord":
        return TypeAdapter(cls).validate_python(stored)

    def write(self, folder: Path) -> None:
        fields = {name: value for name, value in asdict(self).items() if name != "format_1"}
        write_json(folder / RUN, {"format_version": RUN_FORMAT, **fields})
