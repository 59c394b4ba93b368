"""Rewrite preprocessed CUDA as C++: inline PTX becomes calls, and shared memory gets a home.

Every line keeps its number, so that g++ and a fault both point into the CUDA source.
"""

import re

from tests.emulator import instructions

_STRING = r'"(?:[^"\\]|\\.)*"'
_LINE_MARKER = re.compile(r'^# (\d+) "(.*)".*$', re.MULTILINE)
_ASM = re.compile(rf"{_STRING}|\b(?:asm|__asm__)\b(?:\s|volatile|__volatile__|(?m:^#.*$))*\(")
_TOKEN = re.compile(rf"{_STRING}|.", re.DOTALL)
_ALIGN = r"(?:alignas\(\w+\)\s*)?"
_DYNAMIC_SHARED = re.compile(rf"extern\s+__shared__\s+{_ALIGN}([\w\s:]+?)\s+(\w+)\s*\[\s*\]")
_STATIC_SHARED = re.compile(r"__shared__\s+([^;]*?(\w+)\s*(?:\[[^;]*\])?)\s*;")
_CONSTRAINT_BITS = {"h": 16, "r": 32, "f": 32, "l": 64, "d": 64, "n": 64}


class TranslationError(Exception):
    pass


def has_static_shared(text):
    return "__shared__" in _DYNAMIC_SHARED.sub("", text)


def translate(text):
    text = _DYNAMIC_SHARED.sub(r"\1* const \2 = reinterpret_cast<\1*>(emu::shared_memory)", text)
    text = _STATIC_SHARED.sub(r"static \1; emu::claim_static_shared(&\2, sizeof \2);", text)
    parts, done = [], 0
    for match in _ASM.finditer(text):
        if match[0].startswith('"'):
            continue
        end = _closing(text, match.end())
        try:
            code = _statement(_LINE_MARKER.sub("", text[match.end() : end]), len(parts))
        except TranslationError as error:
            raise TranslationError(f"{_place(text, match.start())}: {error}") from None
        line_breaks = re.findall(r"\n(?:#.*)?", text[match.start() : end])
        parts += [text[done : match.start()], code.replace("\n", " "), *line_breaks]
        done = end + 1
    return "".join([*parts, text[done:]])


def _statement(body, number):
    """The C++ for what stands between an asm statement's parentheses."""
    template, outputs, inputs = [*_split(body, ":"), "", ""][:3]
    ptx = "".join(literal[1:-1] for literal in re.findall(_STRING, template))
    ptx = re.sub(r"//.*", "", ptx.encode().decode("unicode_escape"))

    # Inputs are read first, since one may also be named as an output.
    reads, writes, names = [], [], []
    for binding in filter(None, _split(outputs, ",") + _split(inputs, ",")):
        match = re.fullmatch(r'"([=+]?)&?([hrfldn])"\s*(\(.*\))', binding, re.DOTALL)
        if not match:
            raise TranslationError(f"cannot read the operand {binding}")
        mode, letter, value = match.groups()
        name, bits = f"operand_{len(names)}", f"emu::u{_CONSTRAINT_BITS[letter]}"
        if mode:
            function = "emu::output" if mode == "=" else "emu::in_place"
            writes.append(f"{bits}* const {name} = {function}<{bits}>(&{value});")
        else:
            reads.append(f"const {bits} {name} = emu::input<{bits}>({value});")
        names.append(f"(*{name})" if mode else name)
    return " ".join(["do {", *reads, *writes, *_program(ptx, names, number), "} while (0)"])


def _program(ptx, names, number):
    """C++ statements for a run of PTX, whose operand %i is `names[i]`."""
    while ptx := ptx.strip():
        if ptx[0] in "{}":
            yield ptx[0]
            ptx = ptx[1:]
        elif label := re.match(r"(\w+):(?!:)", ptx):
            yield f"{label[1]}_{number}:;"
            ptx = ptx[label.end() :]
        else:
            line, _, ptx = ptx.partition(";")
            if declared := re.fullmatch(r"\.reg\s*\.(?:pred|[a-z]+(\d+)(x2)?)\s+(.*)", line, re.S):
                bits = int(declared[1] or 8) * (2 if declared[2] else 1)
                for name in _split(declared[3], ","):
                    yield f"emu::u{bits} register_{name};"
                continue
            parts = re.fullmatch(r"(?:@(\S+)\s+)?([\w.:]+)\s*(.*)", line, re.DOTALL)
            if not parts:
                raise TranslationError(f"cannot read the PTX `{line}`")
            guard, opcode, operands = parts.groups()
            if opcode in ("bra", "bra.uni"):
                code = f"goto {operands.strip()}_{number};"
            else:
                code = _instruction(opcode, list(filter(None, _split(operands, ","))), names)
            yield f"if ({_source(guard, names)}) {{ {code} }}" if guard else f"{{ {code} }}"


def _instruction(opcode, operands, names):
    def call(function, *arguments):
        return f"{function}({', '.join(arguments)})"

    if function := instructions.function_for(opcode, instructions.WITHOUT_DESTINATION):
        return call(function, *(_source(operand, names) for operand in operands)) + ";"

    targets = re.split(r"\s*[,|]\s*", operands[0].strip("{} \t\n")) if operands else []
    sources = [_source(operand, names) for operand in operands[1:]]
    if function := instructions.function_for(opcode, instructions.WITH_LATE_DESTINATION):
        addresses = (f"&{_source(target, names)}" for target in targets)
        return call(function, call("emu::adjacent", *addresses), *sources) + ";"
    if function := instructions.function_for(opcode, instructions.WITH_DESTINATION):
        result = call(f"emu::Destination<{len(targets)}>::of", call(function, *sources))
        stores = (
            f"{_source(t, names)} = ptx_result[{i}];" for i, t in enumerate(targets) if t != "_"
        )
        return " ".join([f"const auto ptx_result = {result};", *stores])
    raise TranslationError(
        f"the emulator lacks the instruction {opcode}; add it to tests/emulator/instructions.py"
    )


def _source(operand, names):
    """An address in brackets gives one argument for each of its parts."""
    if operand[0] in "[{":
        parts = [_source(part, names) for part in _split(operand[1:-1], ",")]
        if operand[0] == "[":
            return ", ".join(parts)
        return f"emu::Vector<{len(parts)}>{{{', '.join(f'emu::u64({part})' for part in parts)}}}"

    def atom(match):
        word = match[0]
        if re.fullmatch(r"%\d+", word):
            if int(word[1:]) >= len(names):
                raise TranslationError(f"{word} is bound to nothing")
            return names[int(word[1:])]
        if word[0] == "%":
            raise TranslationError(f"the emulator lacks the special register {word}")
        return re.sub("^0[fF]", "0x", word) if word[0].isdigit() else f"register_{word}"

    if "." in operand:
        raise TranslationError(f"write the float {operand} by its bits, as in 0f3F800000")
    return re.sub(r"%*\w+", atom, operand)


def _depths(text, start=0):
    """Each token, with the number of brackets that are open after it."""
    depth = 0
    for token in _TOKEN.finditer(text, start):
        depth += (token[0] in "([{") - (token[0] in ")]}")
        yield token, depth


def _closing(text, start):
    return next(token.start() for token, depth in _depths(text, start) if depth < 0)


def _split(text, separator):
    cuts = [token.start() for token, depth in _depths(text) if token[0] == separator and not depth]
    return [text[a + 1 : b].strip() for a, b in zip([-1, *cuts], [*cuts, len(text)], strict=True)]


def _place(text, position):
    *_, marker = _LINE_MARKER.finditer(text, 0, position)
    lines_on = text.count("\n", marker.end(), position) - 1
    return f"{marker[2]}:{int(marker[1]) + lines_on}"
