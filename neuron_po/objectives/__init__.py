"""Objectives are pure functions: scores in, per-example losses and metrics out.

The device differentiates them and the host evaluates them, so there is one implementation of each.
"""

from neuron_po.job import Job
from neuron_po.objectives.base import Objective
from neuron_po.objectives.dpo import Dpo
from neuron_po.objectives.kto import Kto
from neuron_po.objectives.reward import Reward
from neuron_po.objectives.sft import Sft


def objective_for(job: Job) -> Objective:
    return {"dpo": Dpo, "kto": Kto, "reward": Reward, "sft": Sft}[job.type](job)
