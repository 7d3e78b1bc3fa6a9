"""A checkpoint's tensors under the names, and in the layout, that the installed transformers gives its model."""

import functools
import re
from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from neuron_po.errors import Refused
from neuron_po.files import digest_files
from neuron_po.model.describe.config import load_config, stored_settings
from neuron_po.model.describe.config_compat import TIED
from neuron_po.model.describe.families import text_config
from neuron_po.model.describe.hf_model import skeleton
from neuron_po.model.describe.peft_files import STORED_HEADS
from neuron_po.model.describe.quantization import Quantization
from neuron_po.model.weights.codes import Coded, to_int8, to_nf4
from neuron_po.model.weights.conversion import Tensors, conversions
from neuron_po.model.weights.files import INDEX, ONE_FILE, Checkpoint, take

# Older checkpoints hold buffers that transformers now computes.
_OLD_BUFFERS = (r"\.inv_freq$", r"\.position_ids$", r"\.(attn|attention)\.(masked_)?bias$")


class Weights:
    def __init__(self, source: str) -> None:
        self.source, self.settings = source, stored_settings(source)
        if (named := self.settings.get("transformers_weights")) not in (None, ONE_FILE, INDEX):
            raise Refused(
                f"model: config.json of {source} names {named} under transformers_weights. "
                f"Rename that file to {ONE_FILE} or {INDEX}, and remove the key."
            )
        self.checkpoint = Checkpoint(source)
        model = skeleton(load_config(source))
        self.conversions = conversions(model, self.checkpoint.shapes)
        self.shapes = {name: shape for made in self.conversions for name, shape in made.shapes.items()}
        self.parameters = {name for name, _ in model.named_parameters(remove_duplicate=False)}
        names = {module: f"{name}.weight" for name, module in model.named_modules()}
        self._embedding, self._head = names[model.get_input_embeddings()], names[model.get_output_embeddings()]
        self._ties_head = any(getattr(part, TIED, False) for part in (model.config, text_config(model.config)))
        self._ties = self._tied_names(model)
        self.unused = self._unused_tensors(model)
        self._conversion_of = {name: number for number, made in enumerate(self.conversions) for name in made.shapes}
        # A layer's experts may come out of two stored tensors in turn.
        self._split = functools.lru_cache(2)(self._converted)

    def _tied_names(self, model: Any) -> list[list[str]]:
        """The groups of names that stand for one tensor. A checkpoint may hold it under any of them."""
        groups = defaultdict(list)
        for name, parameter in model.named_parameters(remove_duplicate=False):
            groups[parameter].append(name)
        if self.settings.get(TIED) and not self._ties_head:
            # To 4.57 a T5 v1.1 is never tied. transformers 5 may have saved it so.
            groups[model.get_input_embeddings().weight].append(self._head)
        return [names for names in groups.values() if len(names) > 1]

    def _unused_tensors(self, model: Any) -> list[str]:
        """A classifier's head is left to the reward model, which may want it."""
        known = {*model.state_dict(), *(name for name, _ in model.named_buffers())}
        expected = "|".join([*_OLD_BUFFERS, *(model._keys_to_ignore_on_load_unexpected or ())])
        names = sorted(self.shapes.keys() - known)
        return [name for name in names if not re.search(expected, name) and name.partition(".")[0] not in STORED_HEADS]

    def sharing(self, name: str) -> list[str]:
        """All the model's names for one tensor, this one first."""
        return [name, *(other for names in self._ties if name in names for other in names if other != name)]

    def _present(self, name: str) -> str:
        for candidate in self.sharing(name):
            if candidate in self.shapes:
                return candidate
        raise Refused(f"model: {self.source} has no tensor {name}, which its configuration needs.")

    def shape(self, name: str) -> list[int]:
        return self.shapes[self._present(name)]

    def require(self, shapes: dict[str, list[int]]) -> None:
        for name, shape in shapes.items():
            if self.shape(name) != shape:
                raise Refused(f"model: {name} has shape {self.shape(name)}, and config.json asks for {shape}.")
        leaves_out_head = self._ties_head and self._head in self.shapes and self._head not in shapes
        if leaves_out_head and not torch.equal(self.tensor(self._head), self.tensor(self._embedding)):
            raise Refused(
                f"model: {self.source} has a {self._head} of its own, and config.json ties it to the embedding. "
                "transformers 4 and 5 read that differently. Set tie_word_embeddings to false there."
            )

    def _converted(self, number: int) -> Tensors:
        return self.conversions[number].load(self.checkpoint.tensor)

    def tensor(self, name: str) -> Tensor:
        """Whole, in the precision that it was saved in. Not to be changed in place."""
        name = self._present(name)
        number = self._conversion_of[name]
        return (self._split if len(self.conversions[number].shapes) > 1 else self._converted)(number)[name]

    def read(self, name: str, dtype: torch.dtype, index: np.ndarray | None = None, dim: int = 0) -> Tensor:
        """The entries `index` along `dim`; zeros where it is -1 or past the end."""
        if index is None:
            return self.tensor(name).to(dtype, copy=True)
        conversion = self.conversions[self._conversion_of[self._present(name)]]
        if conversion.rearrange:
            return take(self.tensor(name), dtype, index, dim)
        return self.checkpoint.read(conversion.stored[0], dtype, index, dim)

    def coded(self, name: str, quantization: Quantization) -> Coded:
        if quantization.saved:
            return replace(self._saved_codes(name), dtype=quantization.dtype)
        weight = self.tensor(name).t() if name in quantization.transposed else self.tensor(name)
        return to_int8(weight) if quantization.kind == "int8" else to_nf4(weight)

    def dequantized(self, name: str, quantization: Quantization) -> Tensor:
        """The weight that is trained against, in the stock model's layout."""
        weight = self.coded(name, quantization).dequantized()
        return weight.t().contiguous() if name in quantization.transposed else weight

    def _saved_codes(self, name: str) -> Coded:
        name = self._present(name)
        conversion = self.conversions[self._conversion_of[name]]
        if not all(map(self.checkpoint.is_coded, conversion.stored)):
            raise Refused(
                f"model: {self.source} holds {name} in full, and its config.json says that it is quantized. "
                "List its layer there under llm_int8_skip_modules."
            )
        parts = {stored: self.checkpoint.coded(stored) for stored in conversion.stored}
        codes = conversion.load(lambda stored: parts[stored].codes)[name]
        scales = conversion.load(lambda stored: parts[stored].scales)[name]
        return Coded(codes, scales, parts[conversion.stored[0]].levels)

    def digest(self) -> str:
        return digest_files(self.checkpoint.files)
