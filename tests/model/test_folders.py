"""What a model's or an adapter's folder holds is used, or refused by name with a setting that then works."""

import re
import shlex
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForSequenceClassification

from neuron_po.errors import Refused
from neuron_po.job import load_job
from neuron_po.model.describe.config import load_config
from neuron_po.model.describe.peft_files import adapter_folder
from tests.support import any_model, named_families, parity, plain
from tests.support.exports import Opened, assert_same_logits, change_json, change_tensors, copy_of


def refused_until_ignored(named, model, type="dpo", **keys):
    with pytest.raises(Refused, match=named) as refusal:
        Opened(model, type, **keys)
    override = shlex.split(re.search(r"'ignore_files=.*'", str(refusal.value))[0])
    return Opened(model, type, ignore_files=load_job({"type": type, "model": "any"}, override).ignore_files, **keys)


def test_an_adapter_beside_the_weights_is_continued_or_left_out_but_never_passed_over(zoo):
    model, adapter = copy_of(zoo.model()), zoo.adapter(zoo.model())
    shutil.copytree(adapter, model, dirs_exist_ok=True)
    without = refused_until_ignored("also holds an adapter", model)
    assert_same_logits(plain.load(without.merge("without")), plain.load(zoo.model()))
    assert_same_logits(plain.load(Opened(model, adapter=str(model)).merge()), plain.load(model))
    with pytest.raises(Refused, match="also holds an adapter"):
        Opened(model, adapter=zoo.adapter(zoo.model(), seed=2))


def test_tensors_that_the_configuration_has_no_place_for_are_refused(zoo):
    model = copy_of(zoo.model())
    change_tensors(model / "model.safetensors", lambda old: old | {"model.rotary_emb.inv_freq": torch.ones(4)})
    Opened(model)
    change_json(model / "config.json", mlp_bias=False)
    refused_until_ignored("6 of its tensors, such as model.layers.0.mlp.down_proj.bias", model)


def test_a_head_of_two_labels_is_replaced_only_when_asked(zoo):
    AutoModelForSequenceClassification.from_pretrained(zoo.model(), num_labels=2).save_pretrained(copy_of(zoo.model()))
    merged = refused_until_ignored(r"score.weight \[2, 32\]", "model", "reward").merge()
    assert AutoModelForSequenceClassification.from_pretrained(merged).score.out_features == 1


def test_a_class_that_only_the_models_own_code_defines_is_refused(zoo):
    config = copy_of(zoo.model()) / "config.json"
    change_json(config, auto_map={"AutoModelForCausalLM": "modeling_llama.LlamaForCausalLM"})
    Opened("model")
    change_json(config, architectures=["Gated"], auto_map={"AutoModel": "team/code--modeling_gated.Gated"})
    refused_until_ignored("modeling_gated.py", "model")


def test_a_value_head_in_a_file_of_its_own_is_refused_for_a_reward_model(zoo):
    adapter = copy_of(zoo.adapter(zoo.model()), "adapter")
    (adapter / "value_head.safetensors").touch()
    Opened(zoo.model(), adapter=str(adapter))
    refused_until_ignored("value_head.safetensors", zoo.model(), "reward", adapter=str(adapter))


@pytest.mark.parametrize("prefix", ["model.", "language_model.model."])
def test_an_adapter_is_read_whatever_prefix_its_names_have(zoo, prefix):
    model, adapter = named_families.checkpoint(zoo, "gemma3"), Path("start").resolve()
    config = LoraConfig(target_modules=r".*language_model.*q_proj", init_lora_weights=False)
    adapted = get_peft_model(parity.load_plain(model), config)
    adapted.save_pretrained(adapter)
    change_json(adapter / "adapter_config.json", target_modules=["q_proj"])
    change_tensors(
        adapter / "adapter_model.safetensors",
        lambda old: {name.replace("model.language_model.", prefix): old[name] for name in old},
    )
    assert_same_logits(parity.load_plain(model, Opened(model, adapter=str(adapter)).adapter()), adapted)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"num_hidden_layers": 3}, "lacks a LoRA on model.layers.2"),
        ({"num_hidden_layers": 1}, "no place for its tensor base_model.model.model.layers.1"),
        ({"intermediate_size": 40}, r"is \[48, 4\], and should be \[40, 4\]"),
    ],
)
def test_another_models_adapter_is_refused(zoo, changes, reason):
    change_json(copy_of(zoo.model()) / "config.json", **changes)
    with pytest.raises(Refused, match=reason):
        Opened("model", adapter=zoo.adapter(zoo.model(), target_modules=".*_proj"))


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"modules_to_save": ["lm_head"]}, "lacks the whole lm_head"),
        ({"trainable_token_indices": [80]}, "lacks the trained token rows"),
        ({"target_modules": ".*_proj|.*embed_tokens"}, "lacks a LoRA on model.embed_tokens"),
        ({"target_modules": ["q_proj"]}, "which its adapter_config.json does not name"),
    ],
)
def test_an_adapter_whose_tensors_are_not_those_that_it_names_is_refused(zoo, changes, reason):
    adapter = copy_of(zoo.adapter(zoo.model()), "adapter")
    change_json(adapter / "adapter_config.json", **changes)
    with pytest.raises(Refused, match=reason):
        Opened(zoo.model(), adapter=str(adapter))


def test_ranks_and_alphas_by_layer_are_continued_and_exported(zoo):
    patterns = {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {r"layers\.1\..*": 3}, "use_rslora": True}
    adapted = get_peft_model(plain.load(zoo.model()), LoraConfig(init_lora_weights=False, **patterns))
    adapted.save_pretrained("start")
    opened = Opened(zoo.model(), adapter=str(Path("start").resolve()))
    assert_same_logits(plain.load(opened.merge()), adapted)
    assert_same_logits(plain.load(zoo.model(), opened.adapter()), adapted)


def test_a_quantized_checkpoint_is_tried_on_a_small_copy_like_any_other(zoo):
    model = any_model.save("cohere2", Path("model").resolve(), zoo.tokenizer("bpe"))
    change_json(Path(model, "config.json"), quantization_config={"quant_method": "bitsandbytes", "load_in_4bit": True})
    assert parity.model_spec_of(model).packing_mode.rows == "trees"


@pytest.mark.both_stacks
@pytest.mark.parametrize("opening", [load_config, adapter_folder])
@pytest.mark.parametrize(("code", "remedy"), [("GatedRepo", "Accept its licence"), ("RepoNotFound", "no such repos")])
def test_a_gated_or_missing_repository_is_explained(monkeypatch, opening, code, remedy):
    class Denying(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response_only(401)
            self.send_header("X-Error-Code", code)
            self.end_headers()

        do_HEAD = do_GET

    with HTTPServer(("127.0.0.1", 0), Denying) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr("huggingface_hub.file_download.HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        with pytest.raises(Refused, match=f"{remedy}.*hf auth login"):
            opening("team/model")
        server.shutdown()
