"""Which versions of PEFT and transformers load an exported adapter."""

from neuron_po.model.describe.config import BEFORE_5
from neuron_po.model.describe.families import family_of
from neuron_po.model.describe.mixtures import GATE, UP
from neuron_po.model.describe.model_spec import ModelSpec

_OLD, _NEW = "PEFT 0.17 with transformers 4.57", "PEFT 0.22 or later with transformers 5"


def lost_by_peft(model_spec: ModelSpec) -> str | None:
    """PEFT applies transformers' renamings for old checkpoints to an adapter, and a few also match the new names."""
    if BEFORE_5 or model_spec.shardable:
        return None
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    table = get_model_conversion_mapping(model_spec.stock())
    renamings = [entry for entry in table if isinstance(entry, loading.WeightRenaming)]
    for target in model_spec.targets:
        name = f"{target.module}.lora_A.weight"
        if target.kind == "linear" and not name.endswith(loading.rename_source_key(name, renamings, [])[0]):
            return target.module
    return None


def loading_needs(model_spec: ModelSpec) -> str:
    """A sentence for the model card."""
    if lost := lost_by_peft(model_spec):
        return f"Use the merged model. PEFT 0.22 renames {lost} as it loads any adapter, and then leaves its LoRA out."
    experts = [target for target in model_spec.targets if target.experts]
    by_expert = [target for target in experts if target.is_stored_by_expert]
    gates, ups = ([target.size for target in by_expert if target.projection == half] for half in (GATE, UP))
    if gates != ups:
        return f"The adapter needs {_OLD}, since its experts' gate and up projections have unlike LoRAs."
    if len(by_expert) < len(experts) and not family_of(model_spec.config).interleaved_experts:
        return f"The adapter needs {_NEW}, since it has one LoRA for all of a layer's experts."
    if model_spec.tokens and len(model_spec.tables) > 1 and not model_spec.stores_tables_whole:
        return "The adapter holds rows of an untied head, which needs PEFT 0.22 or later."
    if model_spec.scales_embedding and any(target.kind == "embedding" for target in model_spec.targets):
        return "The adapter needs PEFT 0.18 or later: earlier ones do not scale the embedding's LoRA."
    if experts:
        return f"The adapter loads in {_OLD}, and in {_NEW}."
    return "The adapter loads in PEFT 0.17 or later."
