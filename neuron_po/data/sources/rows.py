from neuron_po.data.sources.raw import BadRecord as BadRow
from neuron_po.data.sources.raw import RawRecord as Row
from neuron_po.data.sources.raw import column_key, is_blank

__all__ = ["BadRow", "Row", "column_key", "is_blank"]
