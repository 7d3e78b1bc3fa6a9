import json
from functools import cache

import pytest

import neuron_po
from tests.support import tiny


@pytest.fixture(scope="session")
def trained(zoo, tmp_path_factory):
    """The folder of a run that tests share, and must not change. Keywords are as for `job`."""

    @cache
    def train(type, changes):
        folder = tmp_path_factory.mktemp(type)
        changes = {"dataset__eval": tiny.rows(count=10, seed=1), "train__learning_rate": 0.01} | json.loads(changes)
        job = tiny.job(zoo, folder, type, output_dir=str(folder / folder.name), **changes)
        return neuron_po.train(job).output_dir

    return lambda type="dpo", **changes: train(type, json.dumps(changes))
