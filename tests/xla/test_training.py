"""Training on real torch-xla, with its CPU plugin."""

import math
import shutil
import sys
from pathlib import Path

import pytest
from datasets import Dataset

import neuron_po
from neuron_po.model.network import attention as forest
from tests.support import plain, tiny, trees
from tests.support.plain import Curve
from tests.support.processes import call, cli
from tests.xla.tracing import logged_graphs


def on_xla(job, *words, **options):
    cli("train", job, "backend=xla", "--overwrite", *words, **options)
    return Curve.of_run(job["output_dir"])


@pytest.mark.parametrize(("objective", "mode"), [("dpo", "traced"), ("kto", "replay")])
def test_four_steps_match_the_plain_implementation(job, zoo, objective, mode):
    made = job(objective, adapter=zoo.adapter(zoo.model()), train__weight_decay=0.1, replay=mode == "replay")
    on_xla(made).assert_close(plain.train(made))


@pytest.mark.parametrize(
    ("names", "replay"), [(("pairs", "plackett_luce", "reward"), False), (("rankings", "coupled", "kto", "sft"), True)]
)
def test_random_trees_match_plain_sequences(job, zoo, names, replay):
    jobs = [trees.case(job, zoo, name, backend="xla", replay=replay) for name in names]
    call(trees.check_against_plain, jobs, (0, 1))


def test_attention_in_fixed_blocks_matches_plain_sequences(job, zoo):
    call(trees.check_against_plain, [trees.case(job, zoo, "one row", backend="xla")], (0,), before=use_short_blocks)


def test_a_head_that_sees_part_of_each_row_matches_the_plain_implementation(job, zoo):
    made = job(adapter=zoo.adapter(zoo.model()), shape=[2, 64], scored_tokens=24, train__gradient_checkpointing=True)
    on_xla(made).assert_close(plain.train(made))
    scores = cli("score", made["output_dir"], "backend=xla", "scored_tokens=4", "--output", "scores.jsonl", status=2)
    assert "Add scored_tokens=null" in scores.err


def use_short_blocks():
    forest.LEAST_FIXED_BLOCK = 20


def test_a_loss_on_the_host_meets_the_same_dropout_masks(job, zoo):
    call(trees.check_dropout, trees.case(job, zoo, "pairs", backend="xla", lora__dropout=0.3, shape=[1, 32]))


@pytest.mark.parametrize(
    ("objective", "changes"),
    [
        ("sft", {"dataset__chat_template": "phi_3"}),
        (
            "dpo",
            {
                "loss__type": ["ipo", "orpo", "discopop", "hinge", "exo_pair"],
                "loss__ld_alpha": 0.5,
                "loss__use_weighting": True,
            },
        ),
    ],
)
def test_other_objectives_match_the_cpu(job, objective, changes):
    made = job(objective, **changes, shape=[1, 128])
    neuron_po.train(made)
    expected = Curve.of_run("run")
    on_xla(made).assert_close(expected)


@pytest.mark.parametrize(
    ("objective", "changes", "graphs"),
    [("kto", {}, 4), ("dpo", {"shape": [1, 16], "context": 48, "lora__dropout": 0.1}, 8)],
)
def test_a_run_on_other_data_executes_only_precompiled_graphs(job, tmp_path, objective, changes, graphs):
    bare = tmp_path / "no-weights"
    shutil.copytree(job()["model"], bare, ignore=shutil.ignore_patterns("*.safetensors"))
    made = job(objective, backend="xla", **changes)
    result = cli(
        "precompile",
        made,
        "dataset.train=absent.jsonl",
        f"model={bare}",
        "--json",
        env={"XLA_SAVE_TENSORS_FILE": tmp_path / "before"},
    ).json()
    assert (result["graphs"], result["compiled"]) == (graphs, graphs)
    assert not (tmp_path / "run").exists() and not (tmp_path / "home" / "scores").exists()
    other = job(
        objective, backend="xla", dataset__train=tiny.rows(objective, 19, seed=7), dataset__eval=0.25, **changes
    )
    overrides = (
        "loss.beta=1",
        "train.learning_rate=1e-3",
        "train.seed=1",
        "lora.alpha=4",
        "train.warmup_ratio=0.3",
        "train.save_steps=1",
    )
    cli(
        "train",
        other,
        *overrides,
        "train.eval_steps=2",
        "--require-cache",
        env={"XLA_SAVE_TENSORS_FILE": tmp_path / "after"},
    )
    ran = logged_graphs(tmp_path / "after")
    assert len(ran) > 12 and len(set(ran)) == graphs and set(ran) == set(logged_graphs(tmp_path / "before"))
    assert cli("precompile", made, "--json").json() == result | {"compiled": 0}


def test_checkpointing_changes_no_number_and_adds_no_graph_even_with_dropout(job, zoo, tmp_path):
    made = job(adapter=zoo.adapter(zoo.model()), lora__dropout=0.3)
    expected = on_xla(made)
    on_xla(made, "train.gradient_checkpointing=true", env={"XLA_SAVE_TENSORS_FILE": tmp_path / "log"}).assert_close(
        expected
    )
    assert len(set(logged_graphs(tmp_path / "log"))) == 4


def test_replay_runs_what_was_precompiled_and_an_edited_loss_needs_no_new_graph(job):
    Path("mine.py").write_text("first = lambda a: a.score.sum()\nsecond = lambda a: -a.log_ratio[:, 0].mean()")
    made = job(backend="xla", replay=True, train__gradient_checkpointing=True, loss={"function": "mine.py:first"})
    cli("precompile", made)
    assert on_xla(made, "loss.function=mine.py:second", "--require-cache").losses[0] == pytest.approx(0, abs=1e-5)


def test_replay_falls_back_to_tracing_and_says_so(job):
    made = job(backend="xla", replay="auto", dataset__chat_template="none")
    assert "each batch is traced" in neuron_po.plan(made, overrides=["lora.dropout=0.1"])["warnings"][0]
    assert "no absent_call, so each batch is traced" in cli("train", made, before=need_a_call_that_is_absent).err


def need_a_call_that_is_absent():
    from neuron_po.backends import xla

    xla._PRIVATE_CALLS += ("absent_call",)


def test_a_separate_reference_adds_one_graph(job, zoo):
    made = job(backend="xla", reference={"model": zoo.model("qwen3")})
    assert cli("precompile", made, "--json").json()["graphs"] == 5
    assert on_xla(made, "--require-cache").losses[0] != pytest.approx(math.log(2), abs=1e-3)


def test_train_fills_a_cold_cache_and_require_cache_refuses_one(job):
    made = job(backend="xla")
    assert "holds no record" in cli("train", made, "--require-cache", status=2).err
    assert "Compiling now" in cli("train", made).err
    assert neuron_po.plan(made)["cached"]
    refusal = cli("train", made, "shape=[1,128]", "--require-cache", "--overwrite", status=2).err
    assert "cached at shape [1,64]; you asked for [1,128]" in refusal
    assert Path("run/adapter").is_dir()


def test_train_warns_of_rows_that_are_mostly_padding(job):
    made = job(backend="xla", shape=[1, 1024])
    warning = f"only {neuron_po.plan(made)['fill']:.0%} of token slots hold text. shape="
    assert warning in cli("train", made, "train.max_steps=1").err


def test_require_cache_fails_on_a_graph_outside_the_manifest(job):
    made = job(backend="xla")
    cli("precompile", made)
    assert "outside the manifest" in cli("train", made, "--require-cache", status=1, before=change_the_loss).err


def change_the_loss():
    from neuron_po.objectives.pair_losses import PAIR_LOSSES

    PAIR_LOSSES["sigmoid"] = PAIR_LOSSES["hinge"]


def test_several_ranks_on_the_cpu_plugin_are_refused(job):
    assert "silently drops all-reduces" in cli("train", job(backend="xla"), ranks=2, status=2).err


def test_a_run_from_two_cpu_ranks_finishes_on_xla(job, zoo):
    made = job("kto", adapter=zoo.adapter(zoo.model()), train__save_steps=2)
    cli("train", made, "tensor_parallel_size=2", ranks=2)
    expected = Curve.of_run("run")
    tiny.rewind("run", 2)
    assert "Resuming after step 2" in cli("train", made, "backend=xla").err
    Curve.of_run("run").assert_close(expected)


def train_from_python(job):
    logged = []
    result = neuron_po.train(job, Dataset.from_list(tiny.rows(count=8)), on_log=logged.append)
    assert result.steps == 2 and logged == result.log_history[:-1] and "torch_xla" not in sys.modules


def test_python_callers_get_a_process_of_its_own(job):
    call(train_from_python, job(backend="xla"))


def test_the_self_test_compares_tracing_and_replay_with_the_cpu():
    cases = cli("doctor", "--self-test", "--quick", "--backend", "xla", "--json").json()["self_test"]
    assert [("replay=true" in case["case"], case["passed"]) for case in cases] == [(False, True), (True, True)]


@pytest.mark.parametrize("remote", ["s3"], indirect=True)
def test_a_team_compiles_once_and_shares(job, remote):
    made = job(backend="xla", cache_remote=remote)
    cli("precompile", made)
    assert cli("cache", "pull", remote, "--cache-dir", "pulled", "--json").json()["keys"] == [], "pushed unasked"
    cli("precompile", made, "--push")
    cli("cache", "pull", remote, "--cache-dir", "pulled")
    cli("train", made, "cache_dir=pulled", "cache_remote=null", "--require-cache")
    assert cli("precompile", made, "cache_dir=empty", "--json").json()["compiled"] == 0
