"""Rewrites preprocessed CUDA as C++: each `asm` statement becomes instructions.py's models."""

import functools
import re
from pathlib import Path

from emulator import instructions

_STRING = r'"(?:[^"\\]|\\.)*"'
_PIECES = re.compile(rf"{_STRING}|::|[][(){{}},:]")
_ASM = re.compile(r"\b(?:asm|__asm__)\s*(?:volatile|__volatile__)?\s*\(")
_LINE_MARKER = re.compile(r"^# \d+ .*$", re.MULTILINE)

_SPECIAL_REGISTERS = {
    "laneid": "own_lane()",
    "tid.x": "here->thread.x",
    "ctaid.x": "here->block.x",
    "cluster_ctarank": "here->rank",
    "cluster_ctaid.x": "here->rank",
    "cluster_nctarank": "here->cluster_blocks",
    "clusterid.x": "(here->block.x / here->cluster_blocks)",
    "nclusterid.x": "(here->blocks.x / here->cluster_blocks)",
}


def _split(text, separator, start=0):
    """The pieces between separators outside brackets, up to an unmatched one, and where it ends."""
    pieces, depth = [], 0
    for match in _PIECES.finditer(text, start):
        token = match[0]
        depth += (token in "([{") - (token in ")]}")
        if depth < 0:
            return [*pieces, text[start : match.start()]], match.end()
        if depth == 0 and token[0] == separator:
            pieces += [text[start : match.start()], *[""] * (len(token) - 1)]
            start = match.end()
    return [*pieces, text[start:]], len(text)


def _items(text):
    return [item.strip() for item in _split(text, ",")[0] if item.strip()]


def _operand(text):
    """A C++ expression. For a vector, or a tensor's address, a list of them."""
    if text[0] == "{" or (text[0] == "[" and "," in text):
        return [_operand(item) for item in _items(text[1:-1])]
    if text[0] == "[":
        return "(" + " + ".join(f"u64({_operand(x.strip())})" for x in text[1:-1].split("+")) + ")"
    if "|" in text:
        return [_operand(item.strip()) for item in text.split("|")]
    if text[0] == "!":
        return "!" + _operand(text[1:].strip())
    if re.fullmatch(r"%\d+", text):
        return f"operand_{text[1:]}"
    if text[0] == "%":
        return _SPECIAL_REGISTERS[text.lstrip("%")]
    if re.fullmatch(r"0[fF][0-9a-fA-F]{8}", text):
        return f"0x{text[2:]}u"
    if re.fullmatch(r"-?\d+\.\d*", text):
        return f"{text}f"
    return text if text[0] in "-0123456789" else f"named_{text}"


def _instruction(text, loops):
    guard, name, operands = re.fullmatch(r"(?:@(!?\s*\S+)\s+)?(\S+)(.*)", text, re.DOTALL).groups()
    if loops:  # which is then a wait
        name = name.replace("try_wait", "wait")
    try:
        code = instructions.model(name, [_operand(item) for item in _items(operands)])
    except (AttributeError, LookupError, TypeError, ValueError):  # the function may never be called
        code = f'trap("tests/emulator/instructions.py has no model of this {name}");'
    return f"if ({_operand(guard)}) {{ {code} }}" if guard else f"{{ {code} }}"


@functools.cache
def _program(text):
    labels, code = [], []
    for statement in re.sub(r"\\[nt]", " ", text).split(";"):
        statement = statement.lstrip("{} ").rstrip()
        if label := re.match(r"(\w+):(?!:)[\s{]*", statement):
            labels.append(f"__label__ named_{label[1]};")
            code.append(f"named_{label[1]}:;")
            statement = statement[label.end() :].lstrip("} ")
        if declared := re.match(r"\.reg\s*\.(\w+)\s+(.*)", statement):
            names = ", ".join(f"named_{name} = 0" for name in _items(declared[2]))
            bits = 32 if declared[1].endswith("x2") else re.sub(r"\D", "", declared[1])
            code.insert(0, f"{f'u{bits}' if bits else 'bool'} {names};")
        elif statement:
            code.append(_instruction(statement, loops=bool(labels)))
    return " ".join(["{", *labels, "u64 named__;", *code, "}"])


def _statement(template, outputs="", inputs="", clobbers=""):
    text = "".join(string[1:-1] for string in re.findall(_STRING, template))
    if not text:
        return "(void)0"
    kinds = ["auto&"] * len(_items(outputs)) + ["const auto"] * len(_items(inputs))
    values = (re.sub(_STRING, "", item, count=1) for item in _items(outputs) + _items(inputs))
    operands = (
        f"{kind} operand_{index} = {value};"
        for index, (kind, value) in enumerate(zip(kinds, values, strict=True))
    )
    return f"do {{ {' '.join(operands)} {_qualified(_program(text))} }} while (0)"


@functools.cache
def _qualified(code):
    """Puts every name that the emulator's headers define in their namespace."""
    return re.sub(
        rf"{_STRING}|(?<![\w.:])(?<!->)[A-Za-z_]\w*",
        lambda name: f"emulator::ptx::{name[0]}" if name[0] in _model_names() else name[0],
        code,
    )


@functools.cache
def _model_names():
    headers = Path(__file__).parent / "native/nvidia"
    text = "".join(
        (headers / f"{x}.h").read_text() for x in ("instructions", "numbers", "intrinsics")
    )
    declarations = r"^(?:using|struct|enum class) (\w+)|^\w[^(=;{\n]*?(\w+)(?:\(| =|;)"
    return {"".join(names) for names in re.findall(declarations, text, re.MULTILINE)}


def _without_asm(text):
    pieces, position = [], 0
    while match := _ASM.search(text, position):
        sections, end = _split(text, ":", match.end())
        sections = (_LINE_MARKER.sub("", section).replace("\n", " ") for section in sections)
        lines = "\n" * text.count("\n", match.start(), end)
        pieces += [text[position : match.start()], _statement(*sections), lines]
        position = end
    return "".join([*pieces, text[position:]])


def _exported(match):
    """Declares the kernel, exports its `Kernel`, and starts its definition."""
    attributes = {"__launch_bounds__": "", "__cluster_dims__": "1"}
    text, position = match[1], 0
    while found := re.compile(r"(__\w+__)\s*\(").search(text, position):
        arguments, position = _split(text, ",", found.end())
        attributes[found[1]] = ", ".join(f"unsigned({argument})" for argument in arguments)
    name, head = match[2], f"static void {match[2]}({match[3]})"
    run = f"[](void** arguments) {{ emulator::ptx::call({name}, arguments); }}"
    fields = "{}, {{{__launch_bounds__}}}, {{{__cluster_dims__}}}".format(run, **attributes)
    export = 'extern "C" __attribute__((visibility("default"))) const emulator::ptx::Kernel'
    code = f"{head}; {export} emulated_{name} = {{{fields}}}; {head}"
    return code.replace("\n", " ") + "\n" * match[0].count("\n") + "{"


def translated(text):
    text = re.sub(
        r'extern "C"\s+__global__\s+void([^{;]*?)(\w+)\(([^(){;]*)\)\s*\{', _exported, text
    )
    if dynamic := re.search(r"extern __shared__ [^;]*?(\w+)\[\];", text):
        text = text.replace(dynamic[0], "")
        text = re.sub(rf"\b{dynamic[1]}\b", "emulator::ptx::here->dynamic_shared", text)
    text = re.sub(
        r"\b__shared__ ([^;\[]*?)(\w+)((?:\[[^;]*\])?);",
        r"static char \2_key; struct \2_holder { \1 value\3; }; auto& \2 = static_cast<\2_holder*>("
        r"emulator::ptx::static_shared(&\2_key, sizeof(\2_holder)))->value;",
        text,
    )
    return _without_asm(text)
