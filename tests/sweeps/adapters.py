"""Real runs with a LoRA on experts, on the embedding and on the head, against plain transformers and PEFT.

make sweep-adapters xla-sweep-adapters
"""

import sys

import pytest

from neuron_po.model.describe.config import BEFORE_5
from tests.model import test_expert_lora, test_table_lora
from tests.support import parity, plain
from tests.support.processes import call, cli
from tests.support.runs import run
from tests.support.sampling import check_sampling


@pytest.fixture(params=["qwen3_moe", "mixtral", "gpt_oss", "tied", "untied"])
def made(request, job, zoo):
    if request.param in ("tied", "untied"):
        model = zoo.model(tie_word_embeddings=request.param == "tied")
        _, adapter = test_table_lora.by_peft(model, target_modules=["v_proj", *test_table_lora.TABLES])
    else:
        model = zoo.model(request.param)
        _, adapter = test_expert_lora.by_peft(model, request.param)
    balancing = {} if request.param in ("tied", "untied") else {"loss__router_aux_loss_coef": 0}
    return job(model=model, adapter=adapter, train__batch_size=8, **balancing)


def assert_curve(found, expected):
    assert found.losses == pytest.approx(expected.losses, rel=1e-5, abs=1e-5)
    assert found.norms == pytest.approx(expected.norms, rel=1e-5, abs=1e-5)
    # AdamW magnifies the rounding of a gradient that is near zero.
    found.assert_close(expected, 1e-4)


def test_a_run_is_pefts_whole_and_on_more_ranks_or_xla(made):
    expected = plain.train(made)
    assert_curve(run(made), expected)
    if BEFORE_5:
        cli("train", made, "backend=xla", "--overwrite")
        assert_curve(plain.Curve.of_run("run"), expected)
    else:
        assert_curve(run(made, 4, 2), expected)


def test_sampling_and_exports_are_those_of_the_adapted_model(made):
    check_sampling(made)
    parity.check_exports(made)


@pytest.mark.skipif(BEFORE_5, reason="no different on the XLA stack")
def test_dropout_on_experts_and_the_head_does_not_depend_on_the_shards(job, zoo):
    made = job(model=zoo.model("mixtral"), lora__dropout=0.3, lora__target_modules=["experts", "lm_head"])
    expected = run(made)
    assert expected.norms != run(made | {"lora": made["lora"] | {"dropout": 0}}).norms
    run(made, 2, 2).assert_close(expected)


@pytest.mark.skipif(not BEFORE_5, reason="needs torch-xla")
def test_only_precompiled_graphs_run_and_neuron_takes_them(made):
    from tests.support.on_xla import lint

    cli("precompile", made, "backend=xla")
    cli("train", made, "backend=xla", "--require-cache")
    chip = {"backend": "auto", "target": "trn1", "precision": "bfloat16", "world_size": 2, "tensor_parallel_size": 2}
    call(lint, made | chip)


if __name__ == "__main__":
    sys.exit(pytest.main([__file__, "-q", *sys.argv[1:]]))
