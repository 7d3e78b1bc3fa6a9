"""New tokens, merged models, the model card's snippet, and sampling."""

import json
import re
import shutil
from pathlib import Path

import peft
import pytest
import torch
from huggingface_hub import ModelCard
from safetensors.torch import load_file, save_file

import neuron_po
from tests.support import plain, tiny
from tests.support.data import assistant, ids_of, user
from tests.support.plain import Curve
from tests.support.processes import cli

READS_HEAD_ROWS = not peft.__version__.startswith("0.17")


def by_its_card(folder, base):
    (snippet,) = re.findall(r"```python\n(.*?)```", (Path(folder) / "README.md").read_text(), re.DOTALL)
    names = {}
    exec(snippet.replace("THIS_MODEL", folder).replace("BASE_MODEL", base), names)
    return names["model"].eval()


def our_scores(key="logps"):
    neuron_po.score("run", output="scores.jsonl")
    return [value for line in Path("scores.jsonl").read_text().splitlines() for value in json.loads(line)[key]]


@pytest.mark.both_stacks
@pytest.mark.parametrize(("family", "tied"), [("llama", False), ("gemma2", True)])
def test_added_tokens_train_as_rows_sharded_too_and_reload(job, zoo, family, tied):
    model, rendered = (
        zoo.model(family, tokenizer="base", tie_word_embeddings=tied),
        zoo.tokenizer("bpe").apply_chat_template,
    )
    rows = [
        row
        | {
            side: rendered([user(row["prompt"]), assistant(row[side])], tokenize=False)
            for side in ("chosen", "rejected")
        }
        for row in tiny.rows(count=6)
    ]
    made = job(
        model=model, dataset__train=rows, dataset__chat_template="chatml", shape=[1, 128], packaging="model_and_adapter"
    )
    neuron_po.train(made | {"output_dir": "alone"})
    cli("train", made, "tensor_parallel_size=2", ranks=2)
    Curve.of_run("run").assert_close(Curve.of_run("alone"))
    assert len([name for name in Curve.of_run("run").adapter if "tokens_delta" in name]) == 2 - tied
    for folder in ["run/merged"] + ["run/adapter"] * (tied or READS_HEAD_ROWS):
        loaded = by_its_card(folder, model)
        loaded.set_attn_implementation("eager")
        scores = [
            plain.token_logps(loaded, prompt, answer).sum().item()
            for prompt, answers, _ in ids_of(made)
            for answer in answers
        ]
        assert scores == pytest.approx(our_scores(), abs=2e-4)
        assert loaded.config.vocab_size == len(plain.tokenizer_of(folder)) == len(zoo.tokenizer("base")) + 2


@pytest.mark.parametrize("tied", [True, False])
def test_trained_rows_get_the_gradient_that_whole_tables_would(job, zoo, tied):
    model = zoo.model(tie_word_embeddings=tied)
    made = job("sft", model=model, lora__trainable_tokens=["<|im_end|>", "Ġyes"], train__max_steps=1, lora__alpha=1e-9)
    whole = plain.load(model)
    plain.sft(tiny.rows("sft")[:4], plain.scorer(whole, zoo.tokenizer("bpe")), None).backward()
    ids = zoo.tokenizer("bpe").convert_tokens_to_ids(made["lora"]["trainable_tokens"])
    tables = {whole.lm_head.weight, whole.model.embed_tokens.weight}
    assert neuron_po.train(made).metrics["grad_norm"] == pytest.approx(
        float(torch.cat([table.grad[ids] for table in tables]).norm()), rel=1e-4
    )


def test_a_base_model_learns_to_stop_and_dpo_continues_from_it(job, zoo):
    model, common = (
        zoo.model(tokenizer="base", initializer_range=0.5),
        {"dataset__chat_template": "chatml", "shape": [1, 128]},
    )
    rows = [{"prompt": "why", "completion": "the cat"}] * 4
    neuron_po.train(
        job(
            "sft",
            model=model,
            dataset__train=rows,
            train__max_steps=40,
            train__learning_rate=0.05,
            output_dir="sft",
            **common,
        )
    )
    (sample,) = neuron_po.sample("sft", ["why"], max_new_tokens=20)
    assert sample["after"] == "the cat" != sample["before"]
    result = neuron_po.train(
        job(model=model, adapter="sft/adapter", train__max_steps=1, train__learning_rate=1e-6, **common)
    )
    assert result.metrics["loss"] == pytest.approx(0.693147, abs=1e-5)
    shutil.rmtree("sft")
    assert "Wrote" in cli("export", "run").out
    tokenizer = plain.tokenizer_of("run/merged")
    asked = tokenizer(
        tokenizer.apply_chat_template([user("why")], tokenize=False, add_generation_prompt=True), return_tensors="pt"
    ).input_ids
    written = plain.load("run/merged").generate(asked, max_new_tokens=20)[0, asked.shape[1] :]
    assert tokenizer.decode(written) == "the cat<|im_end|>"
    assert "the cat" in cli("sample", "run", "why").out


def test_untrained_rows_in_use_are_refused_with_the_line_that_trains_them(job, zoo, capsys):
    model = Path(shutil.copytree(zoo.model(), "model")) / "model.safetensors"
    tensors = load_file(model)
    tensors["model.embed_tokens.weight"][2] = 0
    save_file(tensors, model, {"format": "pt"})
    made = job(model="model", train__max_steps=1)
    with pytest.raises(neuron_po.Refused, match="look untrained") as refusal:
        neuron_po.train(made)
    training, _ = re.findall(r"'(lora.trainable_tokens=.*?)'", str(refusal.value))
    assert neuron_po.plan(made, overrides=[training])["trained_tokens"] == ["<|im_end|>"]
    neuron_po.train(made, overrides=[training])
    assert "look untrained" not in capsys.readouterr().err


@pytest.mark.parametrize("family", ["phi3", "gpt2"])
def test_a_merge_in_many_files_gives_the_adapters_logits(job, zoo, monkeypatch, family):
    monkeypatch.setattr("neuron_po.exporting.merging.FILE_BYTES", 30_000)
    neuron_po.train(job(model=zoo.model(family), packaging="merged_model", train__max_steps=2))
    assert not Path("run/adapter").exists() and len(list(Path("run/merged").glob("*.safetensors"))) > 2
    neuron_po.export("run", overrides=["packaging=adapter"])
    ids = torch.arange(20)[None]
    torch.testing.assert_close(
        plain.load("run/merged")(ids).logits,
        plain.load(zoo.model(family), "run/adapter")(ids).logits,
        atol=1e-4,
        rtol=0,
    )


def test_export_mends_a_cut_off_adapter_from_the_last_checkpoint(job, capsys):
    neuron_po.train(job(train__max_steps=1))
    path = Path("run/adapter/adapter_model.safetensors")
    whole = path.read_bytes()
    path.write_bytes(whole[:-100])
    neuron_po.export("run", overrides=["packaging=adapter"])
    assert "damaged or cut off" in capsys.readouterr().err
    assert path.read_bytes() == whole


@pytest.mark.both_stacks
def test_a_reward_adapter_trains_sharded_and_reloads_with_its_head(job, zoo):
    model = zoo.model(tokenizer="base", tie_word_embeddings=True)
    made = job(
        "reward", model=model, dataset__chat_template="chatml", shape=[1, 128], dataset__train=tiny.rows(count=6)
    )
    neuron_po.train(made | {"output_dir": "alone"})
    cli("train", made, "tensor_parallel_size=2", ranks=2)
    Curve.of_run("run").assert_close(Curve.of_run("alone"))
    loaded = by_its_card("run/adapter", model)
    rewards = [
        loaded(torch.tensor([prompt + answer])).logits.item()
        for prompt, answers, _ in ids_of(made)
        for answer in answers
    ]
    assert rewards == pytest.approx(our_scores("rewards"), abs=1e-4)


def test_the_card_has_the_hubs_metadata_and_nothing_private(job, zoo, tmp_path):
    rows = [row | {"prompt": "secret" + row["prompt"]} for row in tiny.rows()]
    data = {"dataset__eval": 0.3, "dataset__system": "a secret", "dataset__chat_template_kwargs": {"mode": "secret"}}
    neuron_po.train(job(dataset__train=rows, **data, train__max_steps=1, adapter=zoo.adapter(zoo.model())))
    card = ModelCard.load("run/README.md")
    assert (card.data.library_name, card.data.tags) == (
        "peft",
        ["neuron-po", "lora", "dpo"],
    ) and "eval_rewards/accuracies" in card.text
    assert "gave a system prompt" in card.text and "the template's mode." in card.text
    assert not re.search(f"secret|{tmp_path.anchor}{tmp_path.parts[1]}/", card.content)


def test_a_merged_model_keeps_settings_that_transformers_does_not_know(job, zoo):
    config = Path(shutil.copytree(zoo.model(), "model")) / "config.json"
    foreign = {"is_llama_config": True, "transformers.js_config": {"kv_cache_dtype": {"fp16": "float16"}}}
    config.write_text(json.dumps(json.loads(config.read_text()) | foreign))
    result = neuron_po.train(job(model="model", packaging="merged_model", train__max_steps=1))
    assert json.loads((result.merged / "config.json").read_text()).items() >= foreign.items()
