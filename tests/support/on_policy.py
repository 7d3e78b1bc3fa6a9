"""On-policy training against an obvious loop in plain transformers and PEFT, on the answers that a run recorded."""

import json
import shutil
import statistics
from itertools import permutations
from pathlib import Path

import torch
from peft import get_peft_model_state_dict
from torch.nn.functional import logsigmoid

from tests.support import plain, tiny

EPSILON = 1e-5
# The second prompt's answers all score alike, and one of the third's has no score.
REWARD = """
def reward(completion_ids, kind, **_):
    scores = [sum(token % 3 for token in ids) / len(ids) for ids in completion_ids]
    scores = [1.0 if one == 1 else score for one, score in zip(kind, scores)]
    return [None if one == 2 and place % 4 == 0 else score for place, (one, score) in enumerate(zip(kind, scores))]
"""


def on_policy_job(job, zoo, type="grpo", **changes):
    """Two steps of three prompts. The model has many stop ids, so that some answers end and others are cut off."""
    Path("check.py").write_text(REWARD)
    prompts = [{"prompt": row["prompt"], "kind": number % 3} for number, row in enumerate(tiny.rows(count=6))]
    model = str(Path(shutil.copytree(zoo.model(), "model", dirs_exist_ok=True)).resolve())
    Path("model/generation_config.json").write_text(json.dumps({"eos_token_id": list(range(100, 300, 4))}))
    settings = {"dataset__train": prompts, "reward": "check.py:reward", "train__batch_size": 3, "loss": {}}
    settings |= {"rollout": {"n": 4, "max_new_tokens": 6, "temperature": 0.8, "slots": 5}}
    # With the usual epsilon, Adam turns the rounding of a tiny gradient into a whole step.
    settings |= {"train__adam_epsilon": EPSILON}
    return job(type, model=model, adapter=zoo.adapter(zoo.model()), **settings | changes)


def recorded(job, step):
    text = Path(job["output_dir"], f"rollouts/step-{step}.jsonl").read_text()
    return [json.loads(line) for line in text.splitlines()]


def _logps(model, group, temperature=1.0):
    prompt, found = group["prompt_ids"], []
    for ids in group["token_ids"]:
        logits = model(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1]
        found.append((logits / temperature).log_softmax(-1)[range(len(ids)), ids])
    return found


def _advantage(reward, own, everyone, options):
    own = [one for one in own if one is not None]
    if reward is None:
        return 0.0
    if options["type"] == "rloo":
        return reward - (sum(own) - reward) / (len(own) - 1)
    spread = {"group": statistics.stdev(own) + 1e-4, "batch": statistics.stdev(everyone) + 1e-4, "none": 1}
    return (reward - statistics.mean(own)) / spread[options.get("scale_rewards", "group")]


def grpo(job, groups, policy, old, reference):
    options = {"type": "dapo"} | job["loss"]
    name, beta = options["type"], options.get("beta", 0.05 * (options["type"] == "rloo"))
    low, high = options.get("epsilon", 0.2), options.get("epsilon_high", options.get("epsilon", 0.2))
    everyone, terms = [one for group in groups for one in group["scores"] if one is not None], []
    for group, *logps in zip(groups, policy, old, reference, strict=True):
        kept = [not options.get("mask_truncated_completions") or why == "stop" for why in group["finish_reasons"]]
        rewards = group["scores"]
        if name == "rloo":
            drifts = [float((one - other).sum()) * keep for one, other, keep in zip(*logps[1:], kept, strict=True)]
            rewards = [None if one is None else one - beta * drift for one, drift in zip(rewards, drifts, strict=True)]
        for reward, keep, now, before, start in zip(rewards, kept, *logps, strict=True):
            advantage, change = _advantage(reward, rewards, everyone, options), (now - before) * keep
            by_answer = change.sum() if name == "rloo" else change.mean()
            ratio = (by_answer if name == "rloo" or "importance_sampling_level" in options else change).exp()
            term = -torch.min(ratio * advantage, ratio.clamp(1 - low, 1 + high) * advantage)
            if name == "cispo":
                term = -ratio.clamp(max=high).detach() * advantage * now
            if name != "rloo":
                term = (term + beta * change.exp() * ((start - now).exp() - (start - now) - 1))[: len(now) * keep]
            terms.append(term)
    total = sum(term.sum() for term in terms)
    if name == "grpo":
        return sum(term.mean() for term in terms if len(term)) / len(terms)
    if name in ("dapo", "cispo"):
        return total / sum(map(len, terms))
    return total / len(terms) / (job["rollout"]["max_new_tokens"] if name == "dr_grpo" else 1)


def _scored(group):
    return [(place, score) for place, score in enumerate(group["scores"]) if score is not None]


def dpo(job, groups, policy, old, reference):
    losses = []
    for group, now, start in zip(groups, policy, reference, strict=True):
        ratios = [one.sum() - other.sum() for one, other in zip(now, start, strict=True)]
        pairs = [(i, j) for (i, high), (j, low) in permutations(_scored(group), 2) if high > low]
        losses += [sum(-logsigmoid(0.1 * (ratios[i] - ratios[j])) for i, j in pairs) / len(pairs)] if pairs else []
    return sum(losses) / len(losses)


def kto(job, groups, policy, old, reference):
    """apo_zero_unpaired, which has no baseline."""
    losses = []
    for group, now, start in zip(groups, policy, reference, strict=True):
        for place, score in _scored(group):
            sign = 1 if score >= job["dataset"]["threshold"] else -1
            losses.append(1 - torch.sigmoid(sign * 0.1 * (now[place].sum() - start[place].sum())))
    return sum(losses) / len(losses)


def sft(job, groups, policy, old, reference):
    def best(group):
        return max(_scored(group), key=lambda one: (one[1], group["finish_reasons"][one[0]] == "stop"))[0]

    return -torch.cat([now[best(group)] for group, now in zip(groups, policy, strict=True)]).mean()


def check_run(job, tolerance=1e-5):
    """After the job has been trained, with a linear schedule."""
    found, iterations = plain.Curve.of_run(job["output_dir"]), job["loss"].get("num_iterations", 1)
    temperature = job["rollout"]["temperature"] if job["type"] == "grpo" else 1.0
    model, frozen = plain.load(job["model"], job["adapter"], trainable=True), plain.load(job["model"], job["adapter"])
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, job["train"]["learning_rate"], eps=EPSILON, weight_decay=0)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / len(found.losses))
    losses, norms = [], []
    for step in range(len(found.losses)):
        groups = recorded(job, step + 1)
        with torch.no_grad():
            reference = [_logps(frozen, group, temperature) for group in groups]
            if step % iterations == 0:
                old = [_logps(model, group, temperature) for group in groups]
        loss = globals()[job["type"]](job, groups, [_logps(model, one, temperature) for one in groups], old, reference)
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(trained, 1.0).item())
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    # On answers that were trained on before, every ratio may be clipped.
    assert (
        len(losses) == 2 * iterations and min(norms[::iterations]) > 0 and max(norms[iterations - 1 :: iterations]) > 0
    )
    found.assert_close(
        plain.Curve(losses, norms, get_peft_model_state_dict(model, save_embedding_layers=False)), tolerance
    )
