"""Read a compiled step's HLO text: its instructions in the order that they run, and its collectives."""

import dataclasses
import functools
import math
import re
from collections import Counter
from typing import NamedTuple

COLLECTIVES = ("all-reduce", "all-gather", "reduce-scatter", "all-to-all", "collective-permute")

# A Pallas kernel's metadata runs over several lines, the last of which also starts with a brace.
_COMPUTATION = re.compile(r"^(ENTRY )?%?([\w.-]+) .*\{\n((?s:.*?))^\}$", re.MULTILINE)
_INSTRUCTION = re.compile(r"^ +(?:ROOT )?%([\w.-]+) = (.*?) ([a-z][\w-]*)\((.*?)\)(, .*)?$", re.MULTILINE)
_ARRAY = re.compile(r"\b(pred|[a-z]+(\d+))\[([\d,]*)\]")
_COLLECTIVE = re.compile(rf" ({'|'.join(COLLECTIVES)})(?:-start)?\(")
_BRANCHES = re.compile(r"(?:branch_computations=\{|(?:true|false)_computation=)(%?[\w.-]+(?:, %[\w.-]+)*)")
_CALLEE = re.compile(r"(?:calls|body|to_apply)=%?([\w.-]+)")


class ArrayType(NamedTuple):
    """The type, shape and size of one array."""

    dtype: str
    shape: tuple[int, ...]
    bytes: int


@dataclasses.dataclass(frozen=True, eq=False)
class Instruction:
    """One line of a computation."""

    name: str
    opcode: str
    arrays: list[ArrayType]  # that it gives
    operands: list["Instruction"] = dataclasses.field(repr=False)
    attributes: str

    @property
    def bytes(self) -> int:
        return sum(array.bytes for array in self.arrays)

    @property
    def callee(self) -> str:
        return str(_CALLEE.findall(self.attributes)[0])

    @property
    def branches(self) -> list[str]:
        """The names of a conditional's computations."""
        return _branches(self.attributes)

    @property
    def group_size(self) -> int | None:
        """The devices in each group of a collective. XLA has three ways to write the groups."""
        if listed := re.search(r"replica_groups=\{\{([\d,]+)\}", self.attributes):
            return listed[1].count(",") + 1
        if counted := re.search(r"replica_groups=\[\d+,(\d+)\]", self.attributes):
            return int(counted[1])
        if named := re.search(r"replica_groups=mesh\[(.*?)\].*? \{(.*?)\}", self.attributes):
            return math.prod(int(size) for axis, size in re.findall(r"('\w+')=(\d+)", named[1]) if axis in named[2])
        return None


class Module:
    """A program's computations, by name."""

    def __init__(self, hlo: str) -> None:
        found = _COMPUTATION.findall(hlo)
        self.bodies: dict[str, str] = {name: body for _, name, body in found}
        self.entry: str = next(name for is_entry, name, _ in found if is_entry)
        self.instructions = functools.cache(self._parse)

    def _parse(self, computation: str) -> dict[str, Instruction]:
        parsed: dict[str, Instruction] = {}
        for name, types, opcode, arguments, attributes in _INSTRUCTION.findall(self.bodies[computation]):
            arrays = []
            for dtype, bits, sizes in _ARRAY.findall(types):
                shape = tuple(map(int, re.findall(r"\d+", sizes)))
                arrays.append(ArrayType(dtype, shape, math.prod(shape) * int(bits or 8) // 8))
            operands = [parsed[operand] for operand in re.findall(r"%([\w.-]+)", arguments)]
            parsed[name] = Instruction(name, opcode, arrays, operands, attributes)
        return parsed

    def turns(self, instruction: str) -> int:
        """Return how often a loop's body runs, or 1 for any other instruction."""
        if known := re.search(r'known_trip_count":\{"n":"(\d+)', instruction):
            return int(known[1])
        condition = re.search(r"condition=%?([\w.-]+)", instruction)
        limits = re.findall(r"s32\[\]\S* constant\((\d+)\)", self.bodies[condition[1]]) if condition else []
        return max(map(int, limits), default=1)


def _branches(attributes: str) -> list[str]:
    return re.findall(r"[\w.-]+", " ".join(_BRANCHES.findall(attributes)))


def collectives(hlo: str) -> dict[str, int]:
    """Count how often each kind of collective runs in one step. One inside a loop counts once for each turn."""
    module = Module(hlo)

    @functools.cache
    def count(name: str) -> dict[tuple[str, str], int]:
        """Count by channel, since the TPU compiler spreads one collective over several fusions."""
        runs: dict[tuple[str, str], int] = {}
        for number, line in enumerate(module.bodies.get(name, "").splitlines()):
            if kind := _COLLECTIVE.search(line):
                channel = re.search(r"chain_id=\"?(\d+)", line)
                # A TPU's reduce-scatter is written as an all-reduce inside a fusion of that name.
                label = "reduce-scatter" if name.startswith("all-reduce-scatter") else kind[1]
                runs[label, channel[1] if channel else f"{name} {number}"] = 1
            # Of a conditional, the first branch stands for all.
            for callee in _CALLEE.findall(line) + _branches(line)[:1]:
                runs |= {key: times * module.turns(line) for key, times in count(callee).items()}
        return runs

    totals: Counter[str] = Counter()
    for (kind, _), times in count(module.entry).items():
        totals[kind] += times
    return dict(totals.most_common())
