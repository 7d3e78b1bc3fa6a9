"""Other tools' configs, rewritten as jobs. A new tool is a `Tool`, and its place in `tool_of`."""

from neuron_po.job.documents import Document
from neuron_po.job.importers import axolotl, foundry, llama_factory, llama_factory_v1, trl
from neuron_po.job.importers.conversion import Tool

TOOLS_READ = "TRL, Axolotl, LLaMA-Factory or Foundry"
_OUR_SECTIONS = ("dataset", "loss", "lora", "train")


def tool_of(config: Document) -> Tool | None:
    """Whose format this is. None means ours, even if a key or two were brought along from another tool."""
    tools = [foundry.TOOL, llama_factory_v1.TOOL]  # These have `model` too.
    if "model" not in config and not any(isinstance(config.get(section), dict) for section in _OUR_SECTIONS):
        tools += [axolotl.TOOL, llama_factory.TOOL, trl.TOOL]
    return next((tool for tool in tools if tool.recognises(config)), None)
