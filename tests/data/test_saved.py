"""Examples that are written into a folder come back as they were, whatever the job says by then."""

import json
import shutil

import numpy as np
import pytest

from neuron_po.data.cutting import LengthLimits
from neuron_po.data.examples import load_examples
from neuron_po.data.saved import open_examples, save_examples, source_digest
from neuron_po.data.sources.sources import Reader
from neuron_po.errors import Refused
from neuron_po.job import Job
from tests.support import tiny
from tests.support.data import Planned, assistant, system, user


def rankings(count):
    return [
        {
            "prompt": [user(f"the cat {n}"), assistant("sat " * (n + 1)), user("why " * (3 * n + 1))],
            "responses": [f"it is {word} " * (n + 1) for word in tiny.WORDS[: 2 + n % 3]],
            "scores": list(range(2 + n % 3)),
            "weight": 1 + n,
        }
        for n in range(count)
    ]


def contents(examples):
    def one(number):
        example = examples[number]
        facts = (
            examples.rows,
            examples.weights,
            examples.values,
            examples.ranks,
            examples.places,
            examples.text_hashes,
        )
        return [part.tolist() for part in (example.prompt, *example.answers, *(fact[number] for fact in facts))]

    return [one(n) for n in examples.train], [one(n) for n in examples.eval], examples.dropped, examples.digest()


@pytest.mark.parametrize("held_out", [None, rankings(3)])
def test_saved_examples_keep_their_tokens_cuts_and_sides(chat, tmp_path, held_out):
    job = Job(type="dpo", model="unused", dataset={"answers": 4, "max_length": 64, "eval": 0.3})
    records = [*rankings(12), {"prompt": "a", "responses": ["b", "b"], "scores": [0, 1]}]
    examples = load_examples(job, chat, LengthLimits.of(job, 512), records, held_out)
    assert examples.was_cut.any() and len(examples.eval) and examples.dropped[0]
    files = save_examples(examples, folder := tmp_path / "examples")
    assert sorted(files) == sorted(folder.iterdir())
    other = Job(type="dpo", model="unused", dataset={"answers": 4, "truncation_mode": "keep_start"})
    opened = open_examples(folder, other)
    assert contents(opened) == contents(examples)
    assert [store.tally for store in opened.stores] == [store.tally for store in examples.stores]
    assert isinstance(opened.stores[0].ids.base, np.memmap)


def test_damaged_or_later_examples_are_refused(chat, tmp_path):
    made = Planned(chat, tiny.rows())
    save_examples(made.examples, tmp_path)
    tokens, index = tmp_path / "train.tokens.npy", tmp_path / "examples.json"
    tokens.write_bytes(tokens.read_bytes()[:-1] + b"\x01")
    with pytest.raises(Refused, match=r"train\.tokens\.npy is damaged"):
        open_examples(tmp_path, made.job)
    index.write_text(json.dumps({"version": 99}))
    with pytest.raises(Refused, match="later release"):
        open_examples(tmp_path, made.job)


def test_a_prompt_has_one_text_hash_in_every_layout_and_template(chat):
    def hashed(prompt, answers=(" yes", " no"), **settings):
        record = dict(zip(("chosen", "rejected"), answers, strict=True)) | ({"prompt": prompt} if prompt else {})
        return Planned(chat, [record], **settings).examples.text_hashes[0]

    transcript = "\n\nHuman: Why is it red?\n\nAssistant:"
    same = {
        hashed("Why is it red?"),
        hashed("why  is it RED?\n", chat_template="none"),
        hashed([user("Why is it red?")], system="Be brief.", template=tiny.WITH_BOS),
        hashed([system("Be brief."), user("Why is it red?")], system="Be brief."),
        hashed(None, (transcript + " yes", transcript + " no")),
    }
    assert len(same) == 1 and hashed("Why is it blue?") not in same


def test_a_source_is_known_by_its_contents(tmp_path):
    first = tiny.write_rows(tmp_path / "a.jsonl", tiny.rows())
    moved = shutil.copy(first, str(tmp_path / "b.jsonl"))
    other = tiny.write_rows(tmp_path / "c.jsonl", tiny.rows(seed=1))
    digests = [source_digest(Reader(path, "dataset.train")) for path in (first, moved, other)]
    assert digests[0] == digests[1] != digests[2]
