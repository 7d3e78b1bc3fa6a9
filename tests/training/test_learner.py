"""The public `Learner`, against plain transformers and PEFT."""

import json
from pathlib import Path

import pytest
import torch
from peft import get_peft_model_state_dict
from safetensors.torch import load_file

import neuron_po
from neuron_po import Refused
from tests.support import plain, tiny
from tests.support.learner import check_loop
from tests.support.processes import call


@pytest.mark.parametrize("objective", ["dpo", "kto", "sft"])
def test_a_loop_of_ones_own_matches_the_plain_implementation(job, zoo, objective):
    check_loop(job(objective, adapter=zoo.adapter(zoo.model())))


def test_the_loop_matches_on_two_ranks(job, zoo):
    jobs = [job(adapter=zoo.adapter(zoo.model()), tensor_parallel_size=size) for size in (1, 2)]
    call(check_loop, *jobs, ranks=2)


def test_gradients_add_up_and_a_loss_can_read_tokens(job, zoo):
    made, records = (
        job(adapter=zoo.adapter(zoo.model()), shape=[1, 16], context=64, train__max_grad_norm=0),
        tiny.rows(count=4),
    )

    def early_tokens_count_more(answers):
        ratios = (answers.token_logps - answers.reference_token_logps + 1) ** 3 * answers.token_mask
        return (ratios / torch.arange(1, ratios.shape[-1] + 1)).sum()

    with neuron_po.Learner(made) as learner:
        for _ in range(2):
            losses = [learner.forward_backward(half, early_tokens_count_more) for half in (records[:2], records[2:])]
            norm = learner.optim_step(1e-2)["grad_norm"]
        learner.save("saved")

    tokenizer, model = plain.tokenizer_of(made["model"]), plain.load(made["model"], made["adapter"], trainable=True)
    policy, reference = (plain.scorer(one, tokenizer) for one in (model, plain.load(made["model"], made["adapter"])))
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, 1e-2, weight_decay=0)
    for _ in range(2):
        optimizer.zero_grad()
        texts = [(record["prompt"], record[side]) for record in records for side in ("chosen", "rejected")]
        cubes = [(policy(*text) - reference(*text).detach() + 1) ** 3 for text in texts]
        loss = sum(cube / (place + 1) for answer in cubes for place, cube in enumerate(answer))
        loss.backward()
        expected_norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in trained])
        optimizer.step()
    assert sum(one["loss"] for one in losses) == pytest.approx(loss.item(), rel=1e-4)
    assert norm == pytest.approx(expected_norm.item(), rel=1e-4)
    expected = get_peft_model_state_dict(model, save_embedding_layers=False)
    torch.testing.assert_close(load_file("saved/adapter_model.safetensors"), expected, atol=1e-4, rtol=0)


def test_two_adapters_take_turns_on_one_engine(job, zoo):
    """One is a new LoRA, which scoring leaves out. That must not reach the other."""
    records = tiny.rows(count=2)
    with neuron_po.Learner(job()) as learner:
        fresh, before = learner.state, learner.score(records)
        learner.state = learner.engine.load(learner.model.adapter + 0.05)
        other = learner.score(records)
        learner.save("other")
        learner.state = fresh
        assert learner.score(records) == before
    scorer = plain.scorer(plain.load(zoo.model(), "other"), plain.tokenizer_of(zoo.model()))
    assert other[0]["logps"][0] == pytest.approx(scorer(records[0]["prompt"], records[0]["chosen"]).sum().item(), 1e-5)
    assert other != before


def test_a_run_is_its_own_reference_and_misuse_is_refused(job):
    run, records = neuron_po.train(job()), tiny.rows(count=2)
    with neuron_po.Learner(run) as learner:
        assert learner.score(records) == neuron_po.score(run, records)
        with pytest.raises(Refused, match="no gradient"):
            learner.optim_step()
        assert learner.forward_backward(records)["rewards/margins"] == pytest.approx(0, abs=1e-6)
        saved = learner.save("saved")
    assert json.loads(Path(saved, "adapter_config.json").read_text())["peft_type"] == "LORA"
    with pytest.raises(Refused, match="closed"):
        learner.score(records)
    with pytest.raises(Refused, match="torchrun"):
        neuron_po.Learner(job(world_size=2))
