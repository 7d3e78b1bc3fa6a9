"""A model's safetensors files, under the names that they hold. Tensors that were saved quantized are dequantized."""

import re
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from neuron_po import console
from neuron_po.errors import Refused, first_line
from neuron_po.files import read_json
from neuron_po.model.describe.config import local_file
from neuron_po.model.weights.codes import Coded, Saved4Bit, dequantize_mxfp4

ONE_FILE, INDEX = "model.safetensors", "model.safetensors.index.json"
_4BIT_STATE = re.compile(r"(.+)\.quant_state\.bitsandbytes__\w+")
_BESIDE_4BIT = ("absmax", "quant_map", "nested_absmax", "nested_quant_map")


class Checkpoint:
    def __init__(self, source: str) -> None:
        self.source, self.files = source, _weight_files(source)
        self.shapes: dict[str, list[int]] = {}
        """A quantized tensor has its dequantized shape here, and its scales are not listed."""
        self._file_of: dict[str, Path] = {}
        for path in self.files:
            try:
                with safe_open(path, "pt") as file:
                    for name in file.keys():  # noqa: SIM118
                        self._file_of[name], self.shapes[name] = path, file.get_slice(name).get_shape()
            except SafetensorError as error:
                raise Refused(f"model: {path} is damaged or cut off ({first_line(error)}).") from None
        self._in_4bit: dict[str, Saved4Bit] = {}
        self._in_int8: set[str] = set()
        self._in_mxfp4: set[str] = set()
        for name in self._file_of:
            self._note_quantized(name)

    def _note_quantized(self, name: str) -> None:
        parts = []
        if match := _4BIT_STATE.fullmatch(name):
            weight = match[1]
            self._in_4bit[weight] = Saved4Bit.parse(weight, self._raw(name))
            self.shapes[weight] = self._in_4bit[weight].shape
            parts = [name, *(f"{weight}.{part}" for part in _BESIDE_4BIT)]
        elif name.endswith(".SCB"):
            module = name.removesuffix(".SCB")
            self._in_int8.add(f"{module}.weight")
            parts = [name, f"{module}.weight_format"]
        elif name.endswith("_blocks") and f"{(weight := name.removesuffix('_blocks'))}_scales" in self._file_of:
            experts, outputs, groups, pairs = self.shapes[name]
            self._in_mxfp4.add(weight)
            self.shapes[weight] = [experts, groups * pairs * 2, outputs]
            parts = [name, f"{weight}_scales"]
        for part in parts:
            self.shapes.pop(part, None)

    def _raw(self, name: str) -> Tensor:
        if name not in self._file_of:
            raise Refused(f"model: {self.source} has no tensor {name}, which its quantized weights need.")
        # Opened for each tensor, so that the pages of the mapped file do not pile up.
        with safe_open(self._file_of[name], "pt") as file:
            return file.get_tensor(name)

    def is_coded(self, name: str) -> bool:
        """Whether bitsandbytes quantized it."""
        return name in self._in_4bit or name in self._in_int8

    def coded(self, name: str) -> Coded:
        if name in self._in_4bit:
            return self._in_4bit[name].coded(name, self._raw)
        return Coded(self._raw(name), self._raw(name.removesuffix("weight") + "SCB").float()[:, None], None)

    def tensor(self, name: str) -> Tensor:
        if name in self._in_mxfp4:
            return dequantize_mxfp4(self._raw(f"{name}_blocks"), self._raw(f"{name}_scales"))
        return self.coded(name).dequantized() if self.is_coded(name) else self._raw(name)

    def read(self, name: str, dtype: torch.dtype, index: np.ndarray, dim: int) -> Tensor:
        """As `take`. Of a plain tensor only those entries are read."""
        if self.is_coded(name) or name in self._in_mxfp4:
            return take(self.tensor(name), dtype, index, dim)
        with safe_open(self._file_of[name], "pt") as file:
            return _copy_runs(file.get_slice(name), self.shapes[name], dtype, index, dim)


def take(tensor: Tensor, dtype: torch.dtype, index: np.ndarray, dim: int) -> Tensor:
    """The entries `index` along `dim`; zeros where it is -1 or past the end."""
    return _copy_runs(tensor, list(tensor.shape), dtype, index, dim)


def _copy_runs(stored: Tensor, shape: list[int], dtype: torch.dtype, index: np.ndarray, dim: int) -> Tensor:
    dim %= len(shape)
    result = torch.zeros([*shape[:dim], len(index), *shape[dim + 1 :]], dtype=dtype)
    present = np.flatnonzero((index >= 0) & (index < shape[dim]))
    breaks = np.flatnonzero((np.diff(present) != 1) | (np.diff(index[present]) != 1)) + 1
    for run in np.split(present, breaks) if len(present) else []:
        wanted = (slice(None),) * dim + (slice(int(index[run[0]]), int(index[run[-1]]) + 1),)
        result.narrow(dim, int(run[0]), len(run)).copy_(stored[wanted])
    return result


def _weight_files(source: str) -> list[Path]:
    """The files that transformers would read."""
    index = local_file(source, INDEX, optional=True)
    if index is None:
        return [_required_file(source, ONE_FILE)]
    # The Hub's cache names a folder after its commit, so all files are those of this index.
    revision = index.parent.name
    if one_file := local_file(source, ONE_FILE, optional=True, revision=revision):
        console.warn(f"model: {source} has both {ONE_FILE} and {INDEX}. As in transformers, the index is not used.")
        return [one_file]
    try:
        names = sorted(set(read_json(index)["weight_map"].values()))
    except (ValueError, KeyError, TypeError, AttributeError):
        raise Refused(f"model: {index} is damaged: it does not list the files of the weights.") from None
    return [_required_file(source, name, revision) for name in names]


def _required_file(source: str, name: str, revision: str | None = None) -> Path:
    if path := local_file(source, name, revision=revision):
        return path
    raise Refused(f"model: {source} has no {name}. Pickled weights (.bin) are never loaded.")
