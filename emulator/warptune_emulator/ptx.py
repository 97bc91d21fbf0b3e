"""Reads PTX text into kernels whose operands are numbered."""

from __future__ import annotations

import re
from collections import ChainMap
from collections.abc import Iterator
from dataclasses import dataclass, field

from warptune_emulator.errors import Code, CudaError

_AXES = [f"%{name}.{axis}" for name in ("tid", "ntid", "ctaid", "nctaid") for axis in "xyz"]
_CLUSTER = ["%cluster_ctarank", "%cluster_nctarank"]
SPECIAL = ["_", *_AXES, "%laneid", *_CLUSTER, "<dynamic shared>", "<static shared>"]
"""The first registers, as in core/program.h."""

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/|^\s*\.(?:loc|file)\s[^\n]*", re.DOTALL | re.MULTILINE)
_ENTRY = re.compile(r"\.entry\s+([\w$]+)\s*(?:\(([^)]*)\))?([^{]*)\{")
_TOKEN = re.compile(r"\s*(?:([{}])|([\w$]+):(?!:)|([^;]*);)")
_VARIABLE = re.compile(r"\.[bsuf](\d+)\s+(?:\.\w+\s+|\d+\s+)*([\w$]+)\s*(?:\[(\d*)\])?\s*$")
_SHARED = re.compile(r"^\s*(?:\.\w+\s+)*?(\.shared\s[^;]*);", re.MULTILINE)
_STATEMENT = re.compile(r"(?:@(!?)\s*(\S+)\s+)?(\S+)\s*(.*)", re.DOTALL)

Scope = ChainMap[str, int]


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


@dataclass(frozen=True)
class Statement:
    line: int
    guard: str | None
    negated: bool
    opcode: str
    operands: str
    registers: Scope
    labels: Scope


@dataclass
class Segment:
    """Variables of one space, laid out in order."""

    places: dict[str, tuple[int, int]] = field(default_factory=dict)  # offset and size
    bytes: int = 0

    def declare(self, text: str) -> None:
        match = _VARIABLE.search(text)
        if match is None:
            raise CudaError(Code.INVALID_PTX, f"cannot read the declaration `{text.strip()}`")
        size = int(match[1]) // 8
        stated = re.search(r"\.align\s+(\d+)", text)
        align = int(stated[1]) if stated and ".ptr" not in text else size
        offset = round_up(self.bytes, align)
        self.bytes = offset + size * int(match[3] or 1)
        self.places[match[2]] = offset, self.bytes - offset


@dataclass
class Entry:
    name: str
    attributes: str
    dynamic_shared: set[str]
    parameters: Segment = field(default_factory=Segment)
    local: Segment = field(default_factory=Segment)
    shared: Segment = field(default_factory=Segment)
    statements: list[Statement] = field(default_factory=list)
    registers: int = len(SPECIAL)

    def attribute(self, name: str) -> list[int]:
        """The numbers after a directive such as .maxntid; none if it is absent."""
        match = re.search(rf"\.{name}\s+([\d,\s]+)", self.attributes)
        return [int(number) for number in match[1].split(",")] if match else []


def target_of(text: str) -> str:
    match = re.search(r"^\s*\.target\s+(sm_\d+a?)", text, re.MULTILINE)
    if match is None:
        raise CudaError(Code.INVALID_PTX, "the image is neither a cubin nor PTX")
    return match[1]


def entries(text: str) -> Iterator[Entry]:
    text = _COMMENT.sub(lambda match: "\n" * match[0].count("\n"), text)
    declared = _SHARED.findall(text)
    dynamic = {m[2] for each in declared if (m := _VARIABLE.search(each)) and m[3] == ""}
    for match in _ENTRY.finditer(text):
        entry = Entry(match[1], match[3], dynamic)
        for parameter in filter(str.strip, (match[2] or "").split(",")):
            entry.parameters.declare(parameter)
        _read_body(entry, text, match.end())
        yield entry


def _read_body(entry: Entry, text: str, at: int) -> None:
    registers: Scope = ChainMap({name: i for i, name in enumerate(SPECIAL)})
    labels: Scope = ChainMap()
    line = text.count("\n", 0, at) + 1
    while token := _TOKEN.match(text, at):
        brace, label, body = token.groups()
        start = line + text.count("\n", at, token.start(token.lastindex or 0))
        line, at = line + token[0].count("\n"), token.end()
        if brace == "{":
            registers, labels = registers.new_child(), labels.new_child()
        elif brace and len(labels.maps) == 1:
            entry.statements.append(Statement(start, None, False, "ret", "", registers, labels))
            return
        elif brace:
            registers, labels = registers.parents, labels.parents
        elif label:
            labels[label] = len(entry.statements)
        elif body.startswith("."):
            _declare(entry, body, registers)
        elif parts := _STATEMENT.match(body):
            negated, guard, opcode, operands = parts.groups()
            statement = Statement(start, guard, bool(negated), opcode, operands, registers, labels)
            entry.statements.append(statement)
    raise CudaError(Code.INVALID_PTX, f"the body of {entry.name} does not end")


def _declare(entry: Entry, text: str, registers: Scope) -> None:
    if text.startswith(".reg"):
        for name, count in re.findall(r"([%\w$]+)(?:<(\d+)>)?", re.sub(r"\.\w+", "", text)):
            for each in [f"{name}{i}" for i in range(int(count))] if count else [name]:
                registers[each] = entry.registers
                entry.registers += 1
    elif text.startswith((".local", ".shared")):
        (entry.local if text.startswith(".local") else entry.shared).declare(text)
    elif not text.startswith(".pragma"):
        raise CudaError(Code.INVALID_PTX, f"the directive `{text}` is not emulated")
