"""Scores and answers from plain transformers and PEFT, one sequence at a time."""

import json
from pathlib import Path

import torch
from peft import PeftModel
from transformers import AutoModelForSequenceClassification

from tests.support import plain


def read_rows(path):
    return [json.loads(line) for line in Path(path).read_text().split("\n")[:-1]]


def only_set(result, run=0):
    (found,) = result["runs"][run]["sets"].values()
    return found


def logps_under(model, adapter=None):
    """From a prompt and an answer to each token's log-probability."""
    return torch.no_grad()(plain.scorer(plain.load(model, adapter and str(adapter)), plain.tokenizer_of(model)))


def reward_under(model, run):
    tokenizer = plain.tokenizer_of(model)
    # The tiny tokenizer pads with its EOS, and transformers reads a reward before any padding.
    base = AutoModelForSequenceClassification.from_pretrained(model, num_labels=1, pad_token_id=tokenizer.eos_token_id)
    tuned = PeftModel.from_pretrained(base, str(run / "adapter")).eval()
    return torch.no_grad()(
        lambda prompt, answer: float(tuned(torch.tensor([tokenizer(prompt + answer).input_ids])).logits)
    )


def greedy_under(model, adapter=None):
    """From a plain prompt to its answer's text and tokens."""
    loaded, tokenizer = plain.load(model, adapter and str(adapter)), plain.tokenizer_of(model)

    def answer(prompt, most):
        ids = torch.tensor([tokenizer(prompt).input_ids])
        output = loaded.generate(input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=most)
        written = [token for token in output[0, ids.shape[1] :].tolist() if token != tokenizer.eos_token_id]
        return tokenizer.decode(written, skip_special_tokens=True), len(written)

    return answer
