"""LoRA on the embedding and the head, and adapters that hold them whole, against PEFT."""

from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file

from neuron_po.errors import Refused
from neuron_po.model.describe.peft_files import trained_tokens
from neuron_po.model.weights.adapted import FrozenWeights
from neuron_po.model.weights.adapter_files import flatten, whole_parameters
from tests.support import parity
from tests.support.exports import Opened, assert_same_logits

TABLES = ["embed_tokens", "lm_head"]


def by_peft(model, rows=None, **settings):
    """With random values in all that PEFT trains."""
    torch.manual_seed(1)
    base = parity.load_plain(model)
    base.resize_token_embeddings(rows, mean_resizing=False)
    adapted = get_peft_model(base, LoraConfig(r=2, lora_alpha=1, **settings)).eval()
    for parameter in adapted.parameters():
        parameter.data += parameter.requires_grad * 0.1 * torch.randn_like(parameter)
    adapted.save_pretrained("start")
    return adapted, str(Path("start").resolve())


def assert_exports_give_its_scores(opened):
    model_spec = opened.model_spec
    scores, base = parity.ours(model_spec, 2, whole=opened.flat).scores, parity.load_plain(model_spec.source)
    base.resize_token_embeddings(model_spec.config.vocab_size, mean_resizing=False)
    for model in (PeftModel.from_pretrained(base, opened.adapter()), parity.load_plain(opened.merge())):
        torch.testing.assert_close(parity.plain_scores(model), scores, atol=1e-5, rtol=1e-5)
    assert torch.equal(flatten(model_spec, load_file("adapter/adapter_model.safetensors")), opened.flat)
    assert trained_tokens(Path("adapter")) == model_spec.tokens
    continued = Opened(model_spec.source, adapter=str(Path("adapter").resolve()))
    torch.testing.assert_close(parity.ours(continued.model_spec).scores, scores, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(("tied", "tables"), [(False, TABLES), (True, TABLES), (True, ["lm_head"])])
def test_a_lora_on_the_tables_has_pefts_gradient_whole_and_sharded(zoo, tied, tables):
    model = zoo.model(tie_word_embeddings=tied)
    adapted, start = by_peft(model, target_modules=tables + ["v_proj"] * (len(tables) > 1))
    expected, opened = parity.plain_result(adapted), Opened(model, adapter=start)
    parity.ours(opened.model_spec).assert_close(expected)
    parity.ours(opened.model_spec, 3, checkpointing=True).assert_close(expected)
    assert not whole_parameters(opened.model_spec)
    assert FrozenWeights(opened.model_spec, opened.weights).are_the_checkpoints()
    assert_exports_give_its_scores(opened)


@pytest.mark.both_stacks
@pytest.mark.parametrize(("tied", "tokens"), [(False, []), (True, [80, 90])], ids=["alone", "with trained rows"])
def test_a_new_lora_on_the_tables_starts_as_the_base_and_is_exported(zoo, tied, tokens):
    model = zoo.model(tie_word_embeddings=tied)
    opened = Opened(model, lora={"target_modules": ["auto", *TABLES], "trainable_tokens": tokens})
    assert_same_logits(parity.load_plain(opened.merge("untrained")), parity.load_plain(model))
    assert_exports_give_its_scores(opened.trained(0.05))


@pytest.mark.parametrize(
    ("tied", "rows", "settings", "lora"),
    [
        (False, None, {"modules_to_save": [*TABLES, "input_layernorm"], "bias": "all"}, {}),
        (True, 310, {"modules_to_save": ["embed_tokens"]}, {}),
        (True, None, {"modules_to_save": TABLES}, {"target_modules": TABLES}),
        (False, 340, {"modules_to_save": ["lm_head"], "target_modules": ["embed_tokens"]}, {}),
    ],
)
def test_what_an_adapter_holds_whole_stays_frozen_at_its_values_unless_named(zoo, tied, rows, settings, lora):
    model = zoo.model(tie_word_embeddings=tied)
    adapted, start = by_peft(model, rows, **{"target_modules": ["v_proj"]} | settings)
    opened = Opened(model, adapter=start, lora=lora)
    torch.testing.assert_close(parity.ours(opened.model_spec).scores, parity.plain_scores(adapted))
    assert all(".lora_" in name for name in opened.model_spec.trainable())
    assert any("lm_head" in name for name in opened.model_spec.trainable()) == bool(lora)
    assert_exports_give_its_scores(opened.trained(0.05))


def test_a_reward_model_has_no_language_head_to_adapt(zoo):
    with pytest.raises(Refused, match="a reward model has no language head"):
        Opened(zoo.model(), "reward", lora={"target_modules": TABLES})
