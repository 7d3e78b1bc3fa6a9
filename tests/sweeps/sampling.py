"""Every family that the docs name samples as an obvious loop does, whole and, where it shards, on two ranks.

make sweep-sampling xla-sweep-sampling
"""

import sys

import pytest

from tests.support import named_families, parity
from tests.support.named_families import NAMED, SHARDED
from tests.support.processes import call
from tests.support.sampling import check_sampling


@pytest.mark.parametrize("name", NAMED)
def test_answers_are_those_of_plain_transformers(job, zoo, tmp_path, name):
    model = named_families.checkpoint(zoo, name)
    parity.plain(model, tmp_path / "adapter")
    made = job(model=model, adapter=str(tmp_path / "adapter"))
    check_sampling(made)
    if NAMED[name][0] == SHARDED:
        call(check_sampling, made | {"tensor_parallel_size": 2}, ranks=2)


if __name__ == "__main__":
    sys.exit(pytest.main([__file__, "-q", *sys.argv[1:]]))
