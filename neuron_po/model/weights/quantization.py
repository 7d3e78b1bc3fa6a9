from neuron_po.model.describe.quantization import choose
from neuron_po.model.network.quantized_layers import weight_bytes

__all__ = ["choose", "weight_bytes"]
