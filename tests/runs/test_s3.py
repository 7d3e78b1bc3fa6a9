"""Inputs and runs at s3:// URLs, against moto's server."""

import json
import os
import shutil
import signal
import threading
from pathlib import Path

import pytest

import neuron_po
from neuron_po import Refused, RunFailed
from neuron_po.runs.s3 import mirror
from neuron_po.runs.s3.fetching import local_data
from neuron_po.runs.s3.mirror import writable
from neuron_po.storage import lease
from neuron_po.storage.bucket import Bucket
from tests.runs.helpers import contents, logps
from tests.runs.s3_server import refusal
from tests.support import tiny
from tests.support.plain import log_of
from tests.support.processes import start

WEIGHTS = "adapter/adapter_model.safetensors"


@pytest.fixture
def remote_job(finished, s3):
    """The job of the finished run in ./run, to be run again in the bucket."""
    return finished | {"output_dir": f"{s3.url}/run"}


@pytest.fixture
def short_lease(monkeypatch):
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0.2)


def assert_unbroken(s3):
    assert json.loads(s3.read("run/trainer_state.json"))["log_history"][:-1] == log_of("run")[:-1]
    assert s3.read(f"run/{WEIGHTS}") == Path("run", WEIGHTS).read_bytes()
    assert json.loads(s3.read("run/run.json"))["finished"]


def write(folder, *names, text="text"):
    with folder.writing() as scratch:
        for name in names:
            (scratch / name).parent.mkdir(exist_ok=True)
            (scratch / name).write_text(text)


def test_a_run_lives_in_the_bucket_with_all_its_inputs_and_any_machine_uses_it(remote_job, s3, zoo):
    data = remote_job["dataset"] | {
        key: s3.upload(remote_job["dataset"][key], f"run/{key}.jsonl") for key in ("train", "eval")
    }
    made = remote_job | {"model": s3.upload(remote_job["model"], "model"), "dataset": data}
    assert neuron_po.plan(made)["steps"] == 4 and not list(Path("home/s3").rglob("model.safetensors"))
    result = neuron_po.train(made)
    assert_unbroken(s3)
    assert {key for key in s3.names("run/") if not key.endswith(".jsonl")} == {
        f"run/{name}" for name in (*contents("run"), ".neuron_po.files")
    }

    shutil.rmtree("home")
    summary = neuron_po.score(f"{result.url}/checkpoint-2", output="out.jsonl")
    assert (summary["adapter"], summary["step"], summary["data"]) == (f"{result.url}/checkpoint-2", 2, data["train"])
    assert logps(result) == logps("run")
    assert neuron_po.sample(result.url, max_new_tokens=2) == neuron_po.sample("run", max_new_tokens=2)
    assert neuron_po.export(result.url) == [f"{result.url}/adapter", f"{result.url}/merged"]
    assert "run/merged/model.safetensors" in s3.names()

    with pytest.raises(Refused, match=f"{result.url} holds a finished run of another job: loss.beta was 0.1"):
        neuron_po.train(made, overrides=["loss.beta=0.2"])
    with pytest.raises(Refused, match=r"adapter: .* is an output"):
        neuron_po.train(made | {"adapter": f"{result.url}/adapter", "lora": {}}, overwrite=True)
    s3.upload(f"{zoo.model(seed=2)}/model.safetensors", "model/model.safetensors")
    with pytest.raises(Refused, match="model has other contents"):
        neuron_po.train(made)


def test_a_start_adapter_comes_from_the_bucket(job, s3, zoo):
    adapter = zoo.adapter(zoo.model())
    assert logps(job(adapter=s3.upload(adapter, "start"))) == logps(job(adapter=adapter))


def test_data_is_an_object_a_prefix_or_a_glob_and_follows_the_bucket(job, s3):
    for name, count in (("a.jsonl", 1), ("b.jsonl", 2), ("b.jsonl.old", 4)):
        s3.upload(tiny.write_rows(Path(name), tiny.rows(count=count, seed=count)), f"data/{name}")

    def rows(pattern):
        return neuron_po.plan(job(dataset__train=f"{s3.url}/{pattern}"))["examples"]

    assert (rows("data/b.jsonl"), rows("data/*.jsonl")) == (2, 3)
    s3.delete("data/b.jsonl")
    assert (rows("data/*.jsonl"), rows("data/")) == (1, 1)
    with pytest.raises(Refused, match=r"dataset.train: there is nothing at"):
        rows("data/b.jsonl")


def test_an_unchanged_object_is_downloaded_once(s3):
    s3.write("rows.jsonl", b"{}")
    asked = []
    s3.gate = lambda method, key: asked.append((method, key))
    assert local_data(f"{s3.url}/rows.jsonl", "data") == local_data(f"{s3.url}/rows.jsonl", "data")
    assert asked.count(("GET", "rows.jsonl")) == 1


@pytest.mark.parametrize(
    ("upload", "steps_left"),
    [("checkpoint-4/exp_avg.safetensors", [3, 4]), ("checkpoint-2/checkpoint.json", [1, 2, 3, 4])],
)
def test_a_run_killed_in_an_upload_resumes_from_the_bucket_alone(remote_job, s3, short_lease, upload, steps_left):
    def kill(method, key):
        if (method, key) == ("PUT", f"run/{upload}"):
            os.kill(running.processes[0].pid, signal.SIGKILL)
            return refusal("IncompleteBody", 400)
        return None

    s3.gate, running = kill, start("train", remote_job)
    running.wait(-signal.SIGKILL)
    shutil.rmtree("home")
    s3.gate, steps = None, set()
    neuron_po.train(remote_job, on_log=lambda entry: steps.add(entry["step"]))
    assert sorted(steps) == steps_left
    assert_unbroken(s3)


def test_training_does_not_wait_for_uploads_and_a_failed_one_is_said_and_retried(remote_job, s3, capsys):
    trained, failures = threading.Event(), [refusal("InternalError", 500)]

    def hold_then_fail(method, key):
        if method == "PUT" and "checkpoint" in key and failures:
            return failures.pop() if trained.wait(60) else None
        return None

    s3.gate = hold_then_fail
    neuron_po.train(remote_job, callbacks=[lambda event: event.step == 4 and event.kind == "save" and trained.set()])
    assert not failures and "an upload failed, and will be tried again" in capsys.readouterr().err
    assert_unbroken(s3)


def test_a_marker_goes_up_last_and_an_old_checkpoint_goes_after_the_new_one_is_whole(s3):
    old, new = ([f"checkpoint-{step}/{name}" for name in ("a", "z", "checkpoint.json")] for step in (1, 2))
    changes = []
    s3.gate = lambda method, key: changes.append((method, key)) if "checkpoint" in key and method != "HEAD" else None
    with writable(s3.url) as folder:
        write(folder, *old)
        folder.copy.flush()
        write(folder, *new)
        folder.remove(old)
    assert changes == [*(("PUT", name) for name in old + new), *(("DELETE", old[place]) for place in (2, 0, 1))]


@pytest.mark.parametrize("returns_empty", [False, True])
def test_a_server_that_goes_away_is_named_and_the_same_command_sends_the_rest(
    remote_job, s3, short_lease, monkeypatch, returns_empty
):
    with monkeypatch.context() as patch:
        patch.setattr(mirror, "PATIENCE_SECONDS", 0.1)
        try:
            with pytest.raises(RunFailed, match=r"(?s)cannot be reached.*They are kept in"):
                neuron_po.train(remote_job, on_log=lambda entry: entry["step"] == 1 and s3.stop())
        finally:
            s3.start()
    if returns_empty:
        s3.delete("run/")
    neuron_po.train(remote_job, on_log=pytest.fail)
    assert_unbroken(s3)
    assert {f"run/{name}" for name in contents("run")} <= set(s3.names())


@pytest.mark.parametrize("key", ["output_dir", "model", "dataset.train"])
def test_a_missing_bucket_denied_access_and_no_server_are_named_at_the_start(job, s3, monkeypatch, key):
    with pytest.raises(Refused, match=f"{key}: the bucket absent does not exist"):
        neuron_po.train(job(), overrides={key: "s3://absent/place"})
    s3.gate = lambda *_: refusal("AccessDenied", 403, "not authorized to use the key")
    with pytest.raises(Refused, match=f"(?s){key}: access to .* is denied .*to use the key.*kms:GenerateDataKey"):
        neuron_po.train(job(), overrides={key: f"{s3.url}/place"})
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:9")
    with pytest.raises(RunFailed, match=f"{key}: .* cannot be reached"):
        neuron_po.train(job(), overrides={key: f"{s3.url}/place"})


def test_a_second_writer_is_refused_while_the_first_lives(s3, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.1)
    with writable(f"{s3.url}/run"):
        monkeypatch.setenv("NEURON_PO_HOME", "another machine")
        with pytest.raises(Refused, match=f"another run is using {s3.url}/run"), writable(f"{s3.url}/run"):
            pass
    assert s3.names() == []


def test_a_writer_that_was_taken_for_dead_stops_and_writes_nothing_more(s3, monkeypatch):
    with pytest.raises(RunFailed, match="another run has taken over"), writable(s3.url) as folder:
        s3.write(lease.LEASE, b"another writer")
        monkeypatch.setattr(lease, "RENEW_SECONDS", 0.001)
        write(folder, "run.json")
    assert s3.names() == [lease.LEASE] and s3.read(lease.LEASE) == b"another writer"


def test_a_users_objects_are_never_replaced_and_a_removed_run_stays_removed(s3):
    s3.write("README.md", b"mine"), s3.write("notes.txt", b"mine")
    with writable(s3.url) as folder:
        write(folder, "run.json")
        for name in ("README.md", "notes.txt"):
            with pytest.raises(Refused, match=f"{name} was not written by a run"):
                write(folder, name)
    assert s3.read("README.md") == s3.read("notes.txt") == b"mine"
    s3.delete("")
    with writable(s3.url) as folder:
        assert contents(folder.path) == {}


def test_a_directory_bucket_is_asked_only_for_whole_folders(s3):
    for key in ("data/pairs.jsonl", "data/other.jsonl"):
        s3.write(key, b"{}")
    bucket, asked = Bucket("s3://team--usw2-az1--x-s3", "dataset.train"), []

    def to_the_plain_bucket(params, **_):
        asked.append(params["Prefix"])
        params["Bucket"] = s3.bucket

    bucket.client.meta.events.register("provide-client-params.s3.ListObjectsV2", to_the_plain_bucket)
    assert list(bucket.listing("data/pairs")) == ["data/pairs.jsonl"] and asked == ["data/"]
