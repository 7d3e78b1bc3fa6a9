"""Files as people and spreadsheets save them."""

import csv
import gzip
import io
import json
import lzma
from pathlib import Path

import datasets
import pandas
import pytest
from datasets import Dataset, DatasetDict

import neuron_po
from neuron_po import Refused
from neuron_po.data.sources.raw import MAX_RECORD_CHARACTERS
from neuron_po.data.sources.snapshots import Snapshot, write_snapshot
from neuron_po.data.sources.sources import local_files
from neuron_po.data.tokenize import store
from tests.support import tiny
from tests.support.data import assistant, examples_of, ids_of, user
from tests.support.processes import cli

RECORDS = [
    {"prompt": 'a, b; c\n"d"', "chosen": "007", "rejected": "None"},
    {"prompt": "when é", "chosen": "2024-01-01", "rejected": ""},
    {"prompt": "sum", "chosen": "1.50", "rejected": "true"},
]
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)


def table(records=RECORDS, delimiter=",", header=None):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows(
        [header or records[0], *(record.values() for record in records)]
    )
    return text.getvalue()


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


SAVED = {
    "array.json": json.dumps(RECORDS, indent=2),
    "lines.json": LINES,
    "indented.jsonl": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "windows.JSONL": "\ufeff" + LINES.replace("\n", "\r\n\r\n"),
    "keys.jsonl": LINES.replace('"prompt"', '" Prompt"').replace('"chosen"', '"CHOSEN"'),
    "unused.jsonl": "".join(
        json.dumps(record | {"id": junk}) + "\n" for record, junk in zip(RECORDS, (1, "a", [{}]), strict=True)
    ),
    "records.jsonl.gz": gzip.compress(LINES.encode()),
    "records.json.xz": lzma.compress(json.dumps(RECORDS).encode()),
    "plain.csv": table(),
    "excel.csv": "\ufeff" + table(delimiter=";").replace("\n", "\r\n"),
    "tabs.tsv": table(delimiter="\t"),
    "titled.csv": "Prompt data,,\n\n" + table(header=[" Prompt ", "CHOSEN", "Rejected"]) + ",,\n\n",
    "hinted.csv": "sep=;\n" + table(delimiter=";"),
    "unfilled.csv": table(header=[*RECORDS[0], "flag"]),
    "records.csv.gz": gzip.compress(table().encode()),
}


@pytest.fixture
def expected(zoo):
    def ids(text):
        return zoo.tokenizer("bpe")(text).input_ids

    return [[[*ids(record["prompt"] + record[side]), 2] for side in ("chosen", "rejected")] for record in RECORDS]


def sequences(job):
    return [[prompt + answer for answer in answers] for prompt, answers, _ in ids_of(job)]


@pytest.mark.parametrize("name", SAVED)
def test_every_way_of_saving_gives_the_same_text(job, expected, name):
    assert sequences(job(dataset__train=write(name, SAVED[name]))) == expected


def test_parquet_folders_globs_lists_saved_sets_and_hub_ids(job, expected, monkeypatch):
    dataset = Dataset.from_list(RECORDS)
    dataset.to_parquet("records.parquet")
    dataset.save_to_disk("saved")
    DatasetDict(train=dataset.select([0]), other=dataset).save_to_disk("splits")
    first, rest = LINES.split("\n", 1)
    parts = [write("parts/a.jsonl", first), write("parts/b.jsonl", rest)]
    write("named/train-0.jsonl", LINES), write("named/test.jsonl", first), write("named/README.md", "Notes")
    asked = []
    monkeypatch.setattr(datasets, "load_dataset", lambda *names, **options: asked.append((names, options)) or dataset)
    hub = {"path": "owner/set", "name": "small", "split": "train[:3]", "revision": "v1"}
    for source in (
        "records.parquet",
        "saved",
        {"path": "splits", "split": "other"},
        "parts",
        "parts/*.jsonl",
        parts,
        "named",
        hub,
    ):
        assert sequences(job(dataset__train=source)) == expected, source
    assert asked == [(("owner/set", "small"), {"data_files": None, "split": "train[:3]", "revision": "v1"})]
    assert neuron_po.plan(job(), dataset, dataset.select([0, 1]))["eval_examples"] == 2


@pytest.mark.parametrize("spell", [json.dumps, repr])
def test_turns_in_a_cell_are_turns(job, spell):
    record = {"prompt": [user("it's")], "chosen": [assistant("a")], "rejected": [assistant("b")]}
    written = write("turns.csv", table([{key: spell(value) for key, value in record.items()}]))
    assert ids_of(job(dataset__train=written)) == ids_of(job(dataset__train=[record]))


BAD_RECORDS = {
    "broken.jsonl": (LINES + '{"prompt": "a", \n' + LINES, "line 4: not valid JSON"),
    "missing.jsonl": (LINES + '\n{"prompt": "a", "chosen": "b"}\n' + LINES, "line 5: column 'rejected': is missing"),
    "null.json": (
        json.dumps([*RECORDS, RECORDS[0] | {"chosen": None}, *RECORDS], indent=1),
        "line 17: column 'chosen'",
    ),
    "lost.jsonl": (LINES + '{"chosen": "a b", "rejected": "a c"}\n' + LINES, "line 4: column 'prompt': is missing"),
    "number.jsonl": (
        LINES + json.dumps(RECORDS[0] | {"chosen": 7}) + "\n" + LINES,
        "line 4: column 'chosen': needs text",
    ),
    "half.jsonl": (
        LINES + json.dumps(RECORDS[0] | {"chosen": "\ud83d"}) + "\n" + LINES,
        "line 4: column 'chosen': holds half",
    ),
    "twice.jsonl": (
        LINES + '{"prompt": "a", "chosen": "b", "chosen": "c"}\n' + LINES,
        "line 4: column 'chosen': appears twice",
    ),
    "deep.jsonl": (LINES + '{"prompt": ' + "[" * 100_000 + "\n" + LINES, "line 4: the record is nested over 32"),
    "large.jsonl": (LINES + "x" * (MAX_RECORD_CHARACTERS + 9) + "\n" + LINES, "line 4: the record is over 2,000,000"),
    "short.csv": (table() + "a,b\n" + table(), "line 6: 2 cells under a header of 3; add a ','"),
    "comma.csv": (table() + "a,b,c,d\n" + table(), "line 6: 4 cells under a header of 3"),
}


@pytest.mark.parametrize("name", BAD_RECORDS)
def test_a_malformed_record_is_refused_by_place_or_skipped_and_counted(job, name):
    content, message = BAD_RECORDS[name]
    with pytest.raises(Refused, match=f"{name}, {message}"):
        neuron_po.plan(job(dataset__train=write(name, content)))
    plan = neuron_po.plan(job(dataset__train=name, dataset__on_error="skip"))
    assert (plan["examples"], plan["dropped"], plan["dropped_rows"]) == (6, {"malformed": 1}, {"malformed": [3]})


BAD_FILES = {
    "cut.json": (json.dumps(RECORDS)[:-1], "ends before its array does"),
    "large.json": (json.dumps([{"prompt": "x" * 3 * MAX_RECORD_CHARACTERS}]), "over 2,000,000 characters"),
    "latin.csv": (table().encode("cp1252"), "not UTF-8"),
    "wide.jsonl": (LINES.encode("utf-16"), "not UTF-8"),
    "quote.csv": (table() + 'a,"b,c\n', "line 6: a quote is not closed"),
    "headless.csv": ("a,b,c\n", "header with a known column"),
    "double.csv": ("prompt,chosen,Chosen\na,b,c\n", "'chosen' twice"),
    "cut.jsonl.gz": (gzip.compress(LINES.encode())[:-9], "cannot be read"),
    "records.parquet": ("text", "cannot be read"),
    "sheet.xlsx": ("", "must end in"),
    "empty.jsonl": ("\n", "it has no r"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_names_the_cause(job, name):
    content, message = BAD_FILES[name]
    with pytest.raises(Refused, match=message):
        neuron_po.plan(job(dataset__train=write(name, content)))


def test_the_command_line_refuses_with_status_2_and_no_traceback(job):
    assert cli("train", job(dataset__train="absent.jsonl"), status=2).err.endswith("absent.jsonl.\n")


def test_an_array_longer_than_the_window_is_read_whole(job, monkeypatch):
    monkeypatch.setattr("neuron_po.data.sources.text_files.MAX_RECORD_CHARACTERS", 200)
    assert ids_of(job(dataset__train=write("records.json", json.dumps(tiny.rows(), indent=1)))) == ids_of(job())


def test_tokens_are_reused_until_the_data_changes_or_the_store_is_damaged(job):
    made = job()
    assert [neuron_po.plan(made | {"shape": [1, size]})["tokens_reused"] for size in (64, 32)] == [False, True]
    next(Path("home").rglob("ids")).write_bytes(b"")
    assert not neuron_po.plan(made)["tokens_reused"]
    tiny.write_rows(Path(made["dataset"]["train"]), tiny.rows(count=3))
    assert neuron_po.plan(made)["examples"] == 3


def test_several_processes_give_the_same_tokens(job, monkeypatch):
    alone = ids_of(job(dataset__num_proc=1))
    monkeypatch.setenv("NEURON_PO_HOME", "other")
    monkeypatch.setattr(store, "CHUNK_RECORDS", 1)
    assert ids_of(job(dataset__num_proc=2)) == alone


VOTES = [{"prompt": "a", "completion": " yes", "label": 0}, {"prompt": "a", "completion": " no", "label": 1}]


@pytest.mark.parametrize(
    "given",
    [
        list,
        tuple,
        pandas.DataFrame,
        Dataset.from_list,
        lambda records: Dataset.from_list(records).with_format("numpy"),
        lambda records: DatasetDict(test=Dataset.from_list(records[:1]), train=Dataset.from_list(records)),
    ],
)
def test_data_from_python_gives_the_files_tokens_also_through_a_snapshot(job, given):
    records = [{"prompt": [user(text)], "chosen": [assistant("a")], "rejected": "b"} for text in ("why", "what")]
    write_snapshot(given(records), Path("records"), "dataset.train")
    assert (
        ids_of(job(), given(records)) == ids_of(job(), Snapshot(Path("records"))) == ids_of(job(dataset__train=records))
    )


@pytest.mark.parametrize("given", [{"prompt": ["a"]}, iter(RECORDS), 7])
def test_other_objects_are_refused_by_their_type(job, given):
    with pytest.raises(Refused, match=f"a list of dicts, not a {type(given).__name__}"):
        ids_of(job(), given)


def test_a_dataset_is_what_iterating_it_yields_whatever_its_fingerprint(job):
    dataset = Dataset.from_list(RECORDS)
    swapped = dataset.with_transform(lambda batch: batch | {"chosen": batch["rejected"], "rejected": batch["chosen"]})
    assert ids_of(job(), swapped) == ids_of(job(dataset__train=list(swapped))) != ids_of(job(), dataset)
    for word in (" red", " blue"):
        mapped = dataset.map(lambda record, word=word: {"chosen": word}, new_fingerprint="same")
        assert ids_of(job(), mapped) == ids_of(job(dataset__train=list(mapped)))


def test_class_labels_are_read_by_their_names(job):
    def values(names, **changes):
        dataset = Dataset.from_list(VOTES).cast_column("label", datasets.ClassLabel(names=names))
        dataset.to_parquet("votes.parquet")
        made = job("kto", dataset__train="votes.parquet", **changes)
        assert ids_of(made) == ids_of(made, dataset)
        return [value for *_, value in ids_of(made)]

    assert values(["desirable", "undesirable"]) == [1, 0]
    assert values(["up", "down"], dataset__labels={"desirable": "up", "undesirable": "down"}) == [1, 0]
    assert values(["up", "down"], dataset__labels={"desirable": 0, "undesirable": 1}) == [1, 0]
    with pytest.raises(Refused, match="'pro' is not true"):
        values(["pro", "con"])


@pytest.mark.parametrize("given", [list, pandas.DataFrame, Dataset.from_list])
def test_an_all_null_record_is_counted_and_keeps_its_number(job, given):
    examples = examples_of(job(), given([RECORDS[0], dict.fromkeys(RECORDS[0]), RECORDS[1]]))
    assert (examples.rows.tolist(), examples.dropped[0]) == ([0, 2], {"empty": [1]})


def test_the_files_that_a_job_reads_are_listed(job):
    parts = [write("parts/a.jsonl", LINES), write("parts/b.jsonl", LINES), write("own.jinja", tiny.CHATML)]
    write("parts/README.md", "Notes")
    made = job(dataset__train=["parts", "owner/set"], dataset__eval="./gone.csv", dataset__chat_template="own.jinja")
    assert sorted(local_files(neuron_po.load_job(made).dataset)) == sorted(Path(name).absolute() for name in parts)
