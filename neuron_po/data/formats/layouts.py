from neuron_po.data.formats.parser import EQUAL, Reading
from neuron_po.data.formats.parser import RecordParser as Layouts

__all__ = ["EQUAL", "Layouts", "Reading"]
