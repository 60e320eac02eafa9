"""Rewrites preprocessed CUDA as C++: each `asm` statement becomes instructions.py's models."""

import functools
import re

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
def _body(text):
    statements = [piece.lstrip("{} ").rstrip() for piece in re.sub(r"\\[nt]", " ", text).split(";")]
    registers, code, loops = ["u64 named__;"], [], False
    for statement in statements:
        if label := re.match(r"(\w+):(?!:)[\s{}]*", statement):
            code.append(f"named_{label[1]}:;")
            loops = True
        rest = statement[label.end() if label else 0 :]
        if declared := re.match(r"\.reg\s*\.(\w+)\s+(.*)", rest):
            names = ", ".join(f"named_{name} = 0" for name in _items(declared[2]))
            registers.append(f"{instructions.storage(declared[1])} {names};")
        elif rest:
            code.append(_instruction(rest, loops))
    return " ".join([*registers, *code])


def _function(index, text, outputs, inputs):
    count = outputs + inputs
    types = ", ".join(f"class T{i}" for i in range(count)) or "class = void"
    operands = ", ".join(f"T{i}{'&' * (i < outputs)} operand_{i}" for i in range(count))
    attributes = "inline __attribute__((always_inline))"
    return f"template <{types}> {attributes} void asm_{index}({operands}) {{ {_body(text)} }}"


def _without_asm(text):
    """Each statement becomes the call of a function, which goes where intrinsics.h has a mark."""
    pieces, position, functions = [], 0, {}
    while match := _ASM.search(text, position):
        sections, end = _split(text, ":", match.end())
        template, outputs, inputs, *_ = (_LINE_MARKER.sub("", x) for x in [*sections, "", ""])
        template = "".join(string[1:-1] for string in re.findall(_STRING, template))
        outputs, inputs = _items(outputs), _items(inputs)
        call = "(void)0"  # an empty statement only steers the compiler
        if template:
            index = functions.setdefault((template, len(outputs), len(inputs)), len(functions))
            values = (re.sub(_STRING, "", item, count=1) for item in outputs + inputs)
            call = f"emulator::ptx::asm_{index}({', '.join(values)})".replace("\n", " ")
        pieces += [
            text[position : match.start()],
            call,
            "\n" * text.count("\n", match.start(), end),
        ]
        position = end
    definitions = " ".join(_function(index, *key) for key, index in functions.items())
    return "".join([*pieces, text[position:]]).replace("EMULATOR_ASM_FUNCTIONS", definitions)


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
