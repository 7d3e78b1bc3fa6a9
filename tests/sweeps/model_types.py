"""Every causal model type in the installed transformers, built tiny, against plain transformers and PEFT.

    make sweep-model_types [OPTIONS="--exports llama mamba"]

Each type ends in a match of scores, loss and gradient, or in a refusal. Anything else fails the sweep.
"""

import argparse
import contextlib
import io
import os
import signal
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from pathlib import Path

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from neuron_po.errors import Refused
from neuron_po.model.describe.versions import lost_by_peft
from neuron_po.model.probe.operators import lacking_on_neuron
from neuron_po.model.weights.adapter_files import flatten
from tests.support import any_model, parity, tiny
from tests.support.exports import Opened

CPU_SECONDS_EACH = 90
LEAST_SHARE = 0.8
MATCH, REFUSED, NO_PLAIN, FAILED = "match", "refused", "plain cannot train it", "FAILED"


class OutOfTime(BaseException):
    """No `Exception`, which the product would take for the model's own failure."""


def check_new_adapter(model, folder):
    """The default LoRA, routed experts included, gives its scores in PEFT and when merged."""
    opened = Opened(model, lora={"rank": 4}).trained(0.02)
    model_spec = opened.model_spec
    # What has no gradient stays zero in training, as where a model reads a layer's weight and never calls it.
    opened.flat *= flatten(model_spec, parity.ours(model_spec, whole=opened.flat).gradient) != 0
    scores = parity.ours(model_spec, whole=opened.flat).scores
    merged, adapted = (
        parity.load_plain(opened.merge(folder / "merged")),
        parity.load_plain(model, opened.adapter(folder / "new")),
    )
    torch.testing.assert_close(parity.plain_scores(merged), scores, atol=1e-5, rtol=1e-5)
    is_loaded = torch.allclose(parity.plain_scores(adapted), scores, atol=1e-5, rtol=1e-5)
    assert is_loaded == (lost_by_peft(model_spec) is None), "the model card is wrong about PEFT"


def outcome(model_type, folder, zoo, exports):
    try:
        model = any_model.save(model_type, folder / "model", zoo.tokenizer("bpe"))
        expected = parity.plain(model, folder / "adapter")
    except (Exception, OutOfTime) as error:
        return NO_PLAIN, repr(error)
    try:
        model_spec = parity.model_spec_of(model, folder / "adapter")
        parity.ours(model_spec, checkpointing=True).assert_close(expected)
        lacking = lacking_on_neuron(model_spec)
        check_new_adapter(model, folder)
        if exports:
            rows = tiny.rows(count=3)
            parity.check_exports(tiny.job(zoo, folder, "dpo", model=model, dataset__train=rows, shape=[1, 40]))
    except Refused as error:
        return REFUSED, str(error).replace(str(folder), "")
    except (Exception, OutOfTime) as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        return FAILED, f"{Path(place.filename).name}:{place.lineno} {error!r}"
    return MATCH, model_spec.packing_mode.name + (f"; Neuron lacks {', '.join(lacking)}" if lacking else "")


def out_of_time(*_):
    raise OutOfTime(f"over {CPU_SECONDS_EACH} seconds")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", default=MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    parser.add_argument("--exports", action="store_true", help="also train each, and check its exports against `score`")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    signal.signal(signal.SIGPROF, out_of_time)
    counts = Counter()
    with tempfile.TemporaryDirectory() as home:
        os.environ["NEURON_PO_HOME"], zoo = home, tiny.Zoo(Path(home))
        for model_type in options.types:
            signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS_EACH)
            with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
                kind, detail = outcome(model_type, Path(folder), zoo, options.exports)
            counts[kind] += 1
            print(f"{model_type:26} {kind}: {' '.join(detail.split())[:300]}", flush=True)
    signal.setitimer(signal.ITIMER_PROF, 0)
    trainable = counts.total() - counts[NO_PLAIN]
    print(f"transformers {transformers.__version__}: {dict(counts)}; {counts[MATCH]} of {trainable} match")
    return int(counts[FAILED] > 0 or counts[MATCH] < LEAST_SHARE * trainable)


if __name__ == "__main__":
    sys.exit(main())
