"""Send each token to its experts, on shapes that do not depend on the routing, and drop none.

Each expert's tokens get whole blocks of one buffer, which is as long as the worst routing needs. With blocks of 2:

    chosen   t0: e2   t1: e0   t2: e2   t3: e2
    buffer   | t1  . | t0 t2 | t3  . |
    expert   |  e0   |  e2   |  e2   |

Nothing here sorts, since `sort` is not safe on Neuron. Counts are float32, which is exact up to 2^24.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

LARGEST_BLOCK = 256


class Dispatch(NamedTuple):
    slot: Tensor
    """[tokens * k]: where in the buffer each choice goes."""
    source: Tensor
    """[blocks, block]: the token in each slot. An unused slot holds token 0, and nothing reads its result."""
    expert: Tensor
    """[blocks]"""


def buffer_shape(choices: int, experts: int) -> tuple[int, int]:
    """Blocks, and slots in a block. A block is at most an expert's mean load, so padding at most doubles the work."""
    mean_load = max(choices // experts, 1)
    block = min(1 << (mean_load.bit_length() - 1), LARGEST_BLOCK)
    return (choices + experts * (block - 1)) // block, block


@torch.no_grad()
def dispatch(chosen: Tensor, experts: int) -> Dispatch:
    """`chosen` is [tokens, k], with k different experts for each token."""
    (tokens, k), device = chosen.shape, chosen.device
    blocks, block = buffer_shape(tokens * k, experts)
    picks = one_hot(chosen, experts)  # [tokens, k, experts]
    visits = picks.sum(1)  # [tokens, experts]
    earlier_visits = visits.cumsum(0) - visits
    blocks_taken = torch.ceil(visits.sum(0) / block)  # [experts]
    ends = blocks_taken.cumsum(0)
    slot_if_chosen = (ends - blocks_taken) * block + earlier_visits  # [tokens, experts]
    slot = (picks * slot_if_chosen[:, None]).sum(2).flatten().long()
    token = torch.arange(tokens, device=device)[:, None].expand(tokens, k).flatten()
    source = token.new_zeros(blocks * block).scatter(0, slot, token)
    # A block's expert is the number of experts whose blocks lie before it.
    finished = ends <= torch.arange(blocks, device=device, dtype=torch.float32)[:, None]
    expert = finished.float().sum(1).long().clamp(max=experts - 1)
    return Dispatch(slot, source.view(blocks, block), expert)


def one_hot(index: Tensor, size: int) -> Tensor:
    """In float32. torch's own checks its bounds on the host."""
    return (index[..., None] == torch.arange(size, device=index.device)).float()


def top_k(input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    """`torch.topk` by repeated max. Of equal values, the first wins."""
    values = input.movedim(dim, -1)
    left = values.detach().float() if largest else -values.detach().float()
    size = left.shape[-1]
    positions = torch.arange(size, device=left.device, dtype=torch.float32)
    free = torch.ones_like(left, dtype=torch.bool)
    lowest, found = torch.full_like(left, torch.finfo(torch.float32).min), []
    for _ in range(k):
        best = torch.where(free, left, lowest).amax(-1, keepdim=True)
        # Not-less, so that NaN and -inf choose an index too.
        is_best = free & ~(torch.maximum(left, lowest) < best)
        first = torch.where(is_best, positions, torch.full_like(left, size)).amin(-1, keepdim=True)
        free = free & (positions != first)
        found.append(first)
    indices = torch.cat(found, -1).long()
    return torch.return_types.topk((values.gather(-1, indices).movedim(-1, dim), indices.movedim(-1, dim)))


class WithoutSort(TorchFunctionMode):
    """Run a stock router with `top_k` in place of `torch.topk`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (top_k if func in (torch.topk, Tensor.topk) else func)(*args, **kwargs or {})
