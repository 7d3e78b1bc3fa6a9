"""A model opened and merged as a job does it, with no run around it."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from neuron_po.exporting.merging import save_merged
from neuron_po.job import Job
from neuron_po.model.weights.adapter import start_values
from neuron_po.model.weights.adapter_files import save_adapter
from neuron_po.model.weights.weights import Weights
from neuron_po.planning.setup import describe_model

IDS = torch.arange(70, 90)[None]


class Opened:
    """A model and its start adapter, as a job has them before its first step."""

    def __init__(self, model, type="dpo", **keys):
        job = Job(type=type, model=str(Path(model).resolve()), **keys)
        self.renderer, self.model_spec = describe_model(job, "2026-01-01")
        self.weights = Weights(job.model)
        self.weights.require(self.model_spec.stored_shapes())
        self.flat = start_values(self.model_spec, self.weights, seed=0)

    def trained(self, spread):
        """With random values in place of what training would give."""
        self.flat = self.flat + spread * torch.randn(self.flat.shape, generator=torch.Generator().manual_seed(0))
        return self

    def adapter(self, folder="adapter"):
        save_adapter(self.model_spec, self.flat, Path(folder))
        return str(folder)

    def merge(self, folder="merged", precision="float32"):
        Path(folder).mkdir(parents=True)
        save_merged(self.model_spec, self.renderer, self.weights, self.flat, precision, Path(folder))
        return str(folder)


def copy_of(folder, name="model"):
    return Path(shutil.copytree(folder, name)).resolve()


def change_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def change_tensors(path, change):
    save_file(change(load_file(path)), path, {"format": "pt"})


@torch.no_grad()
def logits(model):
    answer = {"decoder_input_ids": IDS} if model.config.is_encoder_decoder else {}
    return model(input_ids=IDS, use_cache=False, **answer).logits.contiguous()


def assert_same_logits(first, second):
    torch.testing.assert_close(logits(first), logits(second), atol=2e-5, rtol=1e-5)
