"""One family of each kind trains as plain transformers and PEFT do. tests/sweeps/families.py holds them all."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig

import neuron_po
from neuron_po.model.describe.model_spec import ModelSpec
from neuron_po.model.probe.probe import packing_mode_of
from tests.support import any_model, named_families, parity, plain, tiny
from tests.support.named_families import NAMED
from tests.support.runs import run

pytestmark = pytest.mark.both_stacks
KINDS = (*tiny.FAMILIES, "phi4_mini", "olmo2", "gemma3", "gemma4_text", "gpt2", "lfm2", "bloom", "flan_t5")


@pytest.mark.parametrize("name", [name for name in KINDS if name in NAMED])
def test_loss_and_gradient_match_whole_and_sharded(zoo, tmp_path, name):
    named_families.check_gradient(zoo, name, tmp_path)


@pytest.mark.parametrize("name", ["gemma3", "lfm2", "flan_t5"])
def test_exports_give_the_trained_scores(job, zoo, name):
    parity.check_exports(job(model=named_families.checkpoint(zoo, name), train__max_steps=1))


@pytest.mark.parametrize(("family", "ranks"), [("llama", 4), ("olmo2", 8)])
def test_nine_heads_and_an_odd_vocabulary_are_padded_and_copied(zoo, tmp_path, family, ranks):
    model = zoo.model(family, **tiny.NINE_HEADS, shard_size="20KB")
    assert len(list(Path(model).glob("*.safetensors"))) > 2
    expected = parity.plain(model, tmp_path)
    parity.ours(parity.model_spec_of(model, tmp_path), ranks).assert_close(expected)


def test_a_run_on_two_copies_of_two_shards_matches(job, zoo):
    model = zoo.model(**tiny.NINE_HEADS)
    made = job(model=model, adapter=zoo.adapter(model))
    run(made, 4, 2).assert_close(plain.train(made))


def test_a_run_with_one_sequence_a_row_matches(job, zoo):
    model = zoo.model("bloom")
    made = job("kto", model=model, adapter=zoo.adapter(model), shape=[2, 32])
    run(made).assert_close(plain.train(made))


def test_a_head_in_many_blocks_matches(zoo, tmp_path, monkeypatch):
    monkeypatch.setattr("neuron_po.model.network.network.head_block", lambda choice: 1)
    expected = parity.plain(zoo.model("gemma2"), tmp_path)
    parity.ours(parity.model_spec_of(zoo.model("gemma2"), tmp_path)).assert_close(expected)


def test_a_wrapper_trains_its_text_tower_only(job, zoo):
    neuron_po.train(job(model=named_families.checkpoint(zoo, "gemma3"), lora__target_modules="q_proj"))
    names = load_file("run/adapter/adapter_model.safetensors")
    assert names and all(".language_model." in name for name in names)


def test_longrope_is_cut_where_its_frequencies_would_change(job, zoo):
    model = named_families.checkpoint(zoo, "phi4_mini")
    assert parity.model_spec_of(model).longest_sequence == 32
    rows = [{"prompt": "a" + " cat" * 40, "chosen": " yes", "rejected": " no"}]
    (scored,) = neuron_po.score(job(model=model, dataset__train=rows))
    assert scored["truncated"]


def test_plan_gives_the_treatment_and_its_reason_without_weights(job, zoo, tmp_path):
    model = any_model.save("lfm2", tmp_path / "model", zoo.tokenizer("bpe"))
    (tmp_path / "model" / "model.safetensors").unlink()
    state = torch.get_rng_state()
    packing_mode = neuron_po.plan(job(model=model))["treatment"]
    assert packing_mode["name"] == "one sequence a row"
    assert "conv layers" in packing_mode["reason"] and "padded" in packing_mode["cost"]
    assert torch.equal(torch.get_rng_state(), state)
    with pytest.raises(neuron_po.Refused, match="lfm2 models run unsharded only"):
        neuron_po.plan(job(model=model, tensor_parallel_size=2))


def test_the_probe_takes_no_deep_models_rounding_for_a_fault():
    config = AutoConfig.for_model("qwen3_next", num_hidden_layers=48)
    assert packing_mode_of(ModelSpec("/model", config, None, None, None, reward=False)).rows == "sequences"


def test_experts_that_no_machine_could_hold_are_described_without_memory():
    config = AutoConfig.for_model(
        "gpt_oss", num_hidden_layers=1, layer_types=["full_attention"], num_local_experts=2**16
    )
    shapes = ModelSpec("/model", config, None, None, None, reward=False).parameters
    assert shapes["model.layers.0.mlp.experts.down_proj"] == (2**16, 2880, 2880)


@pytest.mark.parametrize(
    ("model_type", "changes", "reason"),
    [
        ("bert", {"is_decoder": False}, "a causal model ignores padding"),
        ("vit", None, "no language model of this type"),
    ],
)
def test_what_is_no_causal_model_is_refused_by_name(zoo, tmp_path, model_type, changes, reason):
    if changes:
        any_model.save(model_type, tmp_path, zoo.tokenizer("bpe"), **changes)
    else:
        (tmp_path / "config.json").write_text(f'{{"model_type": "{model_type}"}}')
    with pytest.raises(neuron_po.Refused, match=rf"\({model_type}\) is not supported: .*{reason}"):
        parity.model_spec_of(str(tmp_path))


@pytest.mark.parametrize(
    ("targets", "adapted"),
    [("q_proj, v_proj", 4), (r"model\.layers\.0\.(mlp|self_attn)\.(up|o)_proj", 2), (["layers.1.mlp.up_proj"], 1)],
)
def test_target_modules_are_names_or_one_pattern(job, targets, adapted):
    neuron_po.train(job(lora__target_modules=targets, train__max_steps=1))
    assert len(load_file("run/adapter/adapter_model.safetensors")) == 2 * adapted
