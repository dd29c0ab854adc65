"""Translates the PTX inside a cubin to C++ whose every load and store is checked.

So what runs under the stand-in is what NVRTC made of the real kernel. Only integer code on a
one-dimensional grid is covered; anything else raises, and is never passed over.
"""

import ctypes
import re
import struct

_BINARY = {"add": "+", "sub": "-", "and": "&", "or": "|", "xor": "^", "div": "/", "rem": "%"}
_COMPARE = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_SPECIAL = {
    "%tid.x": "thread",
    "%ntid.x": "launch.threads",
    "%ctaid.x": "block",
    "%nctaid.x": "launch.blocks",
}
_ENTRY = re.compile(r"\.entry (\w+)\((.*?)\)(.*?)\{(.*?)\n\}", re.DOTALL)


def read_ptx(cubin_address: int) -> str:
    """The PTX that `-lineinfo` embeds. The driver is given no length, so we walk the ELF."""

    def read(layout: str, offset: int) -> tuple[int, ...]:
        data = ctypes.string_at(cubin_address + offset, struct.calcsize(layout))
        return struct.unpack(layout, data)

    table, entry_bytes, count, names_index = read("<Q10xHHH", 40)
    sections = [read("<I20xQQ", table + i * entry_bytes) for i in range(count)]
    for name, offset, size in sections:
        if ctypes.string_at(cubin_address + sections[names_index][1] + name).endswith(b"ptx_txt"):
            return ctypes.string_at(cubin_address + offset, size).replace(b"\0", b"\n").decode()
    raise ValueError("The cubin holds no PTX: compile it with -lineinfo.")


def translate(ptx: str) -> str:
    architecture = re.findall(r"\.target sm_(\d+)", ptx)[0]
    lines = ["#include <algorithm>", "#include <cstdint>", '#include "launch.h"']
    for name, parameters, directives, body in _ENTRY.findall(ptx):
        offsets, size = {}, 0
        for bits, parameter in re.findall(r"\.param \.[usb](\d+) (\w+)", parameters):
            width = int(bits) // 8
            offsets[parameter] = -(-size // width) * width
            size = offsets[parameter] + width
        max_threads = [*re.findall(r"\.maxntid (\d+)", directives), 1024][0]
        lines += [
            f"static void thread_{name}(const Launch& launch, unsigned block, unsigned thread) {{",
            *(_line(line.strip(), offsets) for line in body.splitlines()),
            "}",
            f"static void run_{name}(const Launch& launch) {{",
            "  for (unsigned block = launch.blocks; block--;)",  # No kernel may count on an order.
            "    for (unsigned thread = 0; thread < launch.threads; ++thread)",
            f"      thread_{name}(launch, block, thread);",
            "}",
            f'extern "C" const Translated kernel_{name} =',
            f"    {{run_{name}, {size}, {max_threads}, {architecture}}};",
        ]
    return "\n".join(line for line in lines if line)


def _line(line: str, offsets: dict[str, int]) -> str:
    if not line or line.startswith(("//", ".pragma", ".loc")):
        return ""
    if registers := re.fullmatch(r"\.reg \.\w+\s+%(\w+)<(\d+)>;", line):
        return "uint64_t " + ", ".join(f"{registers[1]}{i}" for i in range(int(registers[2]))) + ";"
    if line.endswith(":"):
        return line.lstrip("$") + ";"
    if guarded := re.fullmatch(r"@(!?)%(\w+) (.*)", line):
        return f"if ({guarded[1]}{guarded[2]}) {{ {_line(guarded[3], offsets)} }}"
    opcode, *rest = line.rstrip(";").split(None, 1)
    operands = [
        _SPECIAL.get(operand, operand).lstrip("%$")
        for operand in re.findall(r"\[.*?\]|[^\s,{}]+", "".join(rest))
    ]
    op, *modifiers = opcode.split(".")
    if op == "ret":
        return "return;"
    if op == "bra":
        return f"goto {operands[0]};"
    if op in ("ld", "st"):
        return _memory(op, modifiers, operands, offsets)
    if op == "mov" and "{" in line:
        raise NotImplementedError(f"packing is not modelled: {line}")
    return f"{operands[0]} = {_value(op, modifiers, operands[1:])};"


def _type(name: str) -> str:
    if name == "pred":
        return "bool"
    if name[0] not in "usb":
        raise NotImplementedError(f"the type .{name} is not modelled")
    return f"{'' if name[0] == 's' else 'u'}int{name[1:]}_t"


def _memory(op: str, modifiers: list[str], operands: list[str], offsets: dict[str, int]) -> str:
    if unknown := set(modifiers[:-1]) - {"param", "global", "nc", "v2", "v4"}:
        raise NotImplementedError(f"{op} with {unknown} is not modelled")
    kind = _type(modifiers[-1])
    address = operands.pop(-1 if op == "ld" else 0).strip("[]").lstrip("%")
    if "param" in modifiers:
        where = f"launch.parameters + {offsets[address]}"
    else:
        size = f"sizeof({kind}) * {len(operands)}"
        where = f"launch.access(launch.state, {address}, {size}, {int(op == 'st')})"
    moves = (
        f"{operand} = at[{i}];" if op == "ld" else f"at[{i}] = {operand};"
        for i, operand in enumerate(operands)
    )
    return f"{{ auto* at = ({kind}*)({where}); {' '.join(moves)} }}"


def _value(op: str, modifiers: list[str], operands: list[str]) -> str:
    kind = _type(modifiers[-1])
    a, b, c, *_ = [f"({kind})({operand})" for operand in operands] + ["", ""]
    match op, modifiers[:-1]:
        case ("mov", []) | ("cvta", ["to", "global"]):
            return a
        case "cvt", [result]:
            return f"({_type(result)}){a}"
        case _, [] if op in _BINARY:
            return f"({kind})({a} {_BINARY[op]} {b})"
        case "min" | "max", []:
            return f"std::{op}({a}, {b})"
        case "not", []:
            return f"!{a}" if kind == "bool" else f"({kind})~{a}"
        case "neg", []:
            return f"({kind})-{a}"
        case "shl", []:
            return f"({kind})((unsigned __int128){a} << std::min<uint32_t>({operands[1]}, 64))"
        case "shr", []:
            return f"({kind})((__int128){a} >> std::min<uint32_t>({operands[1]}, 64))"
        case "mul", ["wide"]:
            return f"(int64_t){a} * (int64_t){b}"
        case "mul", ["lo"]:
            return f"({kind})({a} * {b})"
        case "mad", ["lo"]:
            return f"({kind})({a} * {b} + {c})"
        case "setp", [comparison] if comparison in _COMPARE:
            return f"{a} {_COMPARE[comparison]} {b}"
        case "selp", []:
            return f"{operands[2]} ? {a} : {b}"
        case "prmt", []:
            return f"permute({a}, {b}, {c})"
    raise NotImplementedError(f"{op}.{'.'.join(modifiers)} is not modelled")
