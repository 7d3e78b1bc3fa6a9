"""Checkpoints and adapters as they are found, read under the installed model's names and merged back."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForSequenceClassification, AutoTokenizer
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from neuron_po.errors import Refused
from neuron_po.exporting.files import require_exportable
from neuron_po.exporting.merging import round_stochastically
from neuron_po.model.describe.config import BEFORE_5
from neuron_po.model.describe.model_spec import REWARD_HEAD
from neuron_po.model.weights.adapter import unflatten
from neuron_po.model.weights.weights import Weights
from tests.support import any_model, parity, plain
from tests.support.exports import Opened, assert_same_logits, change_json, change_tensors, copy_of


@pytest.mark.both_stacks
@pytest.mark.parametrize("family", ["gpt_neox", "mixtral", "qwen3_moe", "gpt_oss"])
def test_what_transformers_renames_is_read_and_merged_under_the_stored_names(zoo, family):
    model = zoo.model(family)
    opened = Opened(model)
    for name, expected in plain.load(model).state_dict().items():
        assert torch.equal(opened.weights.read(name, torch.float32), expected)
    adapter = opened.trained(0.05).adapter()
    assert_same_logits(plain.load(opened.merge()), plain.load(model, adapter))
    assert load_file("merged/model.safetensors").keys() == load_file(f"{model}/model.safetensors").keys()


@pytest.mark.both_stacks
@pytest.mark.parametrize("family", ["gemma3", "t5"])
def test_a_wrapper_or_an_encoder_decoder_is_exported_as_its_base_was_saved(zoo, family):
    model = any_model.save(family, Path("model").resolve(), zoo.tokenizer("bpe"))
    Path(model, "preprocessor_config.json").write_text("{}")
    opened = Opened(model).trained(0.05)
    assert_same_logits(parity.load_plain(opened.merge()), parity.load_plain(model, opened.adapter()))
    before, after = (load_file(f"{folder}/model.safetensors") for folder in (model, "merged"))
    changed = [name for name in before if not torch.equal(before[name], after[name])]
    assert after.keys() == before.keys() and len(changed) == len(opened.model_spec.targets)
    assert not any("vision" in name for name in changed)
    assert Path("merged/preprocessor_config.json").exists() == (family == "gemma3")


@pytest.mark.both_stacks
def test_a_wrapper_whose_config_is_silent_on_tying_uses_its_own_head(zoo):
    model = Path(any_model.save("mistral3", Path("model").resolve(), zoo.tokenizer("bpe"), tie_word_embeddings=False))
    settings = json.loads((model / "config.json").read_text())
    for part in (settings, settings["text_config"]):
        part.pop("tie_word_embeddings", None)
    (model / "config.json").write_text(json.dumps(settings))
    opened = Opened(model)
    assert not opened.model_spec.tied
    assert_same_logits(parity.load_plain(opened.merge()), parity.load_plain(model))


def test_a_model_that_computes_with_its_pad_id_keeps_it(zoo):
    model = any_model.save("roberta", Path("model").resolve(), zoo.tokenizer("bpe"))
    assert_same_logits(parity.load_plain(Opened(model).merge()), parity.load_plain(model))


@pytest.mark.both_stacks
def test_experts_that_were_saved_as_one_tensor_are_read_and_exported(zoo):
    def fuse(tensors):
        for layer in ("model.layers.0", "model.layers.1"):
            old = f"{layer}.block_sparse_moe"
            gate, down, up = (
                torch.stack([tensors.pop(f"{old}.experts.{expert}.{name}.weight") for expert in range(4)])
                for name in ("w1", "w2", "w3")
            )
            tensors[f"{layer}.mlp.experts.gate_up_proj"] = torch.cat([gate, up], 1)
            tensors[f"{layer}.mlp.experts.down_proj"] = down
            tensors[f"{layer}.mlp.gate.weight"] = tensors.pop(f"{old}.gate.weight")
        return tensors

    change_tensors(copy_of(zoo.model("mixtral")) / "model.safetensors", fuse)
    assert_same_logits(plain.load(Opened("model").merge()), plain.load(zoo.model("mixtral")))


def test_mxfp4_experts_are_widened_as_transformers_widens_them(zoo):
    model, name = copy_of(zoo.model("gpt_oss")), "model.layers.0.mlp.experts.gate_up_proj"
    torch.manual_seed(0)
    pairs = torch.randint(256, (4, 24, 1, 16), dtype=torch.uint8)
    exponents = torch.randint(120, 128, (4, 24, 1), dtype=torch.uint8)
    packed = {f"{name}_blocks": pairs, f"{name}_scales": exponents}
    change_tensors(model / "model.safetensors", lambda old: {key: old[key] for key in old.keys() - {name}} | packed)
    change_json(model / "config.json", quantization_config={"quant_method": "mxfp4"})
    opened, expected = Opened(model), convert_moe_packed_tensors(pairs, exponents).float()
    assert torch.equal(opened.weights.read(name, torch.float32, np.array([4, 5]), 2), expected[..., 4:6])
    assert torch.equal(plain.load(opened.merge()).get_parameter(name), expected)


def test_one_file_wins_over_a_leftover_index_as_in_transformers(zoo, capsys):
    model = copy_of(zoo.model(seed=1, shard_size="30KB"))
    shutil.copy(f"{zoo.model()}/model.safetensors", model)
    assert torch.equal(Weights(str(model)).read("lm_head.weight", torch.float32), plain.load(model).lm_head.weight)
    assert "the index is not used" in " ".join(capsys.readouterr().err.split())


def test_the_stop_ids_in_config_json_are_kept(zoo):
    model = copy_of(zoo.model())
    (model / "generation_config.json").unlink()
    change_json(model / "config.json", eos_token_id=[0, 7])
    loaded = plain.load(Opened(model).merge())
    assert loaded.generation_config.eos_token_id == loaded.config.eos_token_id == [2, 0, 7]


def test_a_head_of_its_own_in_a_model_called_tied_is_refused(zoo):
    change_json(copy_of(zoo.model()) / "config.json", tie_word_embeddings=True)
    with pytest.raises(Refused, match="Set tie_word_embeddings to false"):
        Opened("model")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("generation_config.json", "{"),
        ("generation_config.json", '{"eos_token_id": "</s>"}'),
        ("generation_config.json", '{"max_new_tokens": -1}'),
        ("config.json", "[]"),
    ],
)
def test_a_broken_file_is_named_before_training(zoo, name, text):
    (copy_of(zoo.model()) / name).write_text(text)
    with pytest.raises(Refused, match=name):
        opened = Opened("model")
        require_exportable(opened.model_spec, opened.renderer, opened.weights, merged=False)


def test_stochastic_rounding_keeps_the_mean_and_what_is_exact():
    values = torch.tensor([1.0, -3.0, 0.0, 1 + 2**-10, -1 - 2**-10]).repeat(20_000, 1)
    rounded = round_stochastically(values, seed=0).float()
    assert torch.equal(rounded[:, :3], values[:, :3])
    assert set(rounded[:, 3].tolist()) == {1.0, 1 + 2**-7}
    torch.testing.assert_close(rounded.mean(0), values[0], atol=2**-10 / 10, rtol=0)


def test_a_bfloat16_merge_keeps_a_small_update_and_gives_the_same_bytes_twice(zoo):
    opened = Opened(zoo.model())
    base = load_file(f"{opened.merge('base', 'bfloat16')}/model.safetensors")
    opened.flat = torch.zeros_like(opened.flat)
    opened.trained(0.002)
    files = [Path(opened.merge(folder, "bfloat16"), "model.safetensors") for folder in ("first", "second")]
    assert files[0].read_bytes() == files[1].read_bytes()
    merged, adapter = load_file(files[0]), unflatten(opened.model_spec.trainable(), opened.flat)
    wanted, kept = [], []
    for target in opened.model_spec.targets:
        wanted.append((target.scaling * adapter[target.b] @ adapter[target.a]).flatten())
        kept.append((merged[f"{target.module}.weight"].float() - base[f"{target.module}.weight"].float()).flatten())
    wanted, kept = torch.cat(wanted), torch.cat(kept)
    assert float(kept @ wanted / (wanted @ wanted)) == pytest.approx(1, abs=0.1)


def classifier(zoo, labels):
    model = AutoModelForSequenceClassification.from_pretrained(zoo.model(), num_labels=labels, pad_token_id=0)
    model.save_pretrained(copy_of(zoo.model()))
    return model


def test_a_classifiers_adapter_as_trl_saves_it_is_continued(zoo):
    adapted = get_peft_model(classifier(zoo, 1), LoraConfig(task_type="SEQ_CLS", target_modules=["q_proj"]))
    adapted.save_pretrained("adapter")
    change_json(Path("adapter/adapter_config.json"), modules_to_save=["classifier", "score", "pre_classifier"])
    opened = Opened("model", "reward", adapter=str(Path("adapter").resolve()))
    assert torch.equal(unflatten(opened.model_spec.trainable(), opened.flat)[REWARD_HEAD], adapted.score.weight)


def with_pad_token(zoo, folder):
    tokenizer = AutoTokenizer.from_pretrained(zoo.model())
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    tokenizer.save_pretrained(folder)
    return tokenizer


@pytest.mark.both_stacks
@pytest.mark.parametrize("tied", [False, True])
def test_an_adapter_with_resized_tables_is_continued(zoo, tied):
    model, adapter = zoo.model(tie_word_embeddings=tied), Path("adapter").resolve()
    resized = plain.load(model)
    resized.resize_token_embeddings(len(with_pad_token(zoo, adapter)), mean_resizing=False)
    adapted = get_peft_model(resized, LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    adapted.save_pretrained(adapter, save_embedding_layers=True)
    assert_same_logits(plain.load(Opened(model, adapter=str(adapter)).merge()), adapted)
    change_tensors(adapter / "adapter_model.safetensors", lambda old: {name: 1.5 * old[name] for name in old})
    opened = Opened(model, adapter=str(adapter))
    adapted.load_adapter(adapter, "default")
    assert_same_logits(plain.load(opened.merge("changed")), adapted)
    resized = plain.load(model)
    resized.resize_token_embeddings(opened.model_spec.config.vocab_size, mean_resizing=False)
    if tied or not BEFORE_5:
        assert_same_logits(PeftModel.from_pretrained(resized, opened.adapter("exported")), adapted)


@pytest.mark.parametrize("type", ["dpo", "reward"])
def test_every_exported_id_has_a_row(zoo, type):
    model = copy_of(zoo.model())
    with_pad_token(zoo, model)
    change_json(model / "config.json", bos_token_id=9999)
    change_json(model / "generation_config.json", bos_token_id=9999, eos_token_id=[1, 9999])
    opened = Opened(model, type)
    loaded = opened.model_spec.auto_class.from_pretrained(opened.merge())
    rows = loaded.get_input_embeddings().num_embeddings
    assert loaded.config.pad_token_id == AutoTokenizer.from_pretrained("merged").pad_token_id < rows
    assert not any(
        "9999" in path.read_text() for path in Path("merged").glob("*config.json") if "token" not in path.name
    )


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"init_lora_weights": "lora_ga"}, "lora_ga, a method that changes the base"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa_niter_4, a method that changes the base"),
        ({"kasa_config": {"beta": 1}}, "kasa_config"),
    ],
)
def test_an_adapter_that_is_no_plain_lora_is_refused_by_name(zoo, changes, named):
    adapter = copy_of(zoo.adapter(zoo.model()), "adapter")
    change_json(adapter / "adapter_config.json", **changes)
    with pytest.raises(Refused, match=named):
        Opened(zoo.model(), adapter=str(adapter))
