"""`estimate`: which options it gives, and the arithmetic from FLOPs to dollars. tests/xla checks the FLOPs."""

import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

import neuron_po
from neuron_po import Refused
from neuron_po.cli import app
from neuron_po.data.schedule import Schedule
from neuron_po.planning.demand import Demand
from neuron_po.planning.setup import prepare
from neuron_po.planning.work import count_work
from neuron_po.reports.cost import cost_lines
from neuron_po.runs.view import RunView
from tests.support import tiny

SIZES = {"examples": 640, "prompt_tokens": 200, "answer_tokens": 156}
SMALL = {"hidden_size": 512, "intermediate_size": 2048, "num_attention_heads": 8, "vocab_size": 4096}
# 16 billion weights in few layers, which are quick to describe.
LARGE = {"hidden_size": 16384, "intermediate_size": 65536, "num_attention_heads": 128, "num_hidden_layers": 4}


def described(**sizes):
    """A job on a folder that holds a configuration, and neither weights nor a tokenizer."""
    config = {"model_type": "llama", "num_hidden_layers": 2, "num_key_value_heads": 8, "max_position_embeddings": 8192}
    Path("model").mkdir(exist_ok=True)
    Path("model/config.json").write_text(json.dumps(config | SMALL | sizes))
    return {"type": "dpo", "model": "model"}


def only_option(job, *overrides, **arguments):
    (option,) = neuron_po.estimate(job, overrides=["target=trn1.2xlarge", *overrides], **arguments)["options"]
    return option


def test_sizes_and_a_configuration_give_each_instance_cheapest_first():
    options = neuron_po.estimate(described(), **SIZES)["options"]
    by_name = {option["instance"]: option for option in options}
    assert set(by_name) == {"trn1.2xlarge", "trn1.32xlarge", "trn2.3xlarge", "trn2.48xlarge"}
    assert options == sorted(options, key=lambda option: sum(option["total_dollars"]))
    for name, peak, price in (("trn1.32xlarge", 3040e12, 21.5), ("trn2.3xlarge", 667e12, 2.235)):
        option, engines = by_name[name], by_name[name]["seconds_by_engine"]
        assert engines["matmul"] == pytest.approx(option["flops"] / peak)
        # Each phase has a busiest engine of its own.
        hours = [max(engines.values()) / share / 3600 for share in (0.42, 0.06)]
        assert option["hours"] == pytest.approx(hours, rel=0.1)
        assert option["dollars"] == pytest.approx([price * bound for bound in option["hours"]])
        assert option["compile_dollars"] == pytest.approx([price * 13 / 60, price])
        assert option["load_dollars"] == pytest.approx([price * 4 / 60, price * 5 / 60], rel=0.01)
        parts = zip(option["dollars"], option["compile_dollars"], option["load_dollars"], strict=True)
        assert option["total_dollars"] == pytest.approx([sum(bounds) for bounds in parts])


def test_an_instance_that_trains_for_less_stands_below_one_that_costs_less_in_all():
    arguments = {"overrides": ["target=trn1", "train.batch_size=64", "shape=[1,512]"], "price": {"trn1.32xlarge": 2}}
    small, large = neuron_po.estimate(described(), **SIZES, **arguments)["options"]
    assert small["instance"] == "trn1.2xlarge" and large["dollars"] < small["dollars"]


def test_dequantizing_counts_in_time_and_in_instructions():
    def option(quantization):
        fixed = "shape=[1,512]", "world_size=1", f"quantization={quantization}"
        return only_option(described(), *fixed, **SIZES)

    wide, int8, nf4 = map(option, ("null", "int8", "nf4"))
    assert wide["flops"] == int8["flops"] == nf4["flops"] and wide["hours"] < int8["hours"] < nf4["hours"]
    # 14 billion weights fit the memory at four bits, but take 36 results each in every pass.
    large = described(hidden_size=8192, intermediate_size=32768, num_attention_heads=64, num_hidden_layers=15)
    (unfit,) = neuron_po.estimate(large, overrides=["target=trn1.2xlarge", "quantization=nf4"], **SIZES)["does_not_fit"]
    assert "million instructions" in unfit["reason"] and "would fit with quantization=int8" in unfit["reason"]


def test_a_step_is_counted_by_its_padded_rows_and_the_reference_and_evaluation_by_theirs():
    def phases(*overrides, **sizes):
        fixed = "world_size=1", "shape=[1,1024]"
        return only_option(described(), *fixed, *overrides, **SIZES | sizes)["flops_by_phase"]

    # Two examples fill a row; with a longer prompt each takes a row of its own.
    full, half_empty = phases(), phases(prompt_tokens=210)
    assert full["evaluation"] == 0 and half_empty == pytest.approx({name: 2 * flops for name, flops in full.items()})
    one_row = full["reference"] / 320
    longer = phases("train.num_train_epochs=3", "train.eval_steps=25", eval_examples=64)
    # Evaluation is at steps 0, 25, 50 and 60.
    expected = {"reference": 352 * one_row, "steps": 3 * full["steps"], "evaluation": 4 * 32 * one_row}
    assert longer == pytest.approx(expected)


def test_what_does_not_fit_says_why():
    result = neuron_po.estimate(described(**LARGE), overrides="target=trn1", **SIZES)
    assert [option["instance"] for option in result["options"]] == ["trn1.32xlarge"]
    (unfit,) = result["does_not_fit"]
    assert unfit["instance"] == "trn1.2xlarge" and "14.40 GiB is usable" in unfit["reason"]


def test_a_layout_that_the_job_names_is_kept_or_said_not_to_fit():
    result = neuron_po.estimate(described(), overrides=["target=trn1", "world_size=64", "shape=[2,512]"], **SIZES)
    (option,), (unfit,) = result["options"], result["does_not_fit"]
    assert {"world_size=64", "shape=[2,512]"} <= set(option["overrides"]) and option["nodes"] == 2
    assert option["dollars"][0] == pytest.approx(2 * 21.5 * option["hours"][0]) and "not 64" in unfit["reason"]


def test_long_sizes_get_the_room_that_they_need():
    option = only_option(described(), "shape=[1,512]", **SIZES | {"prompt_tokens": 5000})
    job = neuron_po.load_job(described(), option["overrides"])
    assert (job.context or job.shape[1]) >= 5312


def test_a_chip_that_cannot_chain_rows_gets_one_long_row():
    job = described() | {"shape": [1, 1024], "context": 16384}
    options = neuron_po.estimate(job, overrides="world_size=1", **SIZES | {"answer_tokens": 4500})["options"]
    shapes = {option["instance"][:4]: neuron_po.load_job(job, option["overrides"]).shape for option in options}
    assert shapes == {"trn1": (1, 1024), "trn2": (1, 9216)}


def test_the_overrides_plan_as_they_are_pasted_and_cut_nothing_more(job):
    made = {key: value for key, value in job(dataset__eval=0.2).items() if key != "shape"}
    before = neuron_po.plan(made)
    for option in neuron_po.estimate(made)["options"]:
        plan = neuron_po.plan(made, overrides=option["overrides"])
        assert (plan["instance"], plan["memory"]) == (option["instance"], option["memory"])
        assert plan["tokens"]["written"] == before["tokens"]["written"]


def test_a_large_set_is_scaled_up_from_its_first_steps(job):
    made = job("kto", backend="auto", target="trn1", world_size=2, shape=[1, 128], train__batch_size=32)
    setup = prepare(neuron_po.load_job(made), planning=True)
    schedule = Schedule(setup.load_examples(tiny.rows("kto", count=640)))
    sampled, whole = (count_work(setup, Demand.of_data(schedule, most)) for most in (192, 640))
    for phase in whole:
        assert vars(sampled[phase]) == pytest.approx(vars(whole[phase]), rel=0.05)


def timed(job, seconds, **work):
    """A finished run whose steps took `seconds`, on the machine that `work` describes."""
    result = neuron_po.train(job)
    insights = json.loads((path := result.output_dir / "insights.json").read_text())
    insights["seconds"] = {"steps": seconds, "compile": 1800}
    insights["data"]["work"] |= work
    path.write_text(json.dumps(insights))
    return result


def test_a_cpu_runs_rate_predicts_a_longer_run_on_that_cpu(job):
    made = job("sft")
    run = timed(made, 360)
    (option,) = neuron_po.estimate(made, overrides="train.num_train_epochs=10", calibrate=run, price=2)["options"]
    assert option["instance"] == "cpu" and option["hours"] == pytest.approx([1 / 1.15, 1.15], rel=0.01)
    assert option["dollars"] == [2 * hours for hours in option["hours"]]
    assert cost_lines(RunView.read(run.output_dir)) == {}


def test_a_chips_run_gives_its_share_of_the_peak_to_that_chips_instances_and_to_its_report(job):
    made = job(backend="auto")
    counted = {"flops": {"steps": 1800 * 4.75e12}, "least_seconds": {"steps": 360}}
    run = timed(made, 1800, peak=47.5e12, instance="trn1.2xlarge", **counted)
    options = neuron_po.estimate(made, calibrate=run.output_dir / "checkpoint-4")["options"]
    assert [option["instance"] for option in options] == ["trn1.2xlarge", "trn1.32xlarge"]
    least = max(options[1]["seconds_by_engine"].values())
    assert options[1]["hours"][1] == pytest.approx(1.15 * least / 0.2 / 3600, rel=0.1)
    share, cost = cost_lines(RunView.read(run.output_dir)).values()
    assert share.startswith("10.0%") and cost.startswith("$1.34 for 1.00 h")
    with pytest.raises(Refused, match="says nothing of the chip"):
        neuron_po.estimate(made, overrides="target=trn2", calibrate=run)


def command(*words):
    Path("job.json").write_text(json.dumps(described() | {"shape": [1, 1024]}))
    sizes = ["--examples=100000", "--prompt-tokens=200", "--answer-tokens=100"]
    return CliRunner().invoke(app, ["estimate", "job.json", *sizes, *words], catch_exceptions=False).stdout


def test_the_command_takes_a_price_and_says_that_it_is_an_estimate():
    text = command("target=trn1.2xlarge", "--price", "$0.40")
    assert "at $0.40 an hour" in text and "'shape=[1," in text and "This is an estimate" in text
    options = json.loads(command("target=trn1", "--price", "trn1.32xlarge=0.01", "--json"))["options"]
    assert [option["dollars_an_hour"] for option in options] == [0.01, 1.34]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--price", "2"], "say whose it is"),
        (["--price", "trn1.3xlarge=2"], "none of trn1.2xlarge"),
        (["--price", "trn1.2xlarge=cheap"], "is not a price"),
        (["--price", "trn1.2xlarge=nan"], "not a number"),
        (["--examples", "0"], "--examples: must be from 1"),
        (["--calibrate", str(Path(__file__).parents[1] / "stored/format-1/run")], "did not count its work"),
    ],
)
def test_bad_arguments_are_refused_by_their_flag(words, message):
    with pytest.raises(Refused, match=message):
        command(*words)


@pytest.mark.parametrize(("sizes", "message"), [({}, "dataset.train: is required"), ({"examples": 9}, "is missing")])
def test_it_needs_the_data_or_all_its_sizes(sizes, message):
    with pytest.raises(Refused, match=message):
        neuron_po.estimate(described(), **sizes)


def test_decoding_is_priced_by_the_bytes_that_it_reads():
    sizes = {"hidden_size": 4096, "intermediate_size": 8192, "num_attention_heads": 32}
    job = described(**sizes) | {"reward": "check.py:right", "rollout": {"n": 4, "slots": 16}, "shape": [1, 1024]}
    option = only_option(job, "world_size=1", examples=64, prompt_tokens=100, answer_tokens=50)
    weights = 2 * (4096 * (2 * 4096 + 2 * 1024 + 3 * 8192)) + 4096 * 4096
    # Keys and values in two layers: 16 slots of one row each, and four rows of prompts.
    key_values = 2 * 2 * 1024 * (16 + 4) * 1024
    steps = 64 * 4 / 16 * 50
    assert option["least_seconds"]["sampling"] == pytest.approx(steps * 2 * (weights + key_values) / 410e9, rel=0.02)
    assert option["least_seconds"]["sampling"] > 5 * option["flops_by_phase"]["sampling"] / 95e12


@pytest.mark.parametrize(("halving", "runs"), [(True, 3.5), (False, 9)])
def test_a_sweep_pays_once_for_the_reference_the_compiler_and_loading(halving, runs):
    fixed, vary = ("world_size=1", "shape=[1,1024]"), ["loss.beta=0.1,0.2,0.3", "train.learning_rate=1e-5,2e-5,3e-5"]
    alone = only_option(described(), *fixed, **SIZES)
    sweep = only_option(described(), *fixed, **SIZES, vary=vary, halving=halving)
    expected = alone["flops_by_phase"] | {"steps": runs * alone["flops_by_phase"]["steps"]}
    assert sweep["flops_by_phase"] == pytest.approx(expected)
    assert (sweep["compile_hours"], sweep["load_hours"]) == (alone["compile_hours"], alone["load_hours"])
