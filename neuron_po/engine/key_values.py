"""The keys and values of the chain in hand, and their gradients. They stay on the device, one buffer for each row."""

import numpy as np
import torch
from torch import Tensor

from neuron_po.backends.eager import Backend
from neuron_po.data.pack.batches import Chain
from neuron_po.engine.programs import EarlierRows, KeyValueGradients


class KeyValues:
    def __init__(self, rows: int, backend: Backend) -> None:
        self.rows, self.backend = rows, backend
        self.buffers: list[Tensor] = []
        self.gradients: list[Tensor] = []

    def _slots(self, row: int) -> list[int]:
        """The buffers that a row is given. A fixed shape takes all but its own; the mask hides the later ones."""
        if row == 0 or self.backend.skips_padding:
            return list(range(row))
        return [slot for slot in range(self.rows) if slot != row]

    def _zeros(self, size: int, dtype: torch.dtype, count: int) -> list[Tensor]:
        # Each is a tensor of its own: one that is passed twice makes another graph.
        return [self.backend.put(torch.zeros(size, dtype=dtype)) for _ in range(count)]

    def _needed(self, row: int) -> int:
        return row + 1 if self.backend.skips_padding else self.rows

    def keep(self, row: int, key_values: Tensor) -> None:
        self.buffers[row : row + 1] = [key_values]
        self.buffers += self._zeros(len(key_values), key_values.dtype, self._needed(row) - len(self.buffers))

    def zeros_like(self) -> "KeyValues":
        other = KeyValues(self.rows, self.backend)
        other.buffers = self._zeros(len(self.buffers[0]), self.buffers[0].dtype, len(self.buffers))
        return other

    def before(self, chain: Chain, row: int) -> EarlierRows:
        slots, unseen = self._slots(row), np.full_like(chain.batches[0].tokens, -1)
        tokens = [chain.batches[slot].tokens if slot < row else unseen for slot in slots]
        return EarlierRows([self.backend.put(torch.tensor(one)) for one in tokens], [self.buffers[n] for n in slots])

    def gradients_after(self, chain: Chain, row: int) -> KeyValueGradients:
        self.gradients += self._zeros(len(self.buffers[0]), torch.float32, self._needed(row) - len(self.gradients))
        valid = self.backend.put(torch.tensor([float(row + 1 < len(chain.batches))]))
        return KeyValueGradients(self.gradients[row], [self.gradients[slot] for slot in self._slots(row)], valid)

    def keep_gradients(self, row: int, gradients: list[Tensor]) -> None:
        for slot, gradient in zip(self._slots(row), gradients, strict=True):
            self.gradients[slot] = gradient
