"""Draw a token from a whole, sharded vocabulary, with no sort, no argmax and no randomness on the device.

The host gives a uniform number u. The token is the first at which the cumulative probability passes u: first its block
is found, then its place in the block. A cumulative sum is a product with a triangle of ones.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from neuron_po.backends.eager import Backend
from neuron_po.model.network.masks import HIDDEN

BLOCK = 256
# Top-p's threshold is sought among logits this far below the largest, and found to about 2e-6.
TOP_P_RANGE, BISECTIONS = 32.0, 24
# Lower temperatures draw as this one does, and would overflow.
LEAST_TEMPERATURE = 1e-6
_KEEP_ALL = -1e30


class DrawSettings(NamedTuple):
    """Floats on the host, and tensors of shape [1] on the device."""

    inverse_temperature: Any
    top_p: Any
    least_threshold: Any
    most_threshold: Any
    """A token is kept if its tempered logit, less the largest, reaches a threshold between these two."""

    @classmethod
    def of(cls, temperature: float, top_p: float) -> "DrawSettings":
        if temperature == 0:
            return cls(1.0, 1.0, 0.0, 0.0)
        return cls(1 / max(temperature, LEAST_TEMPERATURE), top_p, _KEEP_ALL, 0.0 if top_p < 1 else _KEEP_ALL)


class Drawn(NamedTuple):
    ids: Tensor
    values: Tensor
    """[slots, 2]: the model's own log-probability of the token, and the entropy at the temperature."""


class TokenDrawer:
    def __init__(self, columns: int, backend: Backend) -> None:
        """`columns` is the size of each rank's stretch of the vocabulary."""
        ranks, self.backend, self.padding = backend.mesh.tensor_size, backend, -columns % BLOCK
        first_ids = (torch.arange(ranks)[:, None] * columns + torch.arange(0, columns, BLOCK)).flatten()
        self.first_ids = backend.put(first_ids.float())
        """[all ranks' blocks]"""
        self.own_rank = backend.put(torch.eye(ranks)[backend.mesh.tensor_rank, :, None].clone())
        """[ranks, 1]: one-hot."""
        sizes = {len(first_ids), BLOCK}
        self.triangles = {size: backend.put(torch.ones(size, size).triu()) for size in sizes}
        self.places = {size: backend.put(torch.arange(size).float()) for size in sizes}

    def __call__(self, logits: Tensor, uniform: Tensor, numbers: Tensor, seeks_threshold: bool) -> Drawn:
        """`logits` is [slots, columns], `uniform` [slots], and `numbers` the `DrawSettings`."""
        settings = DrawSettings(*numbers.split(1))
        logits = torch.nn.functional.pad(logits, (0, self.padding), value=HIDDEN)
        logits = logits - self.backend.all_reduce(logits.amax(1, keepdim=True), "tensor", "max")
        tempered = logits * settings.inverse_temperature
        masses = tempered.exp()
        sums = torch.stack([logits.exp().sum(1), masses.sum(1), (masses * tempered).sum(1)], 1)
        plain_total, total, moment = self._sum(sums).split(1, 1)
        threshold = settings.least_threshold
        if seeks_threshold:
            threshold = torch.maximum(threshold, self._top_p_threshold(tempered, masses, settings.top_p * total))
            threshold = torch.minimum(threshold, settings.most_threshold)

        own_blocks = (masses * (tempered >= threshold)).view(len(logits), -1, BLOCK).sum(2)
        blocks = self._sum((own_blocks[:, None] * self.own_rank).flatten(1))
        target = uniform[:, None] * blocks.sum(1, keepdim=True)
        block, before = self._first_past(blocks, target)

        own_block = (block.view(len(logits), len(self.own_rank), -1) * self.own_rank).sum(1, keepdim=True)
        in_block = self._sum((own_block @ logits.view(len(logits), -1, BLOCK))[:, 0])  # [slots, BLOCK]
        tempered = in_block * settings.inverse_temperature
        token, _ = self._first_past(tempered.exp() * (tempered >= threshold), target - before)

        ids = (block * self.first_ids).sum(1) + (token * self.places[BLOCK]).sum(1)
        logp = (token * in_block).sum(1, keepdim=True) - plain_total.log()
        return Drawn(ids.long(), torch.cat([logp, total.log() - moment / total], 1))

    def _sum(self, tensor: Tensor) -> Tensor:
        return self.backend.all_reduce(tensor, "tensor")

    def _top_p_threshold(self, tempered: Tensor, masses: Tensor, wanted: Tensor) -> Tensor:
        """[slots, 1]: the highest threshold that keeps the `wanted` mass, by bisection."""
        low, width = torch.full_like(wanted, -TOP_P_RANGE), TOP_P_RANGE
        for _ in range(BISECTIONS):
            width /= 2
            kept = self._sum((masses * (tempered >= low + width)).sum(1, keepdim=True))
            low = torch.where(kept >= wanted, low + width, low)
        return low

    def _first_past(self, masses: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """One-hot: the first place whose cumulative mass passes `target`. And the mass before that place."""
        size = masses.shape[1]
        places, cumulative, has_mass = self.places[size], masses @ self.triangles[size], masses > 0
        first = torch.where((cumulative > target) & has_mass, places, size).amin(1, keepdim=True)
        # Rounding may leave the target at or past the total.
        last = (places * has_mass).amax(1, keepdim=True)
        chosen = (places == torch.minimum(first, last)).float()
        return chosen, ((cumulative - masses) * chosen).sum(1, keepdim=True)
