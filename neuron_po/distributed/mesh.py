"""How many ranks there are, and each one's groups."""

import os
from dataclasses import dataclass

Groups = list[list[int]]


@dataclass(frozen=True)
class Layout:
    world: int = 1
    per_node: int = 1
    tensor: int = 1

    @property
    def data(self) -> int:
        return self.world // self.tensor


@dataclass(frozen=True)
class Mesh:
    """One rank's groups. They may be strided, so its index is looked up, never computed."""

    rank: int
    tensor_groups: Groups
    data_groups: Groups

    @classmethod
    def consecutive(cls, rank: int, layout: Layout) -> "Mesh":
        ranks = list(range(layout.world))
        tensor = [ranks[start : start + layout.tensor] for start in ranks[:: layout.tensor]]
        return cls(rank, tensor, [ranks[start :: layout.tensor] for start in range(layout.tensor)])

    @property
    def tensor_size(self) -> int:
        return len(self.tensor_groups[0])

    @property
    def data_size(self) -> int:
        return len(self.data_groups[0])

    @property
    def world_size(self) -> int:
        return self.tensor_size * self.data_size

    @property
    def tensor_group(self) -> list[int]:
        return next(group for group in self.tensor_groups if self.rank in group)

    @property
    def tensor_rank(self) -> int:
        return self.tensor_group.index(self.rank)

    @property
    def data_rank(self) -> int:
        return next(group.index(self.rank) for group in self.data_groups if self.rank in group)


def is_a_rank() -> bool:
    """Whether torchrun, or our own launcher, started this process."""
    return "WORLD_SIZE" in os.environ and "RANK" in os.environ
