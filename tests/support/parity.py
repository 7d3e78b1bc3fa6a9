"""One DPO loss and its gradient, from plain transformers and PEFT and from our network, with no run around them."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from torch.nn.functional import logsigmoid
from transformers import AutoConfig, PreTrainedTokenizerFast
from transformers.pytorch_utils import Conv1D

import neuron_po
from neuron_po.backends.eager import Backend
from neuron_po.backends.selection import Choice
from neuron_po.data.examples import Example
from neuron_po.data.pack.batches import Tokens, build_chain
from neuron_po.data.pack.format import BatchFormat
from neuron_po.distributed.mesh import Layout, Mesh
from neuron_po.job import load_job
from neuron_po.model.describe.config import load_config
from neuron_po.model.describe.hf_model import auto_class
from neuron_po.model.describe.model_spec import ModelSpec
from neuron_po.model.network.adapter_shard import AdapterShard
from neuron_po.model.network.forward import DeviceBatch, token_values
from neuron_po.model.network.mixture.routing import Routing, balancing_loss
from neuron_po.model.network.network import Network
from neuron_po.model.probe.probe import with_packing_mode
from neuron_po.model.weights.adapter import start_values, unflatten
from neuron_po.model.weights.adapter_files import as_stored
from neuron_po.model.weights.weights import Weights
from neuron_po.planning.setup import prepare

_draw = np.random.RandomState(1).randint
_OPENING = _draw(70, 300, 3)
PAIRS = [
    Example(np.concatenate([_OPENING, _draw(70, 300, prompt)]), [_draw(70, 300, chosen), _draw(70, 300, rejected)])
    for prompt, chosen, rejected in ((2, 6, 4), (6, 3, 5))
]


@dataclass
class Result:
    scores: torch.Tensor
    loss: float
    gradient: dict
    aux_loss: float = 0.0

    def assert_close(self, expected, tolerance=1e-5):
        torch.testing.assert_close(vars(self), vars(expected), atol=tolerance, rtol=tolerance)
        # A small gradient would be within the tolerance of zero.
        largest = max(float(part.abs().max()) for part in expected.gradient.values())
        assert largest > 0
        torch.testing.assert_close(self.gradient, expected.gradient, atol=largest / 100, rtol=0)


def dpo_loss(scores):
    chosen, rejected = scores.view(-1, 2).t()
    return -logsigmoid(0.1 * (chosen - rejected)).mean()


def load_plain(folder, adapter=None):
    auto = auto_class(AutoConfig.from_pretrained(folder))
    model, report = auto.from_pretrained(
        folder, attn_implementation="eager", dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"], report["missing_keys"]
    return (PeftModel.from_pretrained(model, adapter) if adapter else model).eval()


def plain_score(model, prompt, answer):
    prompt, answer = torch.tensor(prompt).long(), torch.tensor(answer).long()
    if model.config.is_encoder_decoder:
        logits = model(input_ids=prompt[None], labels=answer[None]).logits[0]
    else:
        logits = model(input_ids=torch.cat([prompt, answer])[None], use_cache=False).logits[0, len(prompt) - 1 : -1]
    return logits.log_softmax(-1).gather(1, answer[:, None]).sum()


def plain_scores(model):
    return torch.stack([plain_score(model, pair.prompt, answer) for pair in PAIRS for answer in pair.answers])


def plain(folder, adapter, aux=False):
    """Gives the model a random LoRA, which it saves as `adapter`, on every linear layer but routers and experts."""
    model = load_plain(folder)
    left_out = {"experts", "gate", "router"} | ({"out_proj"} if hasattr(model.config, "use_conv_bias") else set())
    left_out |= {"out_proj"} if model.config.model_type in ("falcon_h1", "nemotron_h") else set()
    targets = [
        name
        for name, layer in model.named_modules()
        if isinstance(layer, torch.nn.Linear | Conv1D) and layer is not model.get_output_embeddings()
        if not left_out & set(name.split("."))
    ]
    torch.manual_seed(1)
    model = get_peft_model(model, LoraConfig(r=2, lora_alpha=1, target_modules=targets, init_lora_weights=False)).eval()
    model.peft_config["default"].target_modules = targets
    model.save_pretrained(adapter, save_embedding_layers=False)
    return plain_result(model, aux)


def plain_result(model, aux=False):
    scores = plain_scores(model)
    loss, aux_loss = dpo_loss(scores), _plain_aux_loss(model) if aux else torch.zeros(())
    (loss + aux_loss).backward()
    gradient = {
        name.replace(".default", ""): torch.zeros_like(value) if value.grad is None else value.grad
        for name, value in model.named_parameters()
        if value.requires_grad
    }
    return Result(scores.detach(), loss.item(), gradient, aux_loss.item())


def _plain_aux_loss(model):
    sequences = [torch.from_numpy(np.concatenate([pair.prompt, answer])) for pair in PAIRS for answer in pair.answers]
    ids = torch.nn.utils.rnn.pad_sequence(sequences, batch_first=True)
    return model(input_ids=ids, attention_mask=(ids > 0).long(), output_router_logits=True, use_cache=False).aux_loss


class ThreadRank(Backend):
    """Tensor-parallel ranks as threads, which cost no process."""

    def __init__(self, rank, parts, meeting):
        super().__init__(Choice("cpu", "a test", "float32"), Mesh.consecutive(rank, Layout(*[len(parts)] * 3)))
        self.parts, self.meeting = parts, meeting

    def _all_reduce(self, tensor, scope, op):
        self.parts[self.mesh.rank] = tensor
        self.meeting.wait()
        result = torch.stack(self.parts).sum(0) if op == "sum" else torch.stack(self.parts).amax(0)
        self.meeting.wait()
        return result


def on_ranks(ranks, work):
    """Each rank's result of `work(backend)`."""
    parts, meeting = [None] * ranks, threading.Barrier(ranks, timeout=60)
    with ThreadPoolExecutor(ranks) as pool:
        return list(pool.map(work, [ThreadRank(rank, parts, meeting) for rank in range(ranks)]))


def model_spec_of(folder, adapter=None, quantization=None):
    adapter = adapter and Path(adapter)
    return with_packing_mode(ModelSpec(folder, load_config(folder), adapter, None, None, False, quantization))


def ours(model_spec, ranks=1, checkpointing=False, aux=False, whole=None):
    """With the start adapter, or the flat buffer `whole`. The gradient has the names and shapes of PEFT's files."""
    weights = Weights(model_spec.source)
    weights.require(model_spec.stored_shapes())
    whole = start_values(model_spec, weights, 0) if whole is None else whole
    return on_ranks(ranks, lambda backend: on_rank(model_spec, weights, whole, backend, checkpointing, aux))[0]


def on_rank(model_spec, weights, whole, backend, checkpointing=False, aux=False):
    kind = model_spec.packing_mode.rows
    rows, width = ([[0, 1]], 40) if kind == "trees" else ([[0], [1]], 16)
    (batch,) = build_chain(BatchFormat(len(rows), width, kind=kind, keeps_last_token=aux), PAIRS, rows).batches
    moved = DeviceBatch(torch.from_numpy(batch.tokens), None if kind != "encoder" else torch.from_numpy(batch.prompts))
    copies = Tokens(*moved.tokens).copies.flatten()

    network = Network(model_spec, backend, weights, checkpointing)
    shard = AdapterShard(network.shard, backend.put)
    part = shard.part_of(whole).clone().requires_grad_()
    adapter = unflatten(shard.shapes, part)
    routing, aux_loss = None, 0.0
    with network.using(adapter):
        if aux:
            with torch.no_grad():
                token_values(network, adapter, moved, routing=(counted := Routing(copies)))
            aux_loss, router_weights = balancing_loss(counted.load.numpy())
            routing = Routing(copies, torch.from_numpy(router_weights))
        logps = token_values(network, adapter, moved, routing=routing)[batch.entries.token, 0]
        scores = torch.zeros(4).index_add(0, torch.from_numpy(batch.entries.slot), logps)
        (loss := dpo_loss(scores)).backward()
    gradient = as_stored(model_spec, backend.all_reduce(shard.as_whole(part.grad), "tensor"))
    return Result(scores.detach(), loss.item(), gradient, aux_loss)


def _examples(job):
    examples = prepare(load_job(job)).load_examples()
    return [examples[number] for number in examples.train]


@torch.no_grad()
def _assert_gives(model, examples, lines):
    expected = [[float(plain_score(model, one.prompt, answer)) for answer in one.answers] for one in examples]
    np.testing.assert_allclose([line["logps"] for line in lines], expected, rtol=1e-5, atol=1e-5)


def check_exports(job):
    """Train and export a job. Plain transformers must give what `score` gives, with the adapter and when merged."""
    neuron_po.train(job, overwrite=True)
    run, examples = Path(job["output_dir"]), _examples(job)[:3]
    neuron_po.export(run, overrides={"packaging": "model_and_adapter"})
    trained = neuron_po.score(run)[:3]
    with torch.no_grad():
        before = plain_score(load_plain(job["model"]), examples[0].prompt, examples[0].answers[0])
    assert abs(before - trained[0]["logps"][0]) > 1e-3, "nothing was trained"
    _assert_gives(load_plain(job["model"], run / "adapter"), examples, trained)
    _assert_gives(load_plain(run / "merged"), examples, trained)


def check_sample(job):
    """After `check_exports`: `sample` writes what plain transformers does, before tuning and after."""
    run, prompt = Path(job["output_dir"]), torch.tensor(_examples(job)[0].prompt).long()[None]
    sampled, tokenizer = (
        neuron_po.sample(run, max_new_tokens=4)[0],
        PreTrainedTokenizerFast.from_pretrained(job["model"]),
    )
    for when, model in (("before", load_plain(job["model"])), ("after", load_plain(run / "merged"))):
        settings = {"max_new_tokens": 4, "eos_token_id": tokenizer.eos_token_id, "forced_eos_token_id": None}
        ids = model.generate(prompt, attention_mask=torch.ones_like(prompt), **settings)[0]
        written = ids[1 if model.config.is_encoder_decoder else prompt.shape[1] :]
        assert sampled[when] == tokenizer.decode(written, skip_special_tokens=True)
