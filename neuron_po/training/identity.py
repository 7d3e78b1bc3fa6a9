"""The identity of the job that the ranks were given."""

from neuron_po.data.examples import Examples
from neuron_po.distributed.ranks import Ranks
from neuron_po.errors import Refused
from neuron_po.learner.open import Model
from neuron_po.planning.setup import Setup
from neuron_po.runs.identity import model_digests, settings
from neuron_po.runs.record import Identity


def identify(setup: Setup, examples: Examples, policy: Model, reference: Model | None, ranks: Ranks) -> Identity:
    """All that decides the result. Files count by their contents, so they may move."""

    def digests(model: Model | None) -> Identity | None:
        return ranks.share(model_digests(model.model_spec, model.weights) if model and ranks.leads else None)

    identity = settings(setup.job) | examples.digests() | (digests(policy) or {})
    identity |= {"precision": setup.choice.precision, "reference": digests(reference)}
    if ranks.share(identity) != identity:
        raise Refused(f"Rank {ranks.rank} was given another job or other data than rank 0.")
    return identity
