from neuron_po.model.network.mixture.routing import Routing, balancing_loss  # noqa: F401
