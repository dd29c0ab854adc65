"""Translates the PTX inside a cubin to C++ whose every load and store is checked.

So what runs under the stand-in is what NVRTC made of the real kernel. It covers integers,
float32, shared memory and shuffles, on a one-dimensional grid. Anything else raises.
"""

import ctypes
import re
import struct
from collections.abc import Iterator
from itertools import count

_BINARY = {"add": "+", "sub": "-", "and": "&", "or": "|", "xor": "^", "div": "/", "rem": "%"}
_COMPARE = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_SPECIAL = {
    "%tid.x": "thread",
    "%ntid.x": "launch.threads",
    "%ctaid.x": "block.index",
    "%nctaid.x": "launch.blocks",
}
_FLOATS = {
    "add.f32": "as_bits({} + {})",
    "sub.f32": "as_bits({} - {})",
    "mul.f32": "as_bits({} * {})",
    "div.rn.f32": "as_bits({} / {})",
    "fma.rn.f32": "as_bits(fmaf({}, {}, {}))",
    "max.f32": "as_bits(fmaxf({}, {}))",
    "ex2.approx.f32": "as_bits(exp2f({}))",
    "setp.gt.f32": "{} > {}",
    "setp.leu.f32": "!({} > {})",
    "cvt.f32.f16": "as_bits(from_half({bits}))",
    "cvt.rn.f16.f32": "to_half({})",
    "cvt.rn.bf16.f32": "to_bfloat16({})",
}
_SHARED = r"\.shared \.align \d+ \.b8 (\w+)\[(\d+)\];"
_ENTRY = re.compile(r"\.entry (\w+)\((.*?)\)(.*?)\{(.*?)\n\}", re.DOTALL)


def read_ptx(cubin_address: int) -> str:
    """The PTX that `-lineinfo` embeds. The driver is given no length, so we walk the ELF."""

    def read(layout: str, offset: int) -> tuple[int, ...]:
        data = ctypes.string_at(cubin_address + offset, struct.calcsize(layout))
        return struct.unpack(layout, data)

    table, entry_bytes, total, names_index = read("<Q10xHHH", 40)
    sections = [read("<I20xQQ", table + i * entry_bytes) for i in range(total)]
    for name, offset, size in sections:
        if ctypes.string_at(cubin_address + sections[names_index][1] + name).endswith(b"ptx_txt"):
            return ctypes.string_at(cubin_address + offset, size).replace(b"\0", b"\n").decode()
    raise ValueError("The cubin holds no PTX: compile it with -lineinfo.")


def translate(ptx: str) -> str:
    architecture = re.findall(r"\.target sm_(\d+)", ptx)[0]
    lines = ["#include <algorithm>", "#include <cstdint>", '#include "launch.h"']
    for name, parameters, directives, body in _ENTRY.findall(ptx):
        offsets, size = {}, 0
        for bits, parameter in re.findall(r"\.param \.[usbf](\d+) (\w+)", parameters):
            width = int(bits) // 8
            offsets[parameter] = -(-size // width) * width
            size = offsets[parameter] + width
        max_threads = [*re.findall(r"\.maxntid (\d+)", directives), 1024][0]
        shared, shared_bytes = [], 0
        for variable, nbytes in re.findall(_SHARED, body):
            shared.append(f"static constexpr uint64_t {variable} = {shared_bytes};")
            shared_bytes += -(-int(nbytes) // 16) * 16
        registers = re.findall(r"\.reg \.\w+\s+%(\w+)<(\d+)>;", body)
        waits = count(1)
        code = [_line(line, offsets, waits) for line in _statements(body)]
        lines += [
            f"struct Thread_{name} {{",
            *shared,
            *(f"uint64_t {kind}{i};" for kind, total in registers for i in range(int(total))),
            "int resume = 0, shuffles = 0;",
            "Stop run(const Launch& launch, Block& block, unsigned thread) {",
            "switch (resume) { case -1: return ENDED;",
            *(f"case {wait}: goto resume_{wait};" for wait in range(1, next(waits))),
            "}",
            *code,
            "}};",
            f"static void run_{name}(const Launch& launch) {{",
            "  for (unsigned block = launch.blocks; block--;)",  # No kernel may count on an order.
            f"    run_block<Thread_{name}>(launch, block, {shared_bytes});",
            "}",
            f'extern "C" const Translated kernel_{name} =',
            f"    {{run_{name}, {size}, {max_threads}, {architecture}}};",
        ]
    return "\n".join(lines)


def _statements(body: str) -> Iterator[str]:
    for line in map(str.strip, re.sub(_SHARED, "", body).splitlines()):
        if line and not line.startswith(("//", ".pragma", ".loc", ".reg")):
            yield line


def _line(line: str, offsets: dict[str, int], waits: Iterator[int]) -> str:
    if line.endswith(":"):
        return line.lstrip("$") + ";"
    if guarded := re.fullmatch(r"@(!?)%(\w+) (.*)", line):
        return f"if ({guarded[1]}{guarded[2]}) {{ {_line(guarded[3], offsets, waits)} }}"
    opcode, *rest = re.sub(r"\b0f(?=[0-9A-F]{8})", "0x", line).rstrip(";").split(None, 1)
    operands = [
        _SPECIAL.get(operand, operand).lstrip("%$")
        for operand in re.findall(r"\[.*?\]|[^\s,{}|]+", "".join(rest))
    ]
    op, *modifiers = opcode.split(".")
    match opcode, operands:
        case "ret", []:
            return "resume = -1; return ENDED;"
        case "bra" | "bra.uni", [label]:
            return f"goto {label};"
        case "bar.sync", ["0"]:
            return _wait("AT_BARRIER", next(waits))
        case "shfl.sync.bfly.b32", [result, _, value, gap, _, _]:
            return (
                f"block.offered[++shuffles & 1][thread] = {value}; "
                f"{_wait('AT_SHUFFLE', next(waits))} "
                f"{result} = block.offered[shuffles & 1][thread ^ (uint32_t){gap}];"
            )
        case "mov.b32" | "mov.b64", [first, second, third]:
            half = _type(f"u{(bits := int(opcode[-2:]) // 2)}")
            if rest[0].lstrip().startswith("{"):
                return f"{first} = ({half}){third}; {second} = ({half})({third} >> {bits});"
            return f"{first} = ({half}){second} | (uint64_t)({half}){third} << {bits};"
    if op in ("ld", "st"):
        return _memory(op, modifiers, operands, offsets)
    if op == "mov" and "{" in line:
        raise NotImplementedError(f"this packing is not modelled: {line}")
    if "f32" in modifiers and op not in ("mov", "selp"):
        return f"{operands[0]} = {_float_value(opcode, operands[1:])};"
    return f"{operands[0]} = {_value(op, modifiers, operands[1:])};"


def _wait(stop: str, number: int) -> str:
    return f"resume = {number}; return {stop}; resume_{number}:;"


def _float_value(opcode: str, operands: list[str]) -> str:
    if opcode not in _FLOATS:
        raise NotImplementedError(f"{opcode} is not modelled")
    return _FLOATS[opcode].format(*[f"as_float({each})" for each in operands], bits=operands[0])


def _type(name: str) -> str:
    if name == "pred":
        return "bool"
    if name == "f32":  # Only moved, never computed with.
        return "uint32_t"
    if name[0] not in "usb":
        raise NotImplementedError(f"the type .{name} is not modelled")
    return f"{'' if name[0] == 's' else 'u'}int{name[1:]}_t"


def _memory(op: str, modifiers: list[str], operands: list[str], offsets: dict[str, int]) -> str:
    if unknown := set(modifiers[:-1]) - {"param", "global", "shared", "nc", "v2", "v4"}:
        raise NotImplementedError(f"{op} with {unknown} is not modelled")
    kind = _type(modifiers[-1])
    address = operands.pop(-1 if op == "ld" else 0).strip("[]").lstrip("%")
    if "param" in modifiers:
        where = f"launch.parameters + {offsets[address]}"
    else:
        size = f"sizeof({kind}) * {len(operands)}"
        access = "block.access(thread" if "shared" in modifiers else "launch.access(launch.state"
        where = f"{access}, {address}, {size}, {int(op == 'st')})"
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
        case "mul", ["hi"]:
            return f"({kind})((__int128){a} * {b} >> {modifiers[-1][1:]})"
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
