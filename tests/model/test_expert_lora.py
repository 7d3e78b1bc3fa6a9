"""LoRA on routed experts, against PEFT under whichever transformers is installed."""

import json
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file

from neuron_po.errors import Refused
from neuron_po.model.describe.config import BEFORE_5
from neuron_po.model.weights.adapter_files import flatten
from tests.support import parity
from tests.support.exports import Opened, assert_same_logits, change_json, change_tensors

STACKS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


def by_peft(model, family, **changes):
    """A random LoRA on attention and on the experts, in the form that the installed versions give it."""
    names = {"qwen3_moe": ["gate_proj", "up_proj", "down_proj"], "mixtral": ["w1", "w2", "w3"]}.get(family)
    if BEFORE_5 and names:
        targets = {"target_modules": ["q_proj", *names]}
    else:
        targets = {"target_modules": ["q_proj"], "target_parameters": STACKS}
    torch.manual_seed(1)
    config = LoraConfig(r=2, lora_alpha=1, init_lora_weights=False, **targets | changes)
    adapted = get_peft_model(parity.load_plain(model), config).eval()
    adapted.save_pretrained("start")
    return adapted, str(Path("start").resolve())


def assert_exports_are(opened, expected):
    assert_same_logits(parity.load_plain(opened.merge()), expected)
    assert_same_logits(parity.load_plain(opened.model_spec.source, opened.adapter()), expected)
    assert torch.equal(flatten(opened.model_spec, load_file("adapter/adapter_model.safetensors")), opened.flat)


@pytest.mark.both_stacks
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_an_adapter_of_pefts_has_its_gradient_whole_and_sharded_and_is_exported(zoo, family):
    model = zoo.model(family)
    adapted, start = by_peft(model, family)
    expected, model_spec = parity.plain_result(adapted), parity.model_spec_of(model, start)
    parity.ours(model_spec).assert_close(expected)
    parity.ours(model_spec, 2, checkpointing=True).assert_close(expected)
    assert_exports_are(Opened(model, adapter=start), adapted)


@pytest.mark.both_stacks
@pytest.mark.parametrize(
    ("family", "lora", "quantization"),
    [
        ("qwen3_moe", {"rank": 6, "dropout": 0.1}, None),
        ("mixtral", {"rank": 4}, "nf4"),
        ("gpt_oss", {"rank": 4}, None),
        ("mixtral", {"expert_rank": 2, "target_modules": ["k_proj", "layers.1.mlp.experts"]}, None),
    ],
)
def test_a_new_adapter_gives_its_scores_in_peft_and_when_merged(zoo, family, lora, quantization):
    opened = Opened(zoo.model(family), lora=lora, quantization=quantization)
    assert {target.rank for target in opened.model_spec.targets if target.experts} == {2}
    base = opened.merge("base")
    scores = parity.ours(opened.trained(0.05).model_spec, 2, whole=opened.flat).scores
    for model in (parity.load_plain(base, opened.adapter()), parity.load_plain(opened.merge())):
        torch.testing.assert_close(parity.plain_scores(model), scores, atol=1e-5, rtol=1e-5)
    assert torch.equal(Opened(zoo.model(family), adapter=str(Path("adapter").resolve())).flat, opened.flat)


@pytest.mark.both_stacks
@pytest.mark.parametrize("swapped", [False, True], ids=["PEFT 0.19.1", "PEFT 0.18"])
def test_one_lora_on_a_stack_of_experts_is_read_under_either_transformers(zoo, swapped):
    model, (_, start) = zoo.model("mixtral"), by_peft(zoo.model("mixtral"), "", target_parameters=None)
    weights, added = load_file(f"{model}/model.safetensors"), {}
    torch.manual_seed(0)
    for layer in ("model.layers.0", "model.layers.1"):
        for module, names, inputs, outputs in (("experts.base_layer", "13", 32, 96), ("experts", "2", 48, 32)):
            a, b = torch.randn(4, 2, inputs) / 8, torch.randn(4, outputs, 2) / 8
            for expert, update in enumerate(0.5 * b @ a):
                for name, part in zip(names, update.chunk(len(names)), strict=True):
                    key = f"{layer}.block_sparse_moe.experts.{expert}.w{name}.weight"
                    weights[key] = weights[key] + part
            a, b = (b.mT, a.mT) if swapped else (a, b)
            added[f"base_model.model.{layer}.mlp.{module}.lora_A.weight"] = a.flatten(0, 1).contiguous()
            added[f"base_model.model.{layer}.mlp.{module}.lora_B.weight"] = b.permute(1, 2, 0).flatten(1).contiguous()
    change_tensors(Path(start, "adapter_model.safetensors"), lambda old: {key: 0 * old[key] for key in old} | added)
    change_json(Path(start, "adapter_config.json"), target_parameters=STACKS)
    opened = Opened(model, adapter=start)
    torch.testing.assert_close(load_file(f"{opened.merge()}/model.safetensors"), weights)
    expected = parity.plain_scores(parity.load_plain("merged"))
    torch.testing.assert_close(parity.ours(opened.model_spec, 2).scores, expected, atol=1e-5, rtol=1e-5)


@pytest.mark.both_stacks
def test_a_routers_lora_is_kept_and_stays_frozen(zoo):
    model = zoo.model("mixtral")
    adapted, start = by_peft(model, "mixtral", target_modules="all-linear", target_parameters=None)
    opened = Opened(model, adapter=start)
    assert len(opened.model_spec.router_targets) == 2
    expected = parity.plain_result(adapted)
    expected.gradient = {name: value for name, value in expected.gradient.items() if ".gate." not in name}
    parity.ours(opened.model_spec).assert_close(expected)
    assert_exports_are(opened, adapted)


@pytest.mark.parametrize(
    ("lora", "projections"),
    [
        ({"expert_rank": 0}, []),
        ({"target_modules": "linear-names"}, []),
        ({"target_modules": ["q_proj", "down_proj"]}, ["down_proj"]),
        ({"target_modules": ["mlp.experts.gate_up_proj"]}, ["gate_proj", "up_proj"]),
        ({"target_modules": r".*experts\.\d+\.(gate|up)_proj"}, ["gate_proj", "up_proj"]),
    ],
)
def test_experts_are_chosen_by_any_of_their_names(zoo, lora, projections):
    opened = Opened(zoo.model("qwen3_moe"), lora=lora)
    assert [target.projection for target in opened.model_spec.targets if target.experts] == 2 * projections
    listed = json.loads(Path(opened.adapter(), "adapter_config.json").read_text())["target_modules"]
    assert [name for name in ("gate_proj", "up_proj", "down_proj") if name in listed] == projections


@pytest.mark.parametrize(
    ("lora", "reason"),
    [
        ({"target_modules": ["q_proj", "gate"]}, "routers stay frozen"),
        ({"target_modules": ["up_proj"]}, "only together"),
        ({"target_modules": ["down_proj"], "expert_rank": 0}, "lora.expert_rank is 0"),
    ],
)
def test_what_cannot_be_adapted_is_refused(zoo, lora, reason):
    with pytest.raises(Refused, match=reason):
        Opened(zoo.model("qwen3_moe"), lora=lora)
