"""The registry, its upkeep, and sharing it."""

import hashlib
import json
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from typer.testing import CliRunner

import neuron_po
from neuron_po import Refused, RunFailed
from neuron_po.cache.key import key_of
from neuron_po.cache.manifest import Digest, Manifest
from neuron_po.cache.registry import Registry, record_name
from neuron_po.cli import app
from neuron_po.files import files_under
from neuron_po.planning.setup import prepare
from neuron_po.storage import remotes

COMPILER = "neuronxcc-2.23"


def cli(*words, status=0):
    """In this process: these commands need no ranks."""
    result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return json.loads(result.stdout) if "--json" in words else result.stdout


def fill(root, tokens, graphs, compiled="neff"):
    """Publish a record of shape [1, tokens] whose graphs are single letters."""
    record = {"model_type": "llama", "neuron": {"shape": [1, tokens], "objective": "dpo"}}
    with tempfile.TemporaryDirectory() as staging:
        files = {}
        for graph in graphs:
            (Path(staging) / f"MODULE_{graph}").mkdir()
            for name, text in (("model.neff", f"{compiled} {graph}"), ("model.done", "")):
                (path := Path(staging) / f"MODULE_{graph}" / name).write_text(text)
                files[f"MODULE_{graph}/{name}"] = Digest.of(path)
        manifest = Manifest(graphs=[f"MODULE_{graph}" for graph in graphs], files=files)
        Registry(root).publish(record_name(COMPILER, record, "owner/model"), record, manifest, Path(staging))
    return key_of(record)


def module(graph, name, root="cache"):
    return Path(root) / COMPILER / f"MODULE_{graph}" / name


def age(path, days):
    os.utime(path, (then := path.stat().st_mtime - days * 86_400, then))


def test_the_key_is_the_public_caches_hash():
    # printf '{"a": [1, 512], "b": {"c": null}}' | sha512sum
    assert key_of({"b": {"c": None}, "a": [1, 512]}) == "f4530bec420acbec37ca"


def test_a_record_names_no_path_model_or_data(job, zoo, tmp_path):
    made = job(
        backend="auto",
        target="trn1",
        compiler_flags=["--logfile=/home/me/log"],
        adapter=zoo.adapter(zoo.model()),
        reference={"model": zoo.model(private_note="/home/me")},
    )
    text = json.dumps(prepare(neuron_po.load_job(made), planning=True).record())
    assert '"shape": [1, 64]' in text and "/" not in text and Path(zoo.model()).name not in text


def test_a_local_models_folder_is_not_in_the_caches_names():
    Path("secret/project").mkdir(parents=True)
    record = {"model_type": "llama"}
    for model in (os.path.abspath("secret/project"), "secret/project", "s3://secret/project"):
        assert record_name(COMPILER, record, model).endswith(f"/training/llama/local/{key_of(record)}.json")


def test_list_and_show_include_optimum_neurons_records():
    key = fill("cache", 512, "ab")
    for name, record in (
        ("0.0.25/training/llama/meta/old", {"neuron": {"precision": "bfloat16"}}),
        ("0.4.5/digest", {"_model_id": "meta/new"}),
    ):
        (folder := Path("cache") / COMPILER / "0_REGISTRY" / name).mkdir(parents=True)
        (folder / f"{key_of(record)}.json").write_text(json.dumps(record))
    records = cli("cache", "list", "--cache-dir", "cache", "--json")["records"]
    assert [(one["model"], one["state"]) for one in records] == [
        ("meta/old", "optimum-neuron"),
        ("meta/new", "optimum-neuron"),
        ("owner/model", "cached"),
    ]
    assert key in cli("cache", "list", "--cache-dir", "cache") and "MODULE_b" in cli(
        "cache", "show", key[:6], "--cache-dir", "cache"
    )
    assert (
        neuron_po.cache_prune("cache", keep=0)["removed"] == [key]
        and len(neuron_po.cache_list("cache")["records"]) == 2
    )


def test_a_record_that_names_its_code_by_digest_lists_shows_verifies_and_prunes():
    """As the first release wrote them, before there was a graph version."""
    neuron = {"programs": "5b1e0c7d93af", "objective": "dpo", "shape": [1, 512], "tensor_parallel_size": 2}
    record = {"model_type": "llama", "neuron": neuron}
    key, folder = key_of(record), Path("cache", COMPILER, "0_REGISTRY/neuron_po-0.1.0/training/llama/local/mine")
    folder.mkdir(parents=True)
    module("a", "").mkdir()
    module("a", "model.done").touch()
    files = {"MODULE_a/model.done": {"size": 0, "sha256": hashlib.sha256().hexdigest()}}
    manifest = {"format_version": 1, "graphs": ["MODULE_a"], "files": files, "borrowed": []}
    (folder / f"{key}.json").write_text(json.dumps(record, sort_keys=True))
    (folder / f"{key}.manifest.json").write_text(json.dumps(manifest))
    assert "dpo [1,512] TP 2" in cli("cache", "list", "--cache-dir", "cache")
    assert neuron_po.cache_show(key, "cache").items() >= {"state": "cached", "record": record}.items()
    assert neuron_po.cache_verify("cache") == {"records": 1, "problems": [], "repaired": False}
    assert neuron_po.cache_prune("cache")["removed"] == []
    assert neuron_po.cache_prune("cache", keys=[key])["removed"] == [key] and not module("a", "").exists()


def test_verify_finds_each_kind_of_damage_and_repairs_it():
    sound, _ = fill("cache", 512, "a"), fill("cache", 1024, "abcd")
    module("b", "model.neff").unlink()
    module("c", "model.neff").write_text("nef")
    module("d", "model.neff").write_text("NEFF d")
    module("e", "").mkdir()
    for path in (
        module("e", "model.log"),
        module("e", "model.hlo_module.pb.lock"),
        module("a", "model.hlo_module.pb.lock"),
    ):
        path.touch()
    age(module("e", "model.hlo_module.pb.lock"), 1)
    problems = cli("cache", "verify", "--cache-dir", "cache", "--json", status=1)["problems"]
    assert [one["problem"] for one in problems] == ["missing", "cut off", "altered", "cached failure", "stale lock"]
    assert (
        neuron_po.cache_verify("cache", repair=True)["repaired"] and neuron_po.cache_verify("cache")["problems"] == []
    )
    assert (
        Registry("cache").find(sound)
        and module("a", "model.hlo_module.pb.lock").exists()
        and not module("d", "model.done").exists()
    )


def test_prune_spares_shared_graphs_live_locks_and_strangers():
    module("f", "").mkdir(parents=True)
    module("f", "model.neff").write_text("neff f")
    kept, old, busy = fill("cache", 1, "a"), fill("cache", 2, "abf"), fill("cache", 3, "c")
    for entry in Registry("cache").entries():
        age(entry.manifest_path, 40 * (entry.key != kept))
    module("b", "notes.txt").touch(), module("c", "model.hlo_module.pb.lock").touch()
    before = files_under(Path("cache"))
    assert (
        neuron_po.cache_prune("cache", older_than=30, dry_run=True)["removed"] == [old]
        and files_under(Path("cache")) == before
    )
    assert old in cli("cache", "prune", "--older-than", 30, "--cache-dir", "cache")
    assert Registry("cache").find(kept) and Registry("cache").find(busy) and not module("b", "model.neff").exists()
    assert module("b", "notes.txt").exists() and module("f", "model.neff").exists()


def test_jobs_fill_one_cache_at_once_even_when_their_compiles_differ():
    with ThreadPoolExecutor(4) as pool:
        keys = list(pool.map(lambda number: fill("cache", number, ["shared", number], f"compile {number}"), range(8)))
    assert all(Registry("cache").find(key) for key in keys) and neuron_po.cache_verify("cache")["problems"] == []


def test_a_newer_manifest_is_refused_by_name():
    key = fill("cache", 512, "a")
    path = Registry("cache").entries()[0].manifest_path
    path.write_text(json.dumps({"format_version": 2}))
    for action in (lambda: Registry("cache").find(key), lambda: neuron_po.cache_prune("cache")):
        with pytest.raises(Refused, match=r"manifest\.json has format_version 2"):
            action()


def test_only_missing_files_move(remote):
    first = fill("cache", 512, "ab")
    assert cli("cache", "push", remote, "--cache-dir", "cache", "--json")["files"] == 6
    assert cli("cache", "push", remote, "--cache-dir", "cache", "--json")["files"] == 0
    # Another machine compiled graph b for itself, to other bytes.
    second = fill("other", 1024, "bc", "theirs")
    assert cli("cache", "push", remote, "--cache-dir", "other", "--json")["files"] == 4
    assert cli("cache", "pull", remote, "--cache-dir", "cache", "--json") == {
        "keys": [second],
        "files": 2,
        "bytes": 8,
    }
    cli("cache", "pull", remote, "--cache-dir", "empty")
    assert all(Registry(root).find(key) for root in ("cache", "empty") for key in (first, second))


def test_the_remote_mirrors_the_root_as_optimum_neurons_proxy_expects():
    fill("cache", 512, "a")
    neuron_po.cache_push("remote", "cache")
    names = [
        {path.relative_to(root) for path in files_under(Path(root)) if not path.name.startswith(".")}
        for root in ("cache", "remote")
    ]
    assert names[0] == names[1] and Path(COMPILER, "MODULE_a/model.done") in names[1]


@pytest.mark.parametrize("direction", ["push", "pull"])
@pytest.mark.parametrize("files", range(6))
def test_a_transfer_that_is_cut_off_leaves_nothing_that_counts(monkeypatch, direction, files):
    key, copy, done = fill("cache", 512, "ab"), remotes.shutil.copyfile, []
    if direction == "pull":
        neuron_po.cache_push("remote", "cache")
    transfer, root = (
        (lambda: neuron_po.cache_push("remote", "cache"), "remote")
        if direction == "push"
        else (lambda: neuron_po.cache_pull("remote", "new"), "new")
    )

    def failing(source, target):
        if len(done) == files:
            Path(target).write_text("half")
            raise ConnectionError("cut off")
        done.append(copy(source, target))

    with monkeypatch.context() as patch, pytest.raises(RunFailed, match="cut off"):
        patch.setattr(remotes.shutil, "copyfile", failing)
        transfer()
    assert Registry(root).find(key) is None and all(
        marker.with_suffix(".neff").exists() for marker in Path(root).rglob("*.done")
    )
    transfer()
    assert Registry(root).find(key)


@pytest.mark.parametrize(
    "name", ["../../escaped", "/tmp/escaped", "MODULE_a/../../../escaped", "0_REGISTRY/x", "linked/escaped"]
)
def test_a_pulled_manifest_cannot_write_outside_the_root(tmp_path, name):
    fill("remote", 512, "a")
    (Path("remote") / COMPILER / "linked").mkdir()
    (Path("remote") / COMPILER / "linked/escaped").touch()
    (Path("new") / COMPILER).mkdir(parents=True)
    (Path("new") / COMPILER / "linked").symlink_to(tmp_path)
    path = Registry("remote").entries()[0].manifest_path
    manifest = json.loads(path.read_text())
    path.write_text(json.dumps(manifest | {"files": {name: manifest["files"]["MODULE_a/model.done"]}}))
    with pytest.raises(Refused, match=r"points|leaves the cache"):
        neuron_po.cache_pull("remote", "new")
    assert not Path("escaped").exists()


def test_an_altered_remote_file_is_not_pulled():
    fill("remote", 512, "a")
    module("a", "model.neff", "remote").write_text("NEFF a")
    with pytest.raises(RunFailed, match=r"model\.neff in remote is altered"):
        neuron_po.cache_pull("remote", "new")


def test_doctor_names_each_problem_with_its_remedy(monkeypatch):
    monkeypatch.setenv("XLA_USE_BF16", "1")
    fill("cache", 512, "a")
    module("a", "model.neff").unlink()
    text = cli("doctor", "--cache-dir", "cache")
    assert (
        "would round the loss and the optimizer too" in text
        and "cache verify --repair" in text
        and "transformers" in text
    )
