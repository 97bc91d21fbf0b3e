"""Turns a parsed kernel into the tables that the core runs."""

from __future__ import annotations

import re
import struct
from array import array

from warptune_emulator.errors import Code, CudaError
from warptune_emulator.instructions import Words, arrange_wgmma, meaning
from warptune_emulator.ptx import SPECIAL, Entry, Statement

INSTRUCTION = struct.Struct("<iIIiiiiii4xqqq")

_OPERAND = re.compile(r"\[?[^,|{}\[\]]+")


class Tables:
    def __init__(self, entry: Entry, operations: list[str]) -> None:
        self._entry, self._operations = entry, {name: i for i, name in enumerate(operations)}
        self._constants: dict[int, int] = {}
        self.has_atomics = False
        self.operands = array("i")
        self.code = b"".join(map(self._decode, entry.statements))
        self.operands.append(0)  # an empty array would have no address
        self.constants = array("Q", self._constants)

    def _decode(self, statement: Statement) -> bytes:
        try:
            return self._encode(statement)
        except (ValueError, IndexError, KeyError) as error:
            shown = " ".join(f"{statement.opcode} {statement.operands}".split())
            cause = f"line {statement.line}, `{shown}`, has {error} that is not emulated"
            raise CudaError(Code.INVALID_PTX, cause) from None

    def _encode(self, statement: Statement) -> bytes:
        operation, mode, types, arrange = meaning(statement.opcode)
        words = arrange(_OPERAND.findall(re.sub(r"\s+", "", statement.operands)))
        if operation == "bra":
            mode = statement.labels[words.pop()]
        elif operation == "wgmma":
            words = arrange_wgmma(words, mode, statement.opcode)
        elif operation == "mov":
            operation, words = self._move(statement, words)
        self.has_atomics |= operation.startswith("atomic")
        first, offsets = len(self.operands), []
        for word in words:
            operand, offset = self._operand(word.lstrip("["), statement)
            self.operands.append(operand)
            if word.startswith("["):
                offsets.append(offset)
            elif offset:
                raise ValueError("an operand")
        guard = statement.registers[statement.guard] if statement.guard else self._constant(1)
        head = (self._operations[operation], *types, mode, guard, statement.negated)
        return INSTRUCTION.pack(*head, first, len(words), statement.line, *[*offsets, 0, 0, 0][:3])

    def _move(self, statement: Statement, words: Words) -> tuple[str, Words]:
        if len(words) > 2 and statement.operands.lstrip().startswith("{"):
            return "unpack", [words[-1], *words[:-1]]
        if words[1] in self._entry.shared.places:
            return "add", [words[0], SPECIAL[-1], str(self._entry.shared.places[words[1]][0])]
        return "pack" if len(words) > 2 else "mov", words

    def _operand(self, word: str, statement: Statement) -> tuple[int, int]:
        name, _, added = word.partition("+")
        offset, entry = int(added, 0) if added else 0, self._entry
        if name in statement.registers:
            return statement.registers[name], offset
        if name in entry.dynamic_shared:
            return len(SPECIAL) - 2, offset
        if name in entry.shared.places:
            return len(SPECIAL) - 1, offset + entry.shared.places[name][0]
        if place := entry.parameters.places.get(name) or entry.local.places.get(name):
            return self._constant(place[0] + offset), 0
        if re.fullmatch(r"0[fFdD][0-9a-fA-F]+", name):
            return self._constant(int(name[2:], 16)), offset
        if not re.fullmatch(r"-?(?:0[xX][0-9a-fA-F]+|\d+)U?", name):
            raise ValueError(f"an operand, {name},")
        return self._constant(int(name.rstrip("U"), 0)), offset

    def _constant(self, value: int) -> int:
        return ~self._constants.setdefault(value % 2**64, len(self._constants))
