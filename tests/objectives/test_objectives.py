"""Every loss and metric, against formulas written out plainly."""

import ast
import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForSequenceClassification, TrainerState, get_cosine_schedule_with_warmup

import neuron_po
from neuron_po.engine.loss import LossContext, StepLoss
from neuron_po.objectives import OBJECTIVES
from neuron_po.objectives.answers import Answers, Pairs, gap
from neuron_po.objectives.base import Objective, Takes
from tests.support import plain, tiny
from tests.support.plain import Curve

BETA, SMOOTHING = 0.3, 0.1
log, sigmoid = torch.log, torch.sigmoid


def pair_loss(name, good, bad, good_reference, bad_reference):
    """From each token's log-probability. The `sft` part of orpo, cpo and sft is added by the caller."""
    chosen, rejected = good.sum() - good_reference.sum(), bad.sum() - bad_reference.sum()
    z, per_token = BETA * (chosen - rejected), chosen / len(good) - rejected / len(bad)
    odds = [side.mean().exp() / (1 - side.mean().exp()) for side in (good, bad)]

    flip = SMOOTHING / (1 - SMOOTHING)

    def smoothed(x):
        return -(1 - SMOOTHING) * log(sigmoid(x)) - SMOOTHING * log(sigmoid(-x))

    return {
        "sigmoid": smoothed(z),
        "hinge": (1 - z).clamp(min=0),
        "ipo": (per_token - 1 / (2 * BETA)) ** 2,
        "exo_pair": sigmoid(z) * log(sigmoid(z) / (1 - SMOOTHING)) + sigmoid(-z) * log(sigmoid(-z) / SMOOTHING),
        "nca_pair": -log(sigmoid(BETA * chosen))
        - log(sigmoid(-BETA * chosen)) / 2
        - log(sigmoid(-BETA * rejected)) / 2,
        "robust": (-(1 - SMOOTHING) * log(sigmoid(z)) + SMOOTHING * log(sigmoid(-z))) / (1 - 2 * SMOOTHING),
        "bco_pair": -log(sigmoid(BETA * chosen)) - log(sigmoid(-BETA * rejected)),
        "sppo_hard": (chosen - 0.5 / BETA) ** 2 + (rejected + 0.5 / BETA) ** 2,
        "apo_zero": 1 - sigmoid(BETA * chosen) + sigmoid(BETA * rejected),
        "apo_down": sigmoid(BETA * chosen) + 1 - sigmoid(z),
        "discopop": -log(sigmoid(z)) * (1 - sigmoid(z / 0.05)) + torch.exp(-z) * sigmoid(z / 0.05),
        "sigmoid_norm": -log(sigmoid(BETA * per_token)),
        "udpo": -(1 + flip**0.5) / (1 - flip**0.5) * log((z.exp() + flip) / (z.exp() + 1)),
        "plackett_luce": -log(sigmoid(z)),
        "sft": 0,
        "orpo": -BETA * log(sigmoid(log(odds[0] / odds[1]))),
        "simpo": smoothed(BETA * (good.mean() - bad.mean()) - 0.5),
        "cpo": smoothed(BETA * (good.sum() - bad.sum())),
    }[name]


def step_loss(weights, tail=1.0):
    def loss(step, policy, reference):
        total = 0
        for row in step:
            sides = [
                score(row["prompt"], row[side]) for score in (policy, reference) for side in ("chosen", "rejected")
            ]
            shared = min(map(len, sides))
            sides = [torch.cat([side[:shared], tail * side[shared:]]) for side in sides]
            total += sum(weight * pair_loss(name, *sides) for name, weight in weights.items()) / len(step)
        nll = -torch.cat([policy(row["prompt"], row["chosen"]) for row in step]).mean()
        return total + nll * sum(weights.get(name, 0) for name in ("sft", "orpo", "cpo"))

    return loss


def trained(job):
    neuron_po.train(job)
    return Curve.of_run("run")


@pytest.mark.parametrize("name", [name for name in OBJECTIVES["dpo"].loss_names if not name.startswith("aot")])
def test_each_pair_loss_and_its_gradient_match_its_formula(name):
    torch.manual_seed(0)
    lengths, step = [[3, 5], [4, 1], [2, 2]], [{"prompt": n, "chosen": 0, "rejected": 1} for n in range(3)]
    policy, reference = ([[-torch.rand(n, dtype=torch.float64) * 3 for n in pair] for pair in lengths] for _ in "pr")
    leaves = [side.requires_grad_() for pair in policy for side in pair]
    expected = step_loss({name: 1})(step, lambda n, side: policy[n][side], lambda n, side: reference[n][side])

    objective = OBJECTIVES["dpo"]({"type": [name], "beta": BETA, "label_smoothing": SMOOTHING})
    sums, before = (np.array([[side.sum().item() for side in pair] for pair in one]) for one in (policy, reference))
    ones = np.ones((3, 1))
    loss = StepLoss(objective, LossContext(before, np.array(lengths), np.array([[0, 1]]), ones, ones, ones))
    gradient, values = loss.differentiate(np.stack([sums] * 6, axis=-1))
    assert values["loss"] == pytest.approx(expected.item())
    of_tokens = torch.autograd.grad(expected, leaves, materialize_grads=True)
    assert gradient.sum(-1).ravel() == pytest.approx([one[0].item() for one in of_tokens])
    assert objective.needs_reference == (name not in ("sft", "orpo", "simpo", "cpo"))


def test_losses_without_a_reference_train_without_scoring_one(job, zoo):
    weights = {"orpo": 0.5, "simpo": 1.0, "sft": 0.25}
    loss = {"type": list(weights), "loss_weights": list(weights.values()), "beta": BETA, "label_smoothing": SMOOTHING}
    made = job(adapter=zoo.adapter(zoo.model()), loss=loss, dataset__train=tiny.rows(count=7))
    trained(made).assert_close(plain.train(made, step_loss(weights)))
    assert not Path("run/reference.safetensors").exists()


class Hinge(Objective):
    """A whole objective: pairs, and a margin of two between their plain log-probabilities."""

    description, loss_names = "pairs, by a hinge", ("plain_hinge",)

    def data_taken(self, roles):
        return Takes(answers=2)

    def example_losses(self, answers: Answers, hyper):
        return Pairs(answers.ranks).mean((2 - gap(answers.logp)).relu())


def test_a_new_objective_trains_through_its_one_registration(job, zoo, monkeypatch):
    def expected(step, policy, reference):
        gaps = [
            policy(row["prompt"], row["chosen"]).sum() - policy(row["prompt"], row["rejected"]).sum() for row in step
        ]
        return (2 - torch.stack(gaps)).relu().mean()

    monkeypatch.setitem(OBJECTIVES, "hinge", Hinge)
    made = job(adapter=zoo.adapter(zoo.model()), dataset__eval=tiny.rows(count=3)) | {"type": "hinge"}
    trained(made).assert_close(plain.train(made, expected))
    assert "pairs, by a hinge" in Path("run/adapter/README.md").read_text()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"loss": {"type": "apo_zero", "f_divergence_type": "js_divergence"}}, "f_divergence_type: has no effect"),
        ({"loss": {"f_alpha_divergence_coef": 2}}, "without f_divergence_type"),
        ({"loss": {"ref_model_sync_steps": 2}}, "without sync_ref_model"),
        ({"loss": {"sync_ref_model": True}, "reference": {}}, "remove `reference`"),
        ({"loss": {"ld_alpha": 0.5}, "dataset__answers": 3}, "for pairs only"),
        ({"loss": {"type": "aot"}, "dataset__answers": 3}, "one pair for each example"),
        ({"loss": {"type": ["sigmoid", "aot"], "use_weighting": True}}, "none has a weight"),
        ({"loss": {"type": "ipo", "function": "mine.py:loss"}}, "takes its place"),
        ({"loss": {"router_aux_loss_coef": 0.1}}, "no load-balancing loss"),
        ({"context": 100}, "times the 64 tokens"),
    ],
)
def test_options_that_cannot_work_are_refused_by_name(job, changes, message):
    with pytest.raises(neuron_po.Refused, match=message):
        neuron_po.plan(job(**changes))


def test_weighted_losses_with_ld_alpha_agree_live_and_stored(job, zoo):
    made = job(
        adapter=zoo.adapter(zoo.model()), loss={"type": ["hinge", "sft"], "loss_weights": [0.7, 0.2], "beta": BETA}
    )
    neuron_po.train(made | {"output_dir": "unweighted"})
    made["loss"]["ld_alpha"] = 0.25
    trained(made).assert_close(plain.train(made, step_loss({"hinge": 0.7, "sft": 0.2}, tail=0.25)))


@pytest.mark.parametrize("name", OBJECTIVES["kto"].loss_names)
def test_kto_with_automatic_class_weights(job, zoo, name):
    made = job(
        "kto",
        adapter=zoo.adapter(zoo.model()),
        loss={"type": name, "desirable_weight": 2, "undesirable_weight": "auto"},
    )
    good = sum(row["label"] for row in tiny.rows("kto"))
    weights = 2, 2 * good / (14 - good)
    trained(made).assert_close(
        plain.train(made, lambda *step: plain.kto(*step, weights=weights, baseline=name == "kto"))
    )
    assert ("kl" in plain.log_of("run")[0]) == (name == "kto")


@pytest.mark.parametrize("label", [True, False])
def test_kto_takes_one_class_and_one_example_a_step_and_logs_the_raw_baseline(job, label):
    rows = [row | {"label": label, "completion": " yes"} for row in tiny.rows("kto", 5)]
    result = neuron_po.train(job("kto", dataset__train=rows, dataset__eval=rows[:1], train__batch_size=1))
    last, absent = result.log_history[4], "rewards/rejected" if label else "rewards/chosen"
    assert all(math.isfinite(value) for entry in result.log_history for value in entry.values()) and absent not in last
    assert (last["kl_unclamped"] > 0) == label and last["kl"] == max(last["kl_unclamped"], 0)


def test_one_vote_has_no_partner_to_train_with(job):
    made = job("kto", dataset__train=tiny.rows("kto", 1))
    with pytest.raises(neuron_po.Refused, match="at least two examples"):
        neuron_po.train(made)


def test_evaluation_gives_trls_metrics(job, zoo):
    held_out, tokenizer = tiny.rows(count=5, seed=9), zoo.tokenizer("bpe")
    metrics = neuron_po.train(job(dataset__eval=held_out)).metrics
    model = plain.load(zoo.model(), "run/adapter")
    policy, reference = plain.scorer(model, tokenizer), plain.scorer(plain.load(zoo.model()), tokenizer)
    with torch.no_grad():
        logps, before = (
            torch.tensor(
                [[score(row["prompt"], row[side]).sum() for side in ("chosen", "rejected")] for row in held_out]
            )
            for score in (policy, reference)
        )
        logits, targets = {"chosen": [], "rejected": []}, []
        for row in held_out:
            for side, found in logits.items():
                ids, start = (
                    [*tokenizer(row["prompt"] + row[side]).input_ids, 2],
                    len(tokenizer(row["prompt"]).input_ids),
                )
                found += model(torch.tensor([ids])).logits[0, start - 1 : -1]
                targets += ids[start:] * (side == "chosen")
        rewards, every = 0.1 * (logps - before), torch.stack(logits["chosen"] + logits["rejected"])
        expected = {
            "loss": plain.dpo(held_out, policy, reference),
            "rewards/chosen": rewards[:, 0].mean(),
            "rewards/rejected": rewards[:, 1].mean(),
            "rewards/margins": (rewards[:, 0] - rewards[:, 1]).mean(),
            "rewards/accuracies": (rewards[:, 0] > rewards[:, 1]).float().mean(),
            "logps/chosen": logps[:, 0].mean(),
            "logps/rejected": logps[:, 1].mean(),
            **{f"logits/{side}": torch.stack(found).mean() for side, found in logits.items()},
            "entropy": torch.distributions.Categorical(logits=every).entropy().mean(),
            "mean_token_accuracy": (every[: len(targets)].argmax(1) == torch.tensor(targets)).float().mean(),
        }
    assert {name: metrics[f"eval_{name}"] for name in expected} == pytest.approx(
        {name: float(value) for name, value in expected.items()}, abs=1e-4
    )


def test_sft_can_overfit_and_its_state_is_transformers(job, zoo):
    changes = {
        "train__num_train_epochs": 21,
        "train__lr_scheduler_type": "cosine",
        "train__warmup_ratio": 0.03,
        "train__logging_steps": 10,
    }
    rows = [{"text": "the cat sat on the red dog"}] * 5
    neuron_po.train(
        job("sft", model=zoo.model(initializer_range=0.5), dataset__train=rows, train__learning_rate=0.03, **changes)
    )
    state = TrainerState.load_from_json("run/trainer_state.json")
    schedule = get_cosine_schedule_with_warmup(torch.optim.SGD([torch.zeros(1)]), 2, 42).lr_lambdas[0]
    *entries, closing = state.log_history
    assert [entry["learning_rate"] for entry in entries] == [0.03 * schedule(step) for step in (9, 19, 29, 39)]
    assert (state.global_step, state.epoch, entries[-1]["mean_token_accuracy"]) == (42, 21, 1) and closing[
        "train_runtime"
    ] > 0
    assert entries[0]["num_tokens"] == 25 * (len(zoo.tokenizer("bpe")(rows[0]["text"]).input_ids) + 1)


def plain_rewards(folder, texts):
    model, tokenizer = AutoModelForSequenceClassification.from_pretrained(folder), plain.tokenizer_of(folder)
    assert model.config.num_labels == 1 and tokenizer.pad_token == tokenizer.eos_token
    with torch.no_grad():
        return model(
            **tokenizer(
                [text + tokenizer.eos_token for text in texts],
                padding=True,
                return_tensors="pt",
                return_token_type_ids=False,
            )
        ).logits[:, 0]


@pytest.mark.both_stacks
def test_a_reward_model_exports_as_a_classifier_that_scores_alike_in_padded_batches(job):
    rows = [row | {"margin": number / 10} for number, row in enumerate(tiny.rows())]
    too_long = rows[0] | {"chosen": " yes" * 99}
    made = job(
        "reward",
        dataset__train=[*rows, too_long],
        dataset__eval=rows,
        loss__center_rewards_coefficient=0.5,
        packaging="merged_model",
    )
    metrics = neuron_po.train(made).metrics
    rewards = plain_rewards(
        "run/merged", [row["prompt"] + row[side] for row in rows for side in ("chosen", "rejected")]
    ).view(-1, 2)
    gaps = rewards[:, 0] - rewards[:, 1]
    loss = -log(sigmoid(gaps - torch.arange(14) / 10)) + 0.5 * rewards.sum(1) ** 2
    expected = [loss.mean(), (gaps > 0).float().mean(), gaps.mean(), rewards.min(), rewards.mean(), rewards.max()]
    names = "loss", "accuracy", "margin", "min_reward", "mean_reward", "max_reward"
    assert [metrics[f"eval_{name}"] for name in names] == pytest.approx([float(value) for value in expected], abs=1e-4)
    neuron_po.score("run", output="scores.jsonl")
    *lines, last = map(json.loads, Path("scores.jsonl").read_text().splitlines())
    torch.testing.assert_close(torch.tensor([line["rewards"] for line in lines]), rewards, atol=1e-4, rtol=0)
    assert last == {"row": 14, "dropped": "too long"}


def test_regression_learns_a_score_column(job):
    rows = [row | {"stars": float(row.pop("label"))} for row in tiny.rows("kto")]
    made = job(
        "reward",
        dataset__train=rows,
        dataset__eval=rows,
        dataset__columns={"score": "stars"},
        packaging="merged_model",
        train__num_train_epochs=5,
    )
    result = neuron_po.train(made)
    errors = plain_rewards("run/merged", [row["prompt"] + row["completion"] for row in rows]) - torch.tensor(
        [row["stars"] for row in rows]
    )
    assert result.metrics["eval_loss"] == pytest.approx(float((errors**2).mean()), abs=1e-4)
    assert result.metrics["eval_loss"] < result.log_history[0]["loss"] / 2


def test_four_desirable_answers_to_three_are_within_ktos_advice():
    objective = OBJECTIVES["kto"]({})
    assert objective.prepare(np.array([1, 1, 1, 1, 0, 0, 0]), np.ones(7)) == []
    assert "1.50 to 1" in objective.prepare(np.array([1, 1, 1, 0, 0]), np.ones(5))[0]


def test_only_objectives_and_the_job_compare_anything_with_an_objectives_name():
    package = Path(neuron_po.__file__).parent
    others = [path for path in package.rglob("*.py") if path.relative_to(package).parts[0] not in ("objectives", "job")]
    comparisons = [
        (str(path), node)
        for path in others
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Compare | ast.MatchValue)
    ]
    asking = [
        (name, node.lineno)
        for name, node in comparisons
        if any(isinstance(part, ast.Constant) and part.value in OBJECTIVES for part in ast.walk(node))
    ]
    assert comparisons
    assert not asking, asking
