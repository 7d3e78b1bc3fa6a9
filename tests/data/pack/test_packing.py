"""Properties that hold for any data and shape."""

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from neuron_po.data.cutting import LengthLimits
from neuron_po.data.examples import Example
from neuron_po.data.pack import packing, trimming
from neuron_po.data.pack.batches import Tokens, build_chain
from neuron_po.data.pack.format import BatchFormat
from neuron_po.data.pack.packing import Packer
from neuron_po.data.schedule import Schedule
from neuron_po.model.network.attention import Blocks
from tests.support import tiny
from tests.support.data import examples_of

seeded = settings(
    derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)


def examples_over(vocabulary, least_prompt):
    def ids(least):
        return st.lists(st.integers(0, vocabulary - 1), min_size=least, max_size=8).map(lambda ids: np.array(ids, int))

    answers = st.lists(ids(2 - least_prompt), min_size=2, max_size=3)
    return st.lists(st.builds(Example, ids(least_prompt), answers), min_size=1, max_size=10)


# With two tokens to choose from, most texts open alike and some are equal.
steps = examples_over(300, 1) | examples_over(2, 1) | examples_over(2, 0)
formats = st.builds(
    BatchFormat,
    rows=st.integers(1, 3),
    tokens=st.sampled_from([16, 24, 90]),
    answers=st.just(3),
    context_rows=st.just(3),
    kind=st.just("trees"),
    reads_last_token=st.just(False),
    keeps_last_token=st.booleans(),
)


def chains(examples, packer):
    return [
        build_chain(packer.format, examples, one.rows_of(rank, packer.data_ranks), one.length, one.is_long)
        for one in packer.rounds(examples)
        for rank in range(packer.data_ranks)
    ]


def distinct(*sizes):
    """Examples with one answer that share nothing, and lay down so many tokens."""
    return [Example(np.array([number]), [np.ones(size, int)]) for number, size in enumerate(sizes)]


@seeded
@given(steps, formats, st.booleans(), st.integers(1, 3))
def test_each_example_is_in_one_chain_whose_batches_have_the_fixed_shape(examples, format, packs, ranks):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(packing, "WINDOW", 4)
        made = chains(examples, Packer(format, packs, ranks))
    assert sorted(member for chain in made for member in chain.members) == list(range(len(examples)))
    for chain in made:
        assert {batch.tokens.shape[1:] for batch in chain.batches} == {format.shape}
        assert len(chain.batches) <= (format.context_rows if chain.is_long else 1)
        assert chain.is_long or len(chain.members) <= format.examples
        assert chain.is_long or len(chain.batches[0].entries.token) <= format.entries
        assert packs or len(chain.members) <= format.rows


def scored_in(example):
    """For each answer, each scored token with the text before it."""
    texts = [[*example.prompt, *answer] for answer in example.answers]
    return [[(text[:end], text[end]) for end in range(max(len(example.prompt), 1), len(text))] for text in texts]


def seen_by_each_token(stacked, blocks):
    stacked = torch.from_numpy(stacked)
    views = [
        Tokens(*keys[:, row, query == 0].tolist())
        for keys, mask in zip(blocks.of_keys(stacked), blocks.masks(stacked, None, torch.float32), strict=True)
        for row in range(len(mask))
        for query in mask[row, 0]
    ]
    assert all(view.position == list(range(len(view.ids))) for view in views)
    return [(view.ids, view.target[-1]) for view in views]


@seeded
@given(steps, formats, st.integers(1, 40))
def test_an_answer_sees_its_prompt_and_its_own_past_and_nothing_is_laid_twice(examples, format, queries):
    for chain in chains(examples, Packer(format)):
        stacked = np.concatenate([batch.tokens for batch in chain.batches], axis=2)
        seen, found = seen_by_each_token(stacked, Blocks()), {}
        for number, batch in enumerate(chain.batches):
            rows, places = np.divmod(batch.entries.token, format.tokens)
            for slot, token in zip(
                batch.entries.slot, rows * stacked.shape[2] + number * format.tokens + places, strict=True
            ):
                found.setdefault(divmod(slot, format.answers), []).append(seen[token])
        members = [scored_in(examples[member]) for member in chain.members]
        assert found == {(n, answer): one for n, member in enumerate(members) for answer, one in enumerate(member)}
        first_row = [str(view) for view, copies in zip(seen, Tokens(*stacked[:, 0]).copies, strict=False) if copies]
        assert len(first_row) == len(set(first_row))
        keys, sizes = trimming.attention_blocks(Tokens(*stacked[:, 0]), queries)
        assert seen_by_each_token(stacked[:, :1], Blocks(torch.from_numpy(keys), sizes)) == seen[: stacked.shape[2]]


@seeded
@given(steps, formats)
def test_a_shared_token_counts_once_for_each_sequence_that_it_is_in(examples, format):
    copies = sum(
        Tokens(*batch.tokens).copies.sum() for one in chains(examples, Packer(format)) for batch in one.batches
    )
    lengths = [len(example.prompt) + len(answer) for example in examples for answer in example.answers]
    assert copies == sum(lengths) - len(lengths) * (not format.keeps_last_token)


def test_subset_sums_save_a_row_that_first_fit_wastes():
    assert len(Packer(BatchFormat(1, 100, answers=1)).rounds(distinct(44, 44, 32, 32, 24, 24))) == 2


@pytest.mark.parametrize("openings", [1, 2])
def test_short_pairs_fill_the_row_that_their_long_opening_is_laid_in(openings):
    draw = np.random.RandomState(0).randint
    systems = [draw(1000, size=1000) for _ in range(openings)]
    examples = [
        Example(np.concatenate([systems[number % openings], draw(1000, size=20)]), list(draw(1000, size=(2, 22))))
        for number in range(32)
    ]
    assert len(Packer(BatchFormat(1, 2048)).rounds(examples)) == 2


def test_a_few_long_examples_do_not_lengthen_the_rounds_of_the_rest():
    rounds = Packer(BatchFormat(1, 16, answers=1, context_rows=8), data_ranks=2).rounds(distinct(100, 40, *[15] * 4))
    assert [(one.length, sorted(one.members)) for one in rounds] == [(1, [2, 3]), (1, [4, 5]), (7, [0, 1])]


def test_a_model_that_cannot_be_packed_gets_one_sequence_a_row():
    example = Example(np.array([5, 6]), [np.array([7, 8]), np.array([9])])
    rows = {
        kind: build_chain(BatchFormat(1, 4, kind=kind), [example], [[0]]).batches[0]
        for kind in ("sequences", "encoder")
    }
    assert Tokens(*rows["sequences"].tokens).ids.tolist() == [[5, 6, 7, 0], [5, 6, 0, 0]]
    assert Tokens(*rows["encoder"].tokens).target.tolist() == [[7, 8, 0, 0], [9, 0, 0, 0]]
    assert rows["encoder"].prompts.tolist() == [[[5, 6, 0, 0]], [[1, 1, 0, 0]]]


@settings(seeded, max_examples=300)
@given(st.integers(0, 99), st.integers(1, 99), st.integers(0, 99), st.integers(16, 99), st.integers(2, 99))
def test_a_cut_fits_takes_no_more_than_it_must_and_leaves_every_part_a_token(prompt, first, second, row, longest):
    longest = min(longest, row)
    (kept,), (answers,) = LengthLimits(row, longest, row, row).fit(np.array([prompt]), np.array([[first, second]]))
    assert kept + max(answers) <= longest and kept + sum(answers) <= row
    assert kept >= min(prompt, longest // 2) and [bool(size) for size in answers] == [True, bool(second)]
    untouched = [kept, *answers] == [prompt, first, second]
    assert untouched or kept + max(answers) == longest or kept + sum(answers) >= row - 1


def test_an_epoch_is_a_seeded_permutation_cut_into_whole_steps(job):
    def steps(seed):
        schedule = Schedule(examples_of(job(train__shuffle=True, train__num_train_epochs=2, train__seed=seed)))
        return [schedule[number].examples.tolist() for number in range(schedule.steps)]

    first = steps(0)
    epochs = [[number for step in half for number in step] for half in (first[:4], first[4:])]
    assert [len(step) for step in first] == [4, 4, 4, 2] * 2 and first == steps(0) != steps(1)
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(14)) and epochs[0] != epochs[1]


@pytest.mark.parametrize("batch", [1, 3, 4])
def test_kto_partners_come_from_the_step_and_have_another_prompt(job, batch):
    examples = examples_of(job("kto", dataset__train=tiny.rows("dpo", 6), train__batch_size=batch))
    schedule = Schedule(examples)
    for step in (schedule[number] for number in range(schedule.steps)):
        assert (step.partners != step.examples).all()
        assert batch == 1 or sorted(step.partners) == sorted(step.examples)
        # Two of three examples share a prompt, so no rotation of three can avoid it.
        assert batch == 3 or (examples.rows[step.partners] != examples.rows[step.examples]).all()


def test_a_held_out_fraction_is_split_by_prompt(job):
    examples = examples_of(job("kto", dataset__train=tiny.rows("dpo", 20), dataset__eval=0.2))
    assert len(examples.eval) == 8 and not set(examples.rows[examples.eval]) & set(examples.rows[examples.train])
