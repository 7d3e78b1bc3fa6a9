"""An objective owns all that differs between one way of training and another. A new one is a file, and a line here.

Jobs are checked against these classes, so nothing in this package imports torch before a loss is computed.
"""

from neuron_po.objectives.base import Objective
from neuron_po.objectives.dpo import Dpo
from neuron_po.objectives.grpo import Grpo
from neuron_po.objectives.kto import Kto
from neuron_po.objectives.reward import Reward
from neuron_po.objectives.sft import Sft

OBJECTIVES: dict[str, type[Objective]] = {
    "dpo": Dpo,
    "grpo": Grpo,
    "kto": Kto,
    "reward": Reward,
    "sft": Sft,
}
