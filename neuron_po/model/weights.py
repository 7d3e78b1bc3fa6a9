"""A Hugging Face checkpoint's safetensors files, read a slice at a time."""

from pathlib import Path

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError
from safetensors import SafetensorError, safe_open

from neuron_po.errors import Refused, first_line
from neuron_po.files import digest_files, read_json

INDEX = "model.safetensors.index.json"


def local_file(source: str, name: str, optional: bool = False, revision: str | None = None) -> Path | None:
    """None if the folder or Hub repo has no such file. Asked for by name, since a mirror may not list a repo."""
    if Path(source).is_absolute():
        return Path(source) / name if (Path(source) / name).is_file() else None
    try:
        return Path(hf_hub_download(source, name, revision=revision))
    except Exception as error:  # the Hub's HTTP client differs between versions
        # Offline, a file that is not in the cache may or may not exist.
        if isinstance(error, EntryNotFoundError) and (optional or not isinstance(error, LocalEntryNotFoundError)):
            return None
        raise Refused(f"model: {name} of {source} cannot be downloaded: {first_line(error)}") from None


class Weights:
    def __init__(self, source: str, prefix: str) -> None:
        self.source, self.prefix = source, prefix + "."
        self.config_file = self._file("config.json")
        self.generation_file = local_file(source, "generation_config.json", optional=True)
        index = local_file(source, INDEX, optional=True)
        names = set(read_json(index)["weight_map"].values()) if index else {"model.safetensors"}
        # The Hub's cache names a folder after its commit, so all shards are those of this index.
        self.files = [self._file(name, index.parent.name if index else None) for name in sorted(names)]
        self.shapes: dict[str, list[int]] = {}
        self._file_of: dict[str, Path] = {}
        for path in self.files:
            try:
                with safe_open(path, "pt") as file:
                    for name in file.keys():  # noqa: SIM118
                        self._file_of[name], self.shapes[name] = path, file.get_slice(name).get_shape()
            except SafetensorError as error:
                raise Refused(f"model: {path} is damaged or cut off ({first_line(error)}).") from None

    def _file(self, name: str, revision: str | None = None) -> Path:
        if path := local_file(self.source, name, revision=revision):
            return path
        raise Refused(f"model: {self.source} has no {name}. Pickled weights (.bin) are never loaded.")

    def stored_name(self, name: str) -> str:
        """Some checkpoints, such as GPT-2's, leave out the base model's prefix."""
        for candidate in (name, name.removeprefix(self.prefix)):
            if candidate in self.shapes:
                return candidate
        raise Refused(f"model: {self.source} has no tensor {name}, which its configuration needs.")

    def shape(self, name: str) -> list[int]:
        return self.shapes[self.stored_name(name)]

    def require(self, shapes: dict[str, list[int]]) -> None:
        for name, shape in shapes.items():
            if self.shape(name) != shape:
                raise Refused(f"model: {name} has shape {self.shape(name)}, and config.json asks for {shape}.")

    def read(self, name: str, dtype: torch.dtype, index: np.ndarray | None = None, dim: int = 0) -> torch.Tensor:
        """The entries `index` along `dim`; zeros where it is -1 or past the end."""
        name = self.stored_name(name)
        shape = list(self.shapes[name])
        index = np.arange(shape[dim]) if index is None else index
        places = np.flatnonzero((index >= 0) & (index < shape[dim]))
        shape[dim] = len(index)
        result = torch.zeros(shape, dtype=dtype)
        breaks = np.flatnonzero((np.diff(places) != 1) | (np.diff(index[places]) != 1)) + 1
        # Opened for each tensor, so that the pages of the mapped file do not pile up.
        with safe_open(self._file_of[name], "pt") as file:
            stored = file.get_slice(name)
            for run in np.split(places, breaks) if len(places) else []:
                wanted = slice(int(index[run[0]]), int(index[run[-1]]) + 1)
                result.narrow(dim, int(run[0]), len(run)).copy_(stored[:, wanted] if dim else stored[wanted])
        return result

    def digest(self) -> str:
        return digest_files(self.files)
