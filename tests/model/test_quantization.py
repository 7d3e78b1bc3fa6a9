"""4-bit and 8-bit frozen weights, against bitsandbytes' own rounding and files."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from bitsandbytes import functional as bnb
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, BitsAndBytesConfig

import neuron_po
from neuron_po.backends.eager import Backend
from neuron_po.backends.selection import Choice
from neuron_po.errors import Refused
from neuron_po.model.describe.config import load_config
from neuron_po.model.network.network import Network
from neuron_po.model.network.quantized_layers import QuantizedLinear, QuantizedWeight, held_bytes
from neuron_po.model.network.sharding import Shard
from neuron_po.model.weights.codes import to_int8, to_nf4
from neuron_po.model.weights.weights import Weights
from tests.support import parity, plain, tiny
from tests.support.exports import Opened, assert_same_logits
from tests.support.plain import Curve

LAYER = re.compile(r".*\.(\w+_proj|w[123]|c_attn|c_fc)(\.weight)?")


def by_bitsandbytes(weight, kind):
    if kind == "nf4":
        return bnb.dequantize_4bit(*bnb.quantize_4bit(weight.float().contiguous(), blocksize=64, quant_type="nf4"))
    codes, scales, _ = bnb.int8_vectorwise_quant(weight.half().flatten(0, -2))
    return bnb.int8_vectorwise_dequant(codes, scales).view(weight.shape)


def rounded_copy(model, kind):
    """A full-precision checkpoint that holds what bitsandbytes makes of this one's layers."""
    folder = Path(shutil.copytree(model, "rounded")).resolve()
    tensors = load_file(folder / "model.safetensors")
    for name in filter(LAYER.fullmatch, tensors):
        turned = torch.t if ".c_" in name else torch.clone
        tensors[name] = turned(by_bitsandbytes(turned(tensors[name]), kind)).contiguous()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return str(folder)


def model_spec_of(model, kind, adapter=None):
    return parity.model_spec_of(model, adapter, kind)


def on_cpu(precision="float32"):
    return Backend(Choice("cpu", "a test", precision))


@pytest.mark.parametrize("shape", [(300, 512), (7, 50)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_weights_are_rounded_as_bitsandbytes_rounds_them(shape, dtype):
    weight = (torch.randn(shape, generator=torch.Generator().manual_seed(0)) * 0.02).to(dtype)
    weight[2:5] = 0
    assert torch.equal(to_nf4(weight).dequantized(), by_bitsandbytes(weight, "nf4"))
    torch.testing.assert_close(to_int8(weight).dequantized(), by_bitsandbytes(weight, "int8"), atol=0, rtol=1e-6)


@pytest.mark.parametrize("gathers", [True, False])
def test_a_layer_multiplies_by_the_dequantized_weight_and_keeps_no_copy_of_it(gathers):
    torch.manual_seed(0)
    coded, backend, kept = to_nf4(torch.randn(6, 33)), on_cpu(), []
    backend.gathers_cheaply = gathers
    layer, hidden = QuantizedLinear(QuantizedWeight(coded, backend)), torch.randn(5, 33, requires_grad=True)
    assert torch.equal(layer.weight, coded.dequantized())
    with torch.autograd.graph.saved_tensors_hooks(kept.append, lambda _: None):
        output = layer(hidden)
    output.sum().backward()
    torch.testing.assert_close(hidden.grad, coded.dequantized().sum(0).expand(5, -1))
    assert not kept


@pytest.mark.both_stacks
@pytest.mark.parametrize(
    ("family", "sizes", "kind", "ranks"),
    [
        ("llama", tiny.NINE_HEADS, "nf4", 2),
        ("phi3", {}, "int8", 2),
        ("mixtral", {}, "nf4", 2),
        ("gpt_oss", {}, "nf4", 2),
        ("gpt2", {}, "nf4", 1),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_gradient_and_the_merged_model_are_those_of_the_rounded_weights(zoo, family, sizes, kind, ranks):
    model = zoo.model(family, **sizes)
    rounded = rounded_copy(model, kind)
    expected = parity.plain(rounded, "adapter")
    parity.ours(model_spec_of(model, kind, "adapter"), ranks).assert_close(expected)
    merged = Opened(model, quantization=kind, adapter=str(Path("adapter").resolve())).merge()
    assert_same_logits(parity.load_plain(merged), parity.load_plain(rounded, "adapter"))


def saved_by_bitsandbytes(model, **settings):
    """The folder, and each quantized weight as bitsandbytes widens it."""
    config = BitsAndBytesConfig(**settings)
    loaded = AutoModelForCausalLM.from_pretrained(model, quantization_config=config, device_map="cpu")
    folder = Path(shutil.copytree(model, "saved")).resolve()
    loaded.save_pretrained(folder)
    dequantized = {}
    for name, weight in loaded.named_parameters():
        if getattr(weight, "quant_state", None) is not None:
            dequantized[name] = bnb.dequantize_4bit(weight.data, weight.quant_state)
        elif weight.dtype == torch.int8:
            dequantized[name] = bnb.int8_vectorwise_dequant(weight.data, weight.SCB)
    return str(folder), dequantized


NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}


@pytest.mark.both_stacks
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", NF4 | {"bnb_4bit_use_double_quant": True}),
        ("llama", {"load_in_4bit": True, "llm_int8_skip_modules": ["model.layers.1.mlp"]}),
        ("llama", {"load_in_8bit": True}),
        ("mixtral", NF4),
    ],
    ids=["double", "fp4 with skipped layers", "int8", "mixture"],
)
def test_a_checkpoint_that_bitsandbytes_saved_trains_sharded_on_its_own_codes(zoo, family, settings):
    saved, dequantized = saved_by_bitsandbytes(zoo.model(family), **settings)
    merged = Opened(saved).merge()
    assert "quantization_config" not in json.loads(Path(merged, "config.json").read_text())
    exported = plain.load(merged).state_dict()
    assert len(dequantized) >= 8
    torch.testing.assert_close({name: exported[name].to(dequantized[name].dtype) for name in dequantized}, dequantized)
    expected, model_spec = parity.plain(merged, "adapter"), model_spec_of(saved, None, "adapter")
    assert model_spec.quantization.names >= {name for name in dequantized if LAYER.fullmatch(name)}
    parity.ours(model_spec, ranks=2).assert_close(expected)


def test_a_second_rounding_and_other_methods_are_refused_by_name(zoo):
    saved, _ = saved_by_bitsandbytes(zoo.model(), **NF4)
    with pytest.raises(Refused, match="saved in nf4, and int8 would round it a second time"):
        model_spec_of(saved, "int8")
    path = Path(saved, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": {"quant_method": "awq"}}))
    with pytest.raises(Refused, match="quantized with awq"):
        load_config(saved)


def test_nf4_layers_take_under_a_third_of_bfloat16_and_what_the_estimate_says(zoo):
    model = zoo.model(hidden_size=128, intermediate_size=256)
    model_spec = model_spec_of(model, "nf4")
    network, quantization = Network(model_spec, on_cpu("bfloat16"), Weights(model)), model_spec.quantization
    layers = [layer for layer in network.model.modules() if isinstance(layer, QuantizedLinear)]
    tensors = [value for layer in layers for value in vars(layer.quantized).values() if torch.is_tensor(value)]
    held = sum(tensor.untyped_storage().nbytes() for tensor in tensors)
    assert len(layers) == 14 and held < sum(2 * layer.weight.numel() for layer in layers) / 3
    estimated = sum(held_bytes(quantization, Shard(model_spec, 1, 0), name) for name in quantization.names)
    assert held == pytest.approx(estimated, rel=0.01)


def test_llama_3_1_8b_fits_a_trn1_2xlarge_with_nf4(job, zoo):
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32}
    AutoConfig.for_model("llama", **sizes, num_key_value_heads=8, vocab_size=128_256).save_pretrained("8b")
    zoo.tokenizer("bpe").save_pretrained("8b")
    made = job(model="8b", backend="auto", target="trn1.2xlarge", precision="auto", shape=[1, 512], lora={})
    plan = neuron_po.plan(made | {"quantization": "nf4"})
    assert (plan["instance"], plan["tensor_parallel_size"]) == ("trn1.2xlarge", 2)
    # For each core: 6.98e9 weights in layers, 1.05e9 in the two tables, and room to dequantize one layer.
    assert plan["memory"]["weights"] == pytest.approx((6.98e9 * 0.5625 + 1.05e9 * 2 + 12 * 4096 * 14336) / 2, rel=0.01)


def test_a_run_is_that_of_the_rounded_weights_and_is_not_resumed_on_others(job, zoo, capsys):
    start = zoo.adapter(zoo.model())
    made = job(adapter=start, reference={"adapter": start}, train__max_steps=2)
    neuron_po.train(made | {"model": rounded_copy(zoo.model(), "nf4"), "output_dir": "wide"})
    neuron_po.train(made | {"quantization": "nf4"})
    Curve.of_run("run").assert_close(Curve.of_run("wide"), 1e-5)
    assert "trained on nf4 weights" in " ".join(capsys.readouterr().err.split())
    with pytest.raises(Refused, match="quantization was nf4"):
        neuron_po.train(made)
