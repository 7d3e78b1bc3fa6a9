from neuron_po.model.network.mixture.dispatch import buffer_shape  # noqa: F401
