from neuron_po.model.network.mixture.experts import gathered_weights  # noqa: F401
