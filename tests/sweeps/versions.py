"""Tiny models of many types, saved and exported on one stack and read on the other.

    make sweep-versions OPTIONS="write FOLDER [TYPE ...]"
    make xla-sweep-versions OPTIONS="read FOLDER"

and the other way round. With no type, `write` takes the families below; `all` is every causal type.
"""

import json
import re
import sys
from collections import Counter
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import CONFIG_MAPPING
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from neuron_po.errors import Refused, first_line
from neuron_po.model.describe.families import FAMILIES
from tests.support import any_model, exports, parity, tiny

TYPES = [*FAMILIES, "gemma3", "mistral3", "qwen3_5", "gemma4_text", "lfm2", "t5", "gpt_neox", "gpt2", "phi", "olmoe"]
_ROPE_BASES = re.compile(r'("(?:rope_theta|rope_local_base_freq|rotary_emb_base)": )[0-9.e+]+')


def logits(folder, adapter=None):
    return exports.logits(parity.load_plain(str(folder), adapter and str(adapter)))


def export(model, folder, spread):
    """A merged model and an adapter, with a random LoRA of this size."""
    opened = exports.Opened(model).trained(spread)
    return opened.merge(folder / "merged"), opened.adapter(folder / "adapter")


def same(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4 * max(float(expected.abs().max()), 1), rtol=0)


def as_published(tensors):
    """5 leaves a level out of the names of a vision tower that it did not load, and 4.57 cannot read those."""
    level = re.compile(r"vision_tower\.(vision_model\.)?")
    return {level.sub("vision_tower.vision_model.", name): value for name, value in tensors.items()}


def write(folder):
    model = folder / "model"
    try:
        any_model.save(folder.name, model, tiny.make_tokenizer("bpe"))
        # A base that is no version's default, so that one which falls back to its default shows.
        config = model / "config.json"
        config.write_text(_ROPE_BASES.sub(r"\g<1>7.0", config.read_text()))
        if folder.name == "gemma3":
            exports.change_tensors(model / "model.safetensors", as_published)
        base = logits(model)
    except Exception:
        return "not built by transformers"
    merged, adapter = export(model, folder / "first", spread=0.03)
    same(logits(merged), trained := logits(model, adapter))
    save_file({"base": base, "trained": trained}, folder / "logits.safetensors")
    return "same"


def read(folder):
    kind = json.loads((folder / "model/config.json").read_text())["model_type"]
    if kind not in CONFIG_MAPPING:
        return "not in this transformers"
    expected = load_file(folder / "logits.safetensors")
    unchanged, _ = export(folder / "model", folder / "second", spread=0)
    same(logits(unchanged), expected["base"])
    same(logits(folder / "first/merged"), expected["trained"])
    same(logits(unchanged, folder / "first/adapter"), expected["trained"])
    return "same"


def main(stage, root, *types):
    root = Path(root).resolve()
    if stage == "write":
        types = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES if types == ("all",) else types or TYPES
        folders = [root / kind for kind in types if kind in CONFIG_MAPPING]
    else:
        folders = sorted(path.parent for path in root.glob("*/logits.safetensors"))
    counts = Counter()
    for folder in folders:
        try:
            outcome = {"write": write, "read": read}[stage](folder)
        except Refused as error:
            outcome = f"refused: {error}"
        except Exception as error:
            outcome = f"FAILED: {type(error).__name__}: {first_line(error)}"
        print(f"{folder.name:24} {outcome}", flush=True)
        counts[outcome.partition(":")[0]] += 1
    print(dict(counts))
    return bool(counts["FAILED"])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
