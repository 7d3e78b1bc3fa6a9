"""run.json: what a run is a run of, and what it settled when it began."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from neuron_po.errors import Refused
from neuron_po.files import FORMAT_VERSION, check_version, read_json, write_json
from neuron_po.planning.setup import RunConstants
from neuron_po.runs.folder import RUN

Identity = dict[str, Any]
"""Dotted job keys with their values, and digests of the inputs."""


@dataclass
class RunRecord:
    kept: RunConstants
    identity: Identity
    finished: bool = False
    added_tokens: list[int] | None = None
    """The ids that the job added to the model's tokenizer. The first release did not record them."""
    loss_source: str | None = None
    """A digest of the code of a user's own loss."""

    @property
    def is_of_first_release(self) -> bool:
        return self.added_tokens is None

    @classmethod
    def read(cls, folder: Path) -> "RunRecord | None":
        if not (folder / RUN).is_file():
            return None
        try:
            stored = read_json(folder / RUN)
            check_version(stored, folder / RUN)
            stored["kept"] = dict.fromkeys(("row", "max_example_tokens"), stored["kept"].get("row")) | stored["kept"]
            record = cls.from_dict(stored)
            if not {"model", "adapter", "dataset.train"} <= record.identity.keys():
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
        write_json(folder / RUN, {"format_version": FORMAT_VERSION, **asdict(self)})
