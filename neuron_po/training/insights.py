"""What the report shows of an evaluation: the worst held-out examples, and sampled answers."""

import numpy as np

from neuron_po import console
from neuron_po.data.examples import Examples, unmarked
from neuron_po.engine.loss import Outcome
from neuron_po.learner.learner import Learner
from neuron_po.runs.history import History

WORST_SHOWN, SAMPLES_LOGGED, SAMPLE_TOKENS, SHOWN_TOKENS = 5, 3, 48, 200


def note_worst(history: History, learner: Learner, examples: Examples, outcome: Outcome) -> None:
    decode, worst = learner.model.renderer.tokenizer.decode, []
    for place in np.argsort(outcome.margins, kind="stable")[:WORST_SHOWN]:
        number = examples.eval[place]
        example = examples[number]
        worst.append(
            {
                "row": int(examples.rows[number]),
                "margin": float(outcome.margins[place]),
                "value": examples.values[number],
                "prompt": decode(example.prompt[-SHOWN_TOKENS:]),
                "answers": [decode(unmarked(ids)[:SHOWN_TOKENS]) for ids in example.answers],
            }
        )
    history.insights["worst"] = worst
    longer = outcome.tokens[:, 0] - outcome.tokens[:, -1]
    varies = longer.std() > 0 and outcome.margins.std() > 0
    history.insights["length_correlation"] = float(np.corrcoef(longer, outcome.margins)[0, 1]) if varies else None


def note_samples(history: History, learner: Learner, examples: Examples) -> None:
    """Greedy answers to a few held-out prompts. Every rank takes part."""
    rollout = learner.job.sampling
    rollout = rollout.model_copy(
        update={"temperature": 0, "max_new_tokens": min(SAMPLE_TOKENS, rollout.max_new_tokens)}
    )
    prompts = [ids.tolist() for number in examples.eval[:SAMPLES_LOGGED] if len(ids := examples[number].prompt)]
    for ids, answer in zip(prompts, learner.complete(prompts, [0] * len(prompts), rollout), strict=True):
        prompt = learner.model.renderer.tokenizer.decode(ids[-SHOWN_TOKENS:])
        history.insights.setdefault("samples", []).append(
            {"step": history.step, "prompt": prompt, "answer": answer.text}
        )
        console.say(f"Sample at step {history.step}: {prompt[-80:]!r} -> {answer.text!r}")
