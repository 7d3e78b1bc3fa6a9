from neuron_po.data.formats.parts import Call

__all__ = ["Call"]
