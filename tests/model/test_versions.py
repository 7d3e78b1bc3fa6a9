"""Files that the other version of transformers wrote, and exports that both versions read."""

import json
import shutil
from pathlib import Path

import pytest
from transformers import AutoConfig, AutoTokenizer

import neuron_po
from neuron_po.data.tokenize.tokenizer_files import load_tokenizer, write_tokenizer
from neuron_po.errors import Refused
from neuron_po.model.describe.config import BEFORE_5, load_config
from neuron_po.model.describe.config_compat import for_both_versions
from neuron_po.model.describe.hf_model import skeleton
from tests.support import plain, tiny

pytestmark = pytest.mark.both_stacks

LLAMA_3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}
LINEAR = {"rope_type": "linear", "factor": 8.0}
FACTORS = {"short_factor": [1.5, 2.0], "long_factor": [3.0, 4.0]}
SMALL = {"hidden_size": 32, "num_attention_heads": 4, "num_hidden_layers": 2, "vocab_size": 16, "pad_token_id": 0}
TWO_KINDS = {"layer_types": ["sliding_attention", "full_attention"], "head_dim": 8, "intermediate_size": 8}


def default(base):
    return {"rope_type": "default", "rope_theta": base}


# A family, its settings as transformers 4.57 saves them, and as 5 does.
SPELLINGS = [
    ("llama", {"rope_theta": 5e5, "rope_scaling": LLAMA_3}, {"rope_parameters": LLAMA_3 | {"rope_theta": 5e5}}),
    (
        "gemma3_text",
        TWO_KINDS | {"rope_theta": 3e5, "rope_scaling": LINEAR, "rope_local_base_freq": 70.0},
        TWO_KINDS
        | {"rope_parameters": {"full_attention": LINEAR | {"rope_theta": 3e5}, "sliding_attention": default(70.0)}},
    ),
    (
        "olmo3",
        TWO_KINDS | {"rope_theta": 70.0},
        TWO_KINDS | {"rope_parameters": {"full_attention": default(70.0), "sliding_attention": default(70.0)}},
    ),
    (
        "phi3",
        {"rope_theta": 70.0, "partial_rotary_factor": 0.5, "rope_scaling": {"type": "longrope", **FACTORS}},
        {"rope_parameters": {"rope_type": "longrope", "rope_theta": 70.0, "partial_rotary_factor": 0.5, **FACTORS}},
    ),
    (
        "gpt_neox",
        {"rotary_emb_base": 70, "rotary_pct": 0.5},
        {"rope_parameters": default(70) | {"partial_rotary_factor": 0.5}},
    ),
    (
        "qwen3_moe",
        {"rope_theta": 70.0, "num_experts": 9},
        {"rope_parameters": default(70.0), "num_local_experts": 9},
    ),
]


def write_config(folder, settings):
    Path(folder).mkdir(exist_ok=True)
    (Path(folder) / "config.json").write_text(json.dumps(settings))
    return str(Path(folder).resolve())


def built(config):
    """RoPE's frequencies, and every weight's shape."""
    model = skeleton(config)
    frequencies = {name: value.tolist() for name, value in model.named_buffers()}
    return frequencies, {name: value.shape for name, value in model.named_parameters()}


@pytest.mark.parametrize(("family", "in_4", "in_5"), SPELLINGS, ids=[family for family, *_ in SPELLINGS])
def test_either_spelling_builds_the_same_model_here_and_in_plain_transformers(family, in_4, in_5):
    common = SMALL | {"model_type": family, "intermediate_size": 8, "moe_intermediate_size": 4}
    own, other = (in_4, in_5) if BEFORE_5 else (in_5, in_4)
    expected = built(AutoConfig.from_pretrained(write_config("own", common | own)))
    assert built(load_config(write_config("other", common | other))) == expected
    for spelling in (own, other):
        assert (
            built(AutoConfig.from_pretrained(write_config("export", for_both_versions(common | spelling)))) == expected
        )


def test_a_default_that_4_saved_beside_the_new_key_does_not_win():
    settings = {"model_type": "llama", "rope_theta": 1e4, "rope_scaling": None, "rope_parameters": default(5e5)}
    assert for_both_versions(settings)["rope_theta"] == 5e5


def test_a_wrappers_text_tower_is_spelled_both_ways():
    settings = {"model_type": "mistral3", "text_config": {"model_type": "mistral", "rope_parameters": default(1e9)}}
    assert for_both_versions(settings)["text_config"]["rope_theta"] == 1e9


@pytest.mark.parametrize(("version", "tied"), [("4.57.6", False), ("5.0.0", True)])
def test_a_wrappers_head_is_tied_as_the_version_that_saved_it_meant(version, tied):
    text = {"model_type": "mistral", "tie_word_embeddings": False}
    both = for_both_versions({"transformers_version": version, "tie_word_embeddings": True, "text_config": text})
    assert both["tie_word_embeddings"] == both["text_config"]["tie_word_embeddings"] == tied


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"model_type": "gpt_oss", "swiglu_limit": 3.0}, "swiglu_limit: 3.0"),
        (
            {"model_type": "olmo3", "rope_parameters": {"full_attention": default(7), "sliding_attention": default(9)}},
            "rope_parameters that differ",
        ),
    ],
)
def test_what_4_cannot_honour_is_refused_by_name(monkeypatch, settings, named):
    monkeypatch.setattr("neuron_po.model.describe.config.BEFORE_5", True)
    with pytest.raises(Refused, match=f"{named}.*needs transformers 5"):
        load_config(write_config("model", settings))


def test_a_llama_3_that_the_other_version_saved_trains_as_itself_and_is_exported_for_both(job, zoo):
    _, in_4, in_5 = SPELLINGS[0]
    own, other = (in_4, in_5) if BEFORE_5 else (in_5, in_4)
    stored = json.loads((Path(zoo.model()) / "config.json").read_text())
    stored = {key: value for key, value in stored.items() if not key.startswith("rope")}
    for name, spelling in (("own", own), ("other", other)):
        write_config(shutil.copytree(zoo.model(), name), stored | spelling)
    neuron_po.train(job(model="other", train__max_steps=2, packaging="model_and_adapter"))
    row, tokenizer = tiny.rows()[0], zoo.tokenizer("bpe")
    scores = [
        plain.scorer(model, tokenizer)(row["prompt"], row["chosen"]).sum().item()
        for model in (plain.load("own", "run/adapter"), plain.load("run/merged"))
    ]
    neuron_po.score("run", output="scores.jsonl")
    ours = json.loads(Path("scores.jsonl").read_text().splitlines()[0])["logps"][0]
    assert scores == pytest.approx([ours, ours], rel=1e-5)
    exported = json.loads(Path("run/merged/config.json").read_text())
    assert exported.items() >= (in_4 | {"dtype": "float32", "torch_dtype": "float32"}).items()


def rewrite_tokenizer_config(folder, **settings):
    (Path(folder) / "special_tokens_map.json").unlink(missing_ok=True)
    named = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    (Path(folder) / "tokenizer_config.json").write_text(json.dumps(named | settings))


@pytest.mark.parametrize("kind", ["TokenizersBackend", "LlamaTokenizer"])
def test_a_tokenizer_that_5_saved_keeps_its_special_tokens_and_adds_no_bos_of_its_own(kind):
    original = tiny.make_tokenizer("pieces")
    original.backend_tokenizer.post_processor = None
    original.add_tokens(["<tool>"], special_tokens=True)
    original.save_pretrained("saved")
    rewrite_tokenizer_config("saved", tokenizer_class=kind, backend="tokenizers", extra_special_tokens=["<tool>"])
    loaded = load_tokenizer(str(Path("saved").resolve()))
    assert loaded("the cat<tool>").input_ids == original("the cat<tool>").input_ids
    assert "<tool>" in loaded.all_special_tokens and loaded.chat_template == tiny.WITH_BOS


def test_an_exported_tokenizer_is_its_tokenizer_json_to_both_versions():
    tiny.make_tokenizer("pieces").save_pretrained("saved")
    rewrite_tokenizer_config("saved", tokenizer_class="LlamaTokenizerFast", additional_special_tokens=["<tool>"])
    trained = load_tokenizer(str(Path("saved").resolve()))
    write_tokenizer(trained, trained.eos_token_id, Path("export"))
    settings = json.loads(Path("export/tokenizer_config.json").read_text())
    assert settings["tokenizer_class"] == "PreTrainedTokenizerFast"
    assert settings["additional_special_tokens"] == ["<tool>"] and "extra_special_tokens" not in settings
    loaded = AutoTokenizer.from_pretrained("export")
    assert loaded(" the cat<tool> sat", return_tensors="pt").keys() == {"input_ids", "attention_mask"}
    assert loaded(" the cat<tool> sat").input_ids == trained(" the cat<tool> sat").input_ids
    assert (loaded.padding_side, loaded.pad_token) == (trained.padding_side, "</s>")
    assert loaded("cat").input_ids[0] == loaded.bos_token_id
