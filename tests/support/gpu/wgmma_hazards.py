"""Finds, in Hopper's SASS, a write to a register that an unfinished wgmma still uses.

An HGMMA marked gsb0 ends a commit group, and WARPGROUP.DEPBAR.LE gsb0, N waits for all but the
last N groups. Every path through a kernel is followed, whatever its predicates.
"""

import re
from typing import NamedTuple

_INSTRUCTION = re.compile(r"\s*/\*\w+\*/\s+(@!?U?P\w+\s+)?([\w.]+)\s*(.*?)\s*;")
_WGMMAS = ("HGMMA", "QGMMA")  # the latter for float8
_PREDICATE = re.compile(r"!?U?P[\dT]")
# Their first register is a source. Any unknown instruction counts as writing it.
_READS_ONLY = re.compile(r"[IFDH]SETP|FCHK|BAR|WARPSYNC|NANOSLEEP|BRX|RET|CALL")
_MOST_GROUPS = 8  # older ones are merged, so that a loop with no wait has finitely many states


class Instruction(NamedTuple):
    text: str
    is_predicated: bool
    opcode: str
    operands: list[str]


def _parse(sass):
    """The instructions, and the index that each label stands for."""
    code, labels = [], {}
    for line in sass.splitlines():
        if found := _INSTRUCTION.match(line):
            text = " ".join(line.split())
            code.append(Instruction(text, bool(found[1]), found[2], found[3].split(", ")))
        elif line.endswith(":"):
            labels[line.strip(" :")] = len(code)
    return code, labels


def _registers(operand, count):
    first = re.match(r"R(\d+)", operand)
    return frozenset(range(int(first[1]), int(first[1]) + count) if first else ())


def _result_registers(opcode):
    name, *suffixes = opcode.split(".")
    if name in _WGMMAS:  # 64 x N float32 sums, over 128 threads
        return int(suffixes[0].split("x")[1]) // 2
    if name == "LDSM":
        return int(suffixes[-1]) if suffixes[-1] in ("2", "4") else 1
    if "128" in suffixes or "F32x4" in suffixes:
        return 4
    is_pair = name in ("DADD", "DMUL", "DFMA", "LEPC") or (name == "CS2R" and not suffixes)
    is_pair |= name in ("F2F", "F2I", "I2F") and any(x.endswith("64") for x in suffixes)
    return 2 if is_pair or {"64", "WIDE", "F32x2"} & {*suffixes} else 1


def _written(instruction):
    if _READS_ONLY.match(instruction.opcode):
        return frozenset()
    first = next((x for x in instruction.operands if not _PREDICATE.fullmatch(x)), "")
    return _registers(first, _result_registers(instruction.opcode))


def _successors(index, instruction, labels):
    name = instruction.opcode.partition(".")[0]
    targets = []
    if name in ("BRA", "BRX", "CALL"):
        targets = [labels[x] for x in re.findall(r"[.$][\w$.]+", " ".join(instruction.operands))]
        assert targets, f"cannot follow {instruction.text}"
    # BRA.DIV, and a BRA with a predicate for an operand, are conditional too.
    is_plain_jump = name == "BRX" or (name == "BRA" and len(instruction.operands) == 1)
    leaves = (is_plain_jump or name in ("EXIT", "RET")) and not instruction.is_predicated
    return targets if leaves or instruction.opcode == "BPT.TRAP" else [*targets, index + 1]


def _after(instruction, groups):
    """`groups` holds each unfinished group's (inputs, sums), oldest first. The last is open."""
    if instruction.opcode.startswith(_WGMMAS):
        *older, (inputs, sums) = groups
        inputs |= _registers(instruction.operands[1], 4)
        groups = (*older, (inputs, sums | _written(instruction)))
        if instruction.operands[-1] == "gsb0":
            groups += ((frozenset(), frozenset()),)
        if len(groups) > _MOST_GROUPS:
            groups = (tuple(map(frozenset.union, *groups[:2])), *groups[2:])
    elif instruction.opcode == "WARPGROUP.DEPBAR.LE" and not instruction.is_predicated:
        groups = groups[-1 - int(instruction.operands[1], 16) :]
    return groups


def find(sass):
    """The offending instructions in what nvdisasm printed."""
    code, labels = _parse(sass)
    assert any(x.opcode.startswith(_WGMMAS) for x in code), "there is no wgmma to check"
    idle = ((frozenset(), frozenset()),)
    pending = [(index, idle) for label, index in labels.items() if label.startswith(".text.")]
    seen, hazards = set(pending), set()
    while pending:
        index, groups = pending.pop()
        instruction = code[index]
        written, may_add = _written(instruction), instruction.opcode.startswith(_WGMMAS)
        if any(written & inputs or (written & sums and not may_add) for inputs, sums in groups):
            hazards.add(index)
        groups = _after(instruction, groups)
        states = {(x, groups) for x in _successors(index, instruction, labels)} - seen
        seen |= states
        pending += states
    reached = {index for index, _ in seen}
    missed = [x.text for i, x in enumerate(code) if "GMMA" in x.opcode and i not in reached]
    assert not missed, f"no path was found to {missed[0]}"
    return [code[index].text for index in sorted(hazards)]
