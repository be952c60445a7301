"""Reads HLO text into computations, instructions and stack frames."""

import dataclasses
import math
import re
from collections.abc import Iterable
from typing import NamedTuple

_COMPUTATION = re.compile(r"(ENTRY )?%?([\w.-]+) .*\{$")
_INSTRUCTION = re.compile(r"\s+(ROOT )?%?([\w.-]+) = (.*?) ([a-z][\w-]*)\(([^)]*)\)(.*)")
_ARRAY = re.compile(r"([a-z]\w*)\[([^\]]*)\]")
_COMMENT = re.compile(r"/\*.*?\*/")
_TABLE_ROW = re.compile(r"(\d+) (.*)")
_TABLES = ("FileNames", "FunctionNames", "FileLocations", "StackFrames")


class ArrayType(NamedTuple):
    dtype: str
    shape: tuple[int, ...]

    @property
    def bytes(self) -> int:
        bits = re.search(r"\d+", self.dtype)  # pred, the only type without a width, takes a byte
        return math.ceil(math.prod(self.shape) * (int(bits[0]) if bits else 8) / 8)


class Frame(NamedTuple):
    file: str
    line: int


@dataclasses.dataclass(frozen=True)
class Instruction:
    name: str
    opcode: str
    results: tuple[ArrayType, ...]
    operands: tuple[str, ...]
    attributes: str

    def attribute(self, name: str) -> str:
        """The value of `name=word`, `name="text"` or `name={a, b}`; "" if there is none."""
        found = re.search(rf'[ {{]{name}=(?:"((?:[^"\\]|\\.)*)"|\{{([^}}]*)\}}|([^ ,}}]+))', self.attributes)
        return found[found.lastindex] if found and found.lastindex else ""

    @property
    def callees(self) -> list[str]:
        """The computations that run as a part of this, without comparators and reducers."""
        keys = {
            "call": ["to_apply"],
            "while": ["condition", "body"],
            "conditional": ["branch_computations", "true_computation", "false_computation"],
            "fusion": ["calls"],
            "async-start": ["calls"],
        }.get(self.opcode, [])
        return [name for key in keys for name in _names(self.attribute(key))]


@dataclasses.dataclass
class Computation:
    instructions: dict[str, Instruction] = dataclasses.field(default_factory=dict)
    root: str = ""

    def ancestors(self, names: Iterable[str]) -> list[Instruction]:
        """These instructions and all that they read, in the order of the program."""
        needed = set(names)
        for instruction in reversed(self.instructions.values()):
            if instruction.name in needed:
                needed.update(instruction.operands)
        return [instruction for name, instruction in self.instructions.items() if name in needed]


class Module:
    def __init__(self, text: str) -> None:
        self.computations: dict[str, Computation] = {}
        self._tables: dict[str, dict[int, str]] = {title: {} for title in _TABLES}
        entry = computation = table = None
        for line in text.split("\n"):
            if computation is not None and (found := _INSTRUCTION.match(line)):
                is_root, name, results, opcode, operands, attributes = found.groups()
                names = () if opcode in ("constant", "parameter") else _names(operands)
                computation.instructions[name] = Instruction(
                    name, opcode, _arrays(results), names, attributes
                )
                computation.root = name if is_root else computation.root
            elif line in _TABLES:
                table = self._tables[line]
            elif table is not None and (found := _TABLE_ROW.match(line)):
                table[int(found[1])] = found[2]
            elif found := _COMPUTATION.match(line):
                computation = self.computations[found[2]] = Computation()
                entry = computation if found[1] else entry
        if entry is None or not entry.root:
            raise ValueError(
                "This HLO has no entry computation that jgs can read. Please report it, with the output of "
                "`python -m jgs`."
            )
        self.entry = entry

    def frames(self, instruction: Instruction) -> list[Frame]:
        """The Python stack that made an instruction, innermost first."""
        stack, locations = self._tables["StackFrames"], self._tables["FileLocations"]
        # XLA may print parent ids with an offset. The first frame has no parent, so its id is that offset.
        shift = _number(stack.get(1, ""), "parent_frame_id")
        frames: list[Frame] = []
        frame_id = int(instruction.attribute("stack_frame_id") or 0)
        while frame_id in stack and len(frames) < len(stack):
            location = locations[_number(stack[frame_id], "file_location_id")]
            file = self._tables["FileNames"][_number(location, "file_name_id")]
            frames.append(Frame(_unquote(file), _number(location, "line")))
            frame_id = _number(stack[frame_id], "parent_frame_id") - shift
        return frames


def _arrays(text: str) -> tuple[ArrayType, ...]:
    return tuple(
        ArrayType(dtype, tuple(map(int, re.findall(r"\d+", sizes))))
        for dtype, sizes in _ARRAY.findall(text)
        if dtype != "token"
    )


def _names(text: str) -> tuple[str, ...]:
    return tuple(re.findall(r"[\w.-]+", _COMMENT.sub("", text)))


def _number(row: str, name: str) -> int:
    found = re.search(rf"\b{name}=(\d+)", row)
    return int(found[1]) if found else 0


def _unquote(text: str) -> str:
    """XLA escapes as C does, with UTF-8 as octal bytes."""
    return text[1:-1].encode().decode("unicode_escape").encode("latin-1").decode(errors="replace")
