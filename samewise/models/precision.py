"""The precision that each module is loaded in."""

from samewise.args import Context
from samewise.models.modules import Index, Module, Stored
from samewise.models.tensors import Tensors
from samewise.ops.weights import Weight


class Precision:
    def __init__(self, context: Context, modules: list[Module]) -> None:
        pass

    def read(self, tensors: Tensors, module: Module, stored: Stored, index: Index) -> Weight:
        """Some rows and columns of one matrix."""
        if not stored.transposed:
            return Weight(tensors.read(stored.name, stored.shape, index))
        *stack, rows, columns = stored.shape
        swapped = (*index[:-2], index[-1], index[-2])
        return Weight(tensors.read(stored.name, (*stack, columns, rows), swapped).T)
