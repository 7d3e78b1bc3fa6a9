"""What one graph costs, read from its HLO text: matmul FLOPs, elementwise results, and the least bytes moved."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

_INSTRUCTION = re.compile(r"^\s*(?:ROOT )?(%[\w.-]+) = (.*?) ([a-z][a-z0-9-]*)\((.*)$", re.MULTILINE)
_ARRAY = re.compile(r"([a-z]+)(\d*)\[([\d,]*)\]")
_NAME = re.compile(r"%[\w.-]+")
_VIEWS = {"transpose", "reshape", "slice", "broadcast", "copy"}
_COPIES = {"concatenate", "pad", "gather", "dynamic-slice", "dynamic-update-slice", "reverse"}
_PLUMBING = {"parameter", "constant", "iota", "tuple", "get-tuple-element", "opt-barrier", "all-reduce"}
_NOT_ELEMENTWISE = {"dot", *_VIEWS, *_COPIES, *_PLUMBING}


class Instruction(NamedTuple):
    result: str
    operator: str
    operands: tuple[str, ...]
    attributes: str

    @property
    def arrays(self) -> list[tuple[int, list[int]]]:
        """Each result's bytes a number, and its shape."""
        found = _ARRAY.findall(self.result)
        return [(int(bits or 8) // 8, [int(size) for size in sizes.split(",") if size]) for _, bits, sizes in found]

    @property
    def shape(self) -> list[int]:
        return self.arrays[0][1] if self.arrays else []

    @property
    def bytes(self) -> int:
        return sum(width * math.prod(shape) for width, shape in self.arrays)


class Graph:
    """The entry computation, with each repeated instruction once, as any compiler leaves it."""

    def __init__(self, hlo: str) -> None:
        self.instructions: dict[str, Instruction] = {}
        first: dict[Instruction, str] = {}
        names: dict[str, str] = {}
        for name, result, operator, rest in _INSTRUCTION.findall(hlo[hlo.index("ENTRY") :]):
            given, _, attributes = re.sub(r", (to_apply|metadata)=.*", _without_number, rest).partition("), ")
            operands = tuple(names[operand] for operand in _NAME.findall(given))
            one = Instruction(result, operator, operands, attributes if operands else rest)
            names[name] = first.setdefault(one, name)
            self.instructions[names[name]] = one

    def matmuls(self) -> Iterator[tuple[Instruction, int]]:
        """With its FLOPs: twice its results, times the length that it sums over."""
        for dot in self._with_operator("dot"):
            (summed,) = re.findall(r"lhs_contracting_dims=\{([\d,]*)\}", dot.attributes)
            left = self.instructions[dot.operands[0]].shape
            yield dot, 2 * math.prod(dot.shape) * math.prod(left[int(dim)] for dim in summed.split(",") if dim)

    def elementwise(self) -> Iterator[tuple[Instruction, list[int]]]:
        """With the shape that it passes over: a reduction's input, a scatter's updates, and any other's result."""
        for one in self.instructions.values():
            if one.operator not in _NOT_ELEMENTWISE and not self._is_times_one(one):
                place = {"reduce": 0, "scatter": 2}.get(one.operator)
                yield one, one.shape if place is None else self.instructions[one.operands[place]].shape

    def least_bytes(self) -> int:
        """Each matmul reads its weights, since few fit on the chip, and each output replaces a buffer that is read.

        No activation is counted, for a compiler may keep it on the chip or make it again.
        """
        operands = [operand for dot in self._with_operator("dot") for operand in dot.operands]
        weights = [self.instructions[name] for name in operands if self.origin(name).operator == "parameter"]
        *_, outputs = self.instructions.values()
        return sum(one.bytes for one in weights) + 2 * outputs.bytes

    def reduced_bytes(self) -> int:
        # An all-reduce also passes on a scalar, which only orders it among the others.
        arrays = [array for one in self._with_operator("all-reduce") for array in one.arrays if array[1]]
        return sum(width * math.prod(shape) for width, shape in arrays)

    def origin(self, name: str) -> Instruction:
        """What a value is a view, a cast or a choice of."""
        while (one := self.instructions[name]).operator in (*_VIEWS, "convert", "gather"):
            name = one.operands[0]
        return one

    def _is_times_one(self, one: Instruction) -> bool:
        """torch-xla writes a + b as a + b * 1."""
        factors = map(self.origin, one.operands) if one.operator == "multiply" else ()
        return any(factor.operator == "constant" and factor.attributes.startswith("1)") for factor in factors)

    def _with_operator(self, operator: str) -> Iterator[Instruction]:
        return (one for one in self.instructions.values() if one.operator == operator)


def _without_number(attribute: re.Match[str]) -> str:
    """Each reduction has a copy of its function, such as %AddComputation.343."""
    return re.sub(r"\.\d+|, metadata=.*", "", attribute[0])


@dataclass
class Cost:
    """On one rank."""

    flops: Counter[str]
    """Of matmuls: `frozen`, `head`, `attention` and `lora`."""
    elementwise: int
    bytes: int
    instructions: int
    reduced_bytes: int


def cost_of(hlo: str, vocabulary: int, lora_rank: int) -> Cost:
    """`vocabulary` is the number of the head's rows that the rank holds."""
    graph = Graph(hlo)

    def kind(dot: Instruction) -> str:
        given = [source.shape for source in map(graph.origin, dot.operands) if source.operator == "parameter"]
        if any(vocabulary in shape for shape in given):
            return "head"
        if any(len(shape) == 2 and min(shape) > lora_rank for shape in given):
            return "frozen"
        return "attention" if "lhs_batch_dims" in dot.attributes else "lora"

    flops: Counter[str] = Counter()
    for dot, count in graph.matmuls():
        flops[kind(dot)] += count
    elementwise = sum(math.prod(shape) for _, shape in graph.elementwise())
    return Cost(flops, elementwise, graph.least_bytes(), len(graph.instructions), graph.reduced_bytes())
