"""Published tokenizers give the tokens of their tokenizer.json, here and in an export. Run it on both stacks:

python -m tests.sweeps.published_tokens DATA_FOLDER [MODEL...]
"""

import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from tokenizers import Tokenizer
from transformers import AutoTokenizer

from neuron_po.data.tokenize.renderer import load_renderer
from neuron_po.data.tokenize.tokenizer_files import model_file, write_tokenizer
from neuron_po.job import Job

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-135M", "google/flan-t5-small")


def strings(value):
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from strings(item)
    elif isinstance(value, str):
        yield value


def texts_in(folder):
    texts = set()
    for path in folder.rglob("*.json*"):
        content = path.read_text(encoding="utf-8")
        parts = content.split("\n") if path.suffix == ".jsonl" else [content]
        texts.update(strings([json.loads(part) for part in parts if part.strip()]))
    return sorted(texts)


def differences(model, texts):
    """For each way to the tokens, how many texts get other ones than tokenizer.json gives."""
    published = Tokenizer.from_file(str(model_file(model, "tokenizer.json")))
    published.no_truncation()
    published.no_padding()
    expected = [one.ids for one in published.encode_batch(texts, add_special_tokens=False)]
    renderer = load_renderer(Job(type="sft", model=model), model, "2025-01-01")
    with TemporaryDirectory() as folder:
        write_tokenizer(renderer.tokenizer, renderer.tokenizer.pad_token_id, Path(folder))
        found = {
            "training": [one.ids for one in renderer.encode(texts)],
            "export": AutoTokenizer.from_pretrained(folder)(texts, add_special_tokens=False, verbose=False).input_ids,
        }
    return {way: sum(ours != theirs for ours, theirs in zip(ids, expected, strict=True)) for way, ids in found.items()}


def main():
    texts = texts_in(Path(sys.argv[1]))
    found = {model: differences(model, texts) for model in sys.argv[2:] or MODELS}
    print(f"{len(texts)} texts", *(f"{model}: {counts}" for model, counts in found.items()), sep="\n")
    return not texts or any(any(counts.values()) for counts in found.values())


if __name__ == "__main__":
    sys.exit(main())
