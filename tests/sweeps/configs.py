"""Count the example configs of other tools that convert: `make sweep-configs OPTIONS="FOLDER ..."`.

Give Axolotl's and LLaMA-Factory's examples folders, inside their checkouts, and TRL's checkout. A config counts if it
trains a LoRA on text, by DPO, KTO, ORPO, a reward loss or SFT. That is decided here from its own keys, not by the
importers. TRL gives its examples as command lines, so each of those counts as the config with the same keys.
"""

import re
import shlex
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import yaml

from neuron_po import Refused, convert, load_job

IMAGE_DATA = ("mllm", "llava", "video")
SUGGESTED = re.compile(r"\b[a-z_.]+=(?:\[.*\]|[a-z_]+)")
TRL_COMMAND = re.compile(r"(?:trl |scripts/)(dpo|kto|orpo|reward|sft)(?!_vlm|_diffusion)[\w.]* *\\\n((?:.*\\\n)*.*)")


def overrides_if_counted(path):
    """None for a config that does not count. Two formats leave the trainer to the command, and the file's name."""
    config = yaml.safe_load(path.read_text(encoding="utf-8"))
    if not isinstance(config, dict):
        return None
    if "base_model" in config:
        objective = config.get("rl") in (None, "dpo", "ipo", "kto", "orpo", "simpo")
        is_text = not config.get("processor_type") and not config.get("pretraining_dataset")
        return [] if config.get("adapter") and objective and is_text else None
    if "finetuning_type" in config:
        is_text = "image_max_pixels" not in config and not any(
            word in str(config.get("dataset")) for word in IMAGE_DATA
        )
        trains = config.get("do_train") and config.get("stage") in ("sft", "dpo", "kto", "rm")
        return [] if config["finetuning_type"] == "lora" and trains and is_text else None
    if config.get("use_peft") or ("train_dataset" in config and config.get("peft_config", {}).get("name") == "lora"):
        return [f"type={next((word for word in ('dpo', 'kto', 'orpo', 'reward') if word in path.name), 'sft')}"]
    return None


def trl_commands(path):
    for trainer, flags in TRL_COMMAND.findall(path.read_text(encoding="utf-8")):
        config = {"type": trainer}
        for flag in re.split(r"(?:^|\s)--", flags.replace("\\\n", " "))[1:]:
            name, *words = shlex.split(re.sub(r"^(\w+)=", r"\1 ", flag))
            values = [yaml.safe_load(word) for word in words] or [True]
            if name.startswith("no_"):  # The command line's way to say false.
                name, values = name.removeprefix("no_"), [False]
            config[name] = values[0] if len(values) == 1 else values
        if config.get("use_peft"):
            yield config


def examples(folder):
    """Each one's file, config and overrides."""
    for path in sorted(folder.rglob("*")):
        if path.suffix in (".yaml", ".yml") and (overrides := overrides_if_counted(path)) is not None:
            yield path, path, overrides
        elif path.suffix in (".py", ".md"):
            yield from ((path, config, []) for config in trl_commands(path))


def sweep(folder, printed):
    converted = with_overrides = counted = 0
    for path, config, overrides in examples(folder):
        counted += 1
        try:
            printed.write_text(convert(config, overrides=overrides), encoding="utf-8")
        except Refused as refusal:
            print(f"{path.relative_to(folder)}: {refusal}")
            with suppress(Refused):
                convert(config, overrides=[overrides, SUGGESTED.findall(str(refusal))])
                with_overrides += 1
        else:
            load_job(printed)
            converted += 1
    return converted, with_overrides, counted


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        counts = {folder: sweep(Path(folder), Path(scratch) / "job.yaml") for folder in sys.argv[1:]}
    counts["all"] = tuple(map(sum, zip(*counts.values(), strict=True)))
    for name, (converted, with_overrides, counted) in counts.items():
        print(f"{name}: {converted} of {counted} convert, and {with_overrides} more with the suggested overrides")
