"""Shape, packing and parallelism change the speed, never the result."""

import json
import math
from pathlib import Path

import pytest
import torch

import neuron_po
from neuron_po.backends.layout import Mesh
from tests.support import plain, tiny
from tests.support.plain import Curve
from tests.support.processes import cli


def run(job, ranks=1, tensor=1, **options):
    if ranks == 1:
        neuron_po.train(job, overwrite=True)
    else:
        cli("train", job, f"tensor_parallel_size={tensor}", "--overwrite", ranks=ranks, **options)
    return Curve.of_run(job["output_dir"])


@pytest.mark.parametrize("objective", ["dpo", "kto", "sft"])
def test_four_steps_match_the_plain_implementation(job, zoo, objective):
    made = job(objective, adapter=zoo.adapter(zoo.model()), train__weight_decay=0.1, train__max_grad_norm=0.3)
    expected = plain.train(made)
    assert len(expected.losses) == 4
    for ranks, tensor in ((1, 1), (2, 1), (2, 2)):
        run(made, ranks, tensor).assert_close(expected)


def test_plain_peft_gives_the_saved_adapter_the_same_scores_B18_B20(job, zoo):
    made = job(adapter=zoo.adapter(zoo.model()))
    run(made, 2, 2)
    neuron_po.score(made["output_dir"], output="scores.jsonl")
    score = plain.scorer(plain.load(made["model"], "run/adapter"), zoo.tokenizer("bpe"))
    lines = [json.loads(line) for line in Path("scores.jsonl").read_text().splitlines()]
    for number, (line, row) in enumerate(zip(lines, tiny.rows(), strict=True)):
        logps = [score(row["prompt"], row[side]) for side in ("chosen", "rejected")]
        expected = pytest.approx([one.sum().item() for one in logps], abs=1e-4)
        assert line == {"row": number, "logps": expected, "tokens": [len(one) for one in logps]}


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_every_family_matches_whole_and_sharded(job, zoo, family):
    model = zoo.model(family)
    made = job(model=model, adapter=zoo.adapter(model))
    expected = plain.train(made)
    run(made).assert_close(expected)
    run(made, 2, 2).assert_close(expected)


@pytest.mark.parametrize("tensor", [4, 2])
def test_nine_heads_and_an_odd_vocabulary_on_four_ranks(job, zoo, tensor):
    model = zoo.model(**tiny.NINE_HEADS)
    made = job(model=model, adapter=zoo.adapter(model))
    run(made, 4, tensor).assert_close(plain.train(made))


def test_more_ranks_than_key_value_heads_with_weights_in_many_files_B21(job, zoo):
    model = zoo.model(shard_size="20KB", num_attention_heads=6, hidden_size=24)
    assert len(list(Path(model).glob("*.safetensors"))) > 2
    made = job(model=model, adapter=zoo.adapter(model))
    run(made, 4, 4).assert_close(plain.train(made))


def use_strided_groups():
    Mesh.consecutive = classmethod(
        lambda cls, rank, layout: (
            cls(rank, [[0, 2], [1, 3]], [[0, 1], [2, 3]]) if layout.world == 4 else cls(0, [[0]], [[0]])
        )
    )


def test_a_shuffled_kto_run_has_one_curve_everywhere_A49(job):
    made = job(
        "kto", train__shuffle=True, train__num_train_epochs=2, train__seed=5, dataset__train=tiny.rows("kto", 13)
    )
    expected = run(made)
    assert len(expected.losses) == 8
    run(made | {"shape": [3, 40]}).assert_close(expected)
    run(made | {"packing": False}).assert_close(expected)
    run(made, 3).assert_close(expected)
    run(made, 4, 2).assert_close(expected)
    run(made, 4, 2, before=use_strided_groups).assert_close(expected)


def test_a_head_in_many_blocks_matches(job, zoo, monkeypatch):
    monkeypatch.setattr("neuron_po.model.network.head_block", lambda choice: 1)
    model = zoo.model("gemma2")
    made = job(model=model, adapter=zoo.adapter(model))
    run(made).assert_close(plain.train(made))


def test_a_batch_that_the_cpu_takes_in_pieces_matches(job, zoo):
    made = job(
        adapter=zoo.adapter(zoo.model()), dataset__train=tiny.rows(count=100), train__batch_size=50, shape=[2, 800]
    )
    assert neuron_po.plan(made)["fill"] > 0.6
    run(made).assert_close(plain.train(made))


def test_rslora_and_chosen_layers_are_kept(job, zoo):
    adapter = zoo.adapter(zoo.model(), use_rslora=True, target_modules=("q_proj", "down_proj"))
    made = job(adapter=adapter)
    run(made).assert_close(plain.train(made))


@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_checkpointing_and_sharding_change_nothing_even_with_dropout(job, zoo, dropout):
    made = job(adapter=zoo.adapter(zoo.model()), lora__dropout=dropout)
    expected = run(made)
    assert (expected.losses[0] == pytest.approx(math.log(2), abs=1e-5)) == (dropout == 0)
    made["train"]["gradient_checkpointing"] = True
    run(made).assert_close(expected)
    run(made, 2, 2).assert_close(expected)


def test_the_models_own_dropout_is_off_unless_asked_for(job, zoo):
    first = [
        run(job(model=zoo.model(attention_dropout=0.5), train__disable_dropout=off)).losses[0] for off in (True, False)
    ]
    assert first[0] == pytest.approx(math.log(2), abs=1e-5) != first[1]


def test_bfloat16_starts_at_ln_2_and_keeps_a_float32_adapter_A47_A48_B25(job, zoo):
    made = job(adapter=zoo.adapter(zoo.model()), precision="bfloat16")
    curve = run(made)
    assert curve.losses[0] == pytest.approx(math.log(2), abs=0.01)
    assert curve.losses == pytest.approx(plain.train(made).losses, abs=0.02)
    assert {tensor.dtype for tensor in curve.adapter.values()} == {torch.float32}


@pytest.mark.parametrize(
    ("family", "changes"), [("olmo2", {}), ("gpt2", {"n_positions": 128}), ("starcoder2", {"sliding_window": 6})]
)
def test_another_causal_model_runs_unsharded(job, zoo, family, changes):
    model = zoo.model(family, **changes)
    made = job(model=model, adapter=zoo.adapter(model))
    run(made).assert_close(plain.train(made))
    with pytest.raises(neuron_po.Refused, match=f"{family} models run unsharded only"):
        neuron_po.plan(made | {"tensor_parallel_size": 2})


def test_a_model_whose_packed_scores_differ_is_refused(job, zoo):
    # ALiBi takes distances from places in the row, not from position ids.
    with pytest.raises(neuron_po.Refused, match=r"\(bloom\) is not supported: it.* packed"):
        neuron_po.train(job(model=zoo.model("bloom")))
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"model_type": "mixtral"}, "mixture of experts"),
        ({"model_type": "t5", "is_encoder_decoder": True}, "encoder-decoder"),
        (
            {"model_type": "llama", "quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True}},
            "4-bit",
        ),
        ({"model_type": "llama", "rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic RoPE"),
        ({"model_type": "mamba"}, "carry state"),
    ],
)
def test_unsupported_models_are_refused_by_name(job, tmp_path, changes, reason):
    (tmp_path / "config.json").write_text(json.dumps(changes))
    with pytest.raises(neuron_po.Refused, match=rf"\({changes['model_type']}\) is not supported: .*{reason}"):
        neuron_po.plan(job(model=str(tmp_path)))
