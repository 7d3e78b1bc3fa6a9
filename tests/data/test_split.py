"""Which prompts are held out."""

import numpy as np
import pytest

from neuron_po.data.cutting import LengthLimits
from neuron_po.data.examples import load_examples
from neuron_po.data.split import held_out
from neuron_po.job import Job
from tests.support import tiny


def held_out_prompts(planned, records, **settings):
    examples = planned(records, eval=0.2, **settings).examples
    return {records[row]["prompt"] for row in examples.rows[examples.eval]}


def test_a_prompt_keeps_its_side_as_the_file_grows_and_under_any_template(planned):
    records = tiny.rows(count=300)
    of_all = held_out_prompts(planned, records)
    assert 40 < len(of_all) < 80
    for part in (records[:50], records[:100:-1]):
        assert held_out_prompts(planned, part) == of_all & {record["prompt"] for record in part}
    assert held_out_prompts(planned, records, template=tiny.WITH_BOS, system="Be brief.") == of_all
    assert len(held_out_prompts(planned, records, exact_split=True)) == 60


@pytest.mark.parametrize("share", [0.001, 0.3, 0.999])
def test_a_small_file_has_both_sides_and_more_data_holds_out_nothing_that_a_hash_sent_to_training(share):
    for seed in range(50):
        hashes = np.random.RandomState(seed).randint(0, 2**64, 12, np.uint64)
        trained = np.zeros(12, bool)
        for count in range(2, 13):
            held = held_out(hashes[:count], np.ones(count, bool), share)
            assert 0 < held.sum() < count and not (held & trained[:count]).any()
            trained[:count] |= ~held & (hashes[:count] / 2**64 >= share)


def test_held_out_sources_lose_the_prompts_that_are_trained_on_unless_they_have_no_other(chat):
    job, records = Job(type="dpo", model="unused"), tiny.rows()

    def evaluated(held):
        examples = load_examples(job, chat, LengthLimits.of(job, 64), records[:8], held)
        return examples.rows[examples.eval].tolist(), examples.dropped[1]

    shouted = records[0] | {"prompt": records[0]["prompt"].upper()}
    assert evaluated([shouted, *records[7:10]]) == ([2, 3], {"prompt is trained on": [0, 1]})
    assert evaluated(records[:2]) == ([0, 1], {})
