"""One kind of reward for `train`, `rank` and `evaluate --judge`. torch is imported only once one is opened."""

from neuron_po.rewards.base import RewardFailed, Scores
from neuron_po.rewards.functions import python_bridge
from neuron_po.rewards.weighted import Reward, engine_models, open_reward, require_sources, reward_sources

__all__ = [
    "Reward",
    "RewardFailed",
    "Scores",
    "engine_models",
    "open_reward",
    "python_bridge",
    "require_sources",
    "reward_sources",
]
