"""The families that the docs name, as tiny checkpoints, and what is required of each."""

import transformers
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

from tests.support import any_model, parity, tiny

SHARDED, WHOLE, ONE_A_ROW = "packed and sharded", "packed, whole on each core", "one sequence a row"
_LONGROPE = {
    "partial_rotary_factor": 0.75,
    "max_position_embeddings": 1024,
    "original_max_position_embeddings": 32,
    "rope_scaling": {"type": "longrope", "short_factor": [1.0, 1.5, 2.0], "long_factor": [4.0] * 3},
}
# For each name: its treatment, its model type, and what its configuration changes.
_ALL = {
    **{name: (SHARDED, name, {}) for name in (*tiny.FAMILIES, *tiny.MORE_FAMILIES, "gemma3", "mistral3")},
    "phi4_mini": (SHARDED, "phi3", _LONGROPE),
    **{name: (WHOLE, name, {}) for name in ("gemma4_text", "olmoe")},
    # Before transformers 5, GPT-2 passes nothing on to its attention.
    "gpt2": (ONE_A_ROW if transformers.__version__.startswith("4.") else WHOLE, "gpt2", {}),
    **{name: (ONE_A_ROW, name, {}) for name in ("qwen3_5", "qwen3_5_text", "lfm2", "bloom", "t5")},
    "flan_t5": (ONE_A_ROW, "t5", {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
}
NAMED = {name: entry for name, entry in _ALL.items() if entry[1] in CONFIG_MAPPING_NAMES}
"""Those that the installed transformers has."""


def checkpoint(zoo, name):
    _, model_type, changes = NAMED[name]
    folder = zoo.folder / f"named-{name}"
    if folder.exists():
        return str(folder)
    if model_type in tiny.FAMILIES | tiny.MORE_FAMILIES:
        return zoo.model.__wrapped__(model_type, **changes) if changes else zoo.model(model_type)
    return any_model.save(model_type, folder, zoo.tokenizer("bpe"), **changes)


def check_gradient(zoo, name, folder):
    """Whole, and then with gradient checkpointing on two ranks, or on one where it does not shard."""
    model, packing_mode = checkpoint(zoo, name), NAMED[name][0]
    expected = parity.plain(model, folder / "adapter")
    model_spec = parity.model_spec_of(model, folder / "adapter")
    assert model_spec.packing_mode.name == packing_mode
    parity.ours(model_spec).assert_close(expected)
    parity.ours(model_spec, 2 if packing_mode == SHARDED else 1, checkpointing=True).assert_close(expected)
