"""The vLLM commands on a model card, and the warnings at export."""

import shlex

import pytest

from neuron_po.exporting.serving import serving_warnings, vllm_commands
from tests.support.exports import Opened, change_json, copy_of


def commands(model_spec, merged, precision="bfloat16"):
    found = vllm_commands(model_spec, merged, precision, "my run", "base")
    return {machine.partition(",")[0]: command for machine, command in found.items()}


@pytest.mark.parametrize(
    ("lora", "flag", "warning"),
    [
        ({"rank": 4}, "--max-lora-rank 16", None),
        ({"rank": 24}, "--max-lora-rank 32", "only with --max-lora-rank 32"),
        ({"rank": 513}, None, "its limit is 512"),
        ({"trainable_tokens": ["<|im_end|>"]}, None, "trained token rows"),
    ],
)
def test_an_adapter_that_vllm_cannot_load_gets_a_warning_and_no_command(zoo, lora, flag, warning):
    model_spec = Opened(zoo.model(), lora=lora).model_spec
    found = commands(model_spec, merged=False)
    assert list(found) == (["a GPU", "Trn2 or Trn3"] if flag else [])
    assert all(flag in command and "--tokenizer 'my run'" in command for command in found.values())
    assert [warning in text for text in serving_warnings(model_spec, merged=False)] == [True] * bool(warning)
    assert not serving_warnings(model_spec, merged=True)


def test_neuron_gets_a_command_for_the_families_that_it_serves(zoo):
    found = commands(Opened(zoo.model()).model_spec, merged=True)
    assert found["a GPU"] == "vllm serve 'my run'"
    assert found["trn1"].endswith(
        "--tensor-parallel-size 2 --max-model-len 2048 --max-num-seqs 4 --no-enable-prefix-caching"
    )
    assert list(commands(Opened(zoo.model("gemma2")).model_spec, merged=True)) == ["a GPU"]


def test_a_float32_merge_is_not_left_for_vllm_to_round(zoo):
    found = commands(Opened(zoo.model()).model_spec, merged=True, precision="float32")
    assert found == {"a GPU": "vllm serve 'my run' --dtype float32"}


def test_a_reward_is_served_from_the_merged_model_with_no_sigmoid(zoo):
    model_spec = Opened(zoo.model(), "reward").model_spec
    (command,) = commands(model_spec, merged=True).values()
    assert shlex.split(command)[3:] == ["--runner", "pooling", "--pooler-config", '{"use_activation": false}']
    assert not commands(model_spec, merged=False)


def test_an_adapter_whose_base_4_would_misread_says_so(zoo):
    change_json(copy_of(zoo.model()) / "config.json", rope_parameters={"rope_type": "default", "rope_theta": 5e5})
    model_spec = Opened("model").model_spec
    (warning,) = serving_warnings(model_spec, merged=False)
    assert "base_config.json" in warning and not serving_warnings(model_spec, merged=True)
