"""The adapter folded into its base model's weights, written a file at a time under the checkpoint's own names."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
import xxhash
from safetensors.torch import save_file
from torch import Tensor

from neuron_po.data.tokenize.renderer import Renderer
from neuron_po.exporting.files import exported_vocabulary, save_config, save_tokenizer
from neuron_po.files import write_json
from neuron_po.job import Job
from neuron_po.model.describe.model_spec import REWARD_HEAD, ModelSpec
from neuron_po.model.describe.peft_files import STORED_HEADS
from neuron_po.model.weights.adapted import MergedWeights
from neuron_po.model.weights.adapter import unflatten
from neuron_po.model.weights.conversion import Conversion
from neuron_po.model.weights.files import INDEX, ONE_FILE
from neuron_po.model.weights.weights import Weights

FILE_BYTES = 2 * 2**30
Named = Iterator[tuple[str, Tensor]]


def save_merged(
    model_spec: ModelSpec, renderer: Renderer, weights: Weights, flat: Tensor, precision: str, folder: Path
) -> None:
    merge = Merge(model_spec, weights, flat, getattr(torch, precision), exported_vocabulary(model_spec, renderer))
    _write_files(merge.as_stored(), folder)
    save_config(model_spec, renderer, weights, precision, folder)
    save_tokenizer(model_spec, renderer, weights, folder)


def merged_dtype(job: Job, model_spec: ModelSpec, weights: Weights) -> str:
    if job.merged_dtype != "auto":
        return job.merged_dtype
    # The embedding is never quantized, and config.json may name another dtype than the files have.
    dtype = weights.tensor(f"{model_spec.embedding}.weight").dtype
    return {torch.bfloat16: "bfloat16", torch.float16: "float16"}.get(dtype, "float32")


def round_stochastically(values: Tensor, seed: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """float32 to 16 bits, up or down with the odds that keep the mean. What `dtype` holds exactly stays.

    Rounding to the nearest would undo every update smaller than half a step of bfloat16, which most are.
    """
    nearest = values.to(dtype)
    error = values - nearest
    other = torch.nextafter(nearest, torch.full_like(nearest, torch.inf).copysign_(error))
    odds = error.div_(other - nearest)
    return torch.where(torch.rand(values.shape, generator=torch.Generator().manual_seed(seed)) < odds, other, nearest)


class Merge:
    def __init__(
        self, model_spec: ModelSpec, weights: Weights, flat: Tensor, dtype: torch.dtype, vocabulary: int
    ) -> None:
        self.model_spec, self.weights, self.dtype, self.vocabulary = model_spec, weights, dtype, vocabulary
        self.adapter = unflatten(model_spec.trainable(), flat)
        self.merged = MergedWeights(model_spec, weights, self.adapter)
        self.tables = [f"{table}.weight" for table in model_spec.merged_tables]

    def tensor(self, name: str) -> Tensor:
        model_spec = self.model_spec
        if self.merged.is_changed(name):
            return self._rounded(self.merged.tensor(name, self.dtype, self.vocabulary), name)
        if name.rpartition(".")[0] in (model_spec.embedding, model_spec.head):
            return self.weights.read(name, self.dtype, np.arange(self.vocabulary))
        return self.weights.read(name, self.dtype) if name in self.weights.parameters else self.weights.tensor(name)

    def _rounded(self, trained: Tensor, name: str) -> Tensor:
        if self.dtype == torch.float32:
            return trained
        # Seeded by the name, so that exporting twice gives the same bytes.
        return round_stochastically(trained, xxhash.xxh32_intdigest(name.encode()), self.dtype)

    def as_stored(self) -> Named:
        """All that the checkpoint holds, a wrapper's other towers included, so that it loads as the base does."""
        for conversion in self.weights.conversions:
            if not any(map(self._is_replaced, conversion.shapes)):
                yield from self._converted_back(conversion)
        for name in self.tables:
            if name not in self.weights.shapes:
                yield name, self.tensor(name)
        if self.model_spec.reward:
            yield "score.weight", self.adapter[REWARD_HEAD].to(self.dtype, copy=True)

    def _is_replaced(self, name: str) -> bool:
        """A copy of the embedding, a classifier's head, or the language head of a reward model."""
        model_spec = self.model_spec
        is_copy = name not in self.tables and name in self.weights.sharing(self.tables[0])
        is_language_head = name.rpartition(".")[0] == model_spec.head
        return is_copy or name.partition(".")[0] in STORED_HEADS or (model_spec.reward and is_language_head)

    def _converted_back(self, conversion: Conversion) -> Named:
        checkpoint = self.weights.checkpoint
        # Beside a head, transformers 4 cannot load a base model's names that lack their prefix.
        lacks_prefix = list(conversion.shapes) == [f"{self.model_spec.prefix}.{conversion.stored[0]}"]
        # A wrapper's other towers only look so: transformers renames them itself.
        if (lacks_prefix and not self.model_spec.tower) or not conversion.stock:
            yield from ((name, self.tensor(name)) for name in conversion.shapes)
        elif conversion.rearrange and not any(map(self.merged.is_changed, conversion.shapes)):
            yield from ((name, checkpoint.tensor(name).to(self.dtype)) for name in conversion.stored)
        else:
            merged = {name: self.tensor(name) for name in conversion.shapes}
            yield from conversion.store(merged, checkpoint.shapes).items()


def _write_files(tensors: Named, folder: Path) -> None:
    files: list[list[str]] = []
    total = 0
    for group in _grouped(tensors):
        save_file(group, folder / str(len(files)), {"format": "pt"})
        files.append(list(group))
        total += sum(tensor.nbytes for tensor in group.values())
        group.clear()
    names = [f"model-{place + 1:05}-of-{len(files):05}.safetensors" for place in range(len(files))]
    for place, name in enumerate(names if len(files) > 1 else [ONE_FILE]):
        (folder / str(place)).rename(folder / name)
    if len(files) > 1:
        weight_map = {tensor: name for name, held in zip(names, files, strict=True) for tensor in held}
        write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": weight_map})


def _grouped(tensors: Named) -> Iterator[dict[str, Tensor]]:
    group: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        if group and size + tensor.nbytes > FILE_BYTES:
            yield group
            group, size = {}, 0
        group[name] = tensor.contiguous()
        size += tensor.nbytes
    yield group
