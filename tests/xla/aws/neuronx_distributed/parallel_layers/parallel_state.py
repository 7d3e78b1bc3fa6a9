"""The rank layout of neuronx-distributed on trn1: consecutive groups, but strided ones at size 4."""

import os

import torch.distributed as dist

_groups = []


def initialize_model_parallel(tensor_model_parallel_size=1):
    assert dist.get_backend() == "xla"
    size, world, per_node = tensor_model_parallel_size, dist.get_world_size(), int(os.environ["LOCAL_WORLD_SIZE"])
    if size == 4:
        stride = per_node // size
        _groups[:] = [
            list(range(node + first, node + per_node, stride))
            for node in range(0, world, per_node)
            for first in range(stride)
        ]
    else:
        _groups[:] = [list(range(first, first + size)) for first in range(0, world, size)]


def get_tensor_model_parallel_replica_groups():
    return _groups


def get_data_parallel_replica_groups():
    return [list(column) for column in zip(*_groups, strict=True)]
