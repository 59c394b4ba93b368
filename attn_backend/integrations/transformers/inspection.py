"""Read how a module's code calls attention, without running it."""

from __future__ import annotations

import ast
import inspect
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from types import CodeType, FunctionType
from typing import NamedTuple

import torch
from transformers import AttentionInterface, PreTrainedModel

_MASK_POSITION = 4  # after the module, q, k and v
_KEEP_VALUES = ("to", "contiguous", "expand", "unsqueeze", "view", "reshape", "get", "pop")


class InterfaceCall(NamedTuple):
    keywords: frozenset[str]
    computes_mask: bool
    """Whether the module works out the mask's values, where most pass on the model's mask."""


@cache
def calls_interface(kind: type) -> bool:
    return any(map(_interface_names, _functions(kind)))


@cache
def has_softmax(kind: type) -> bool:
    names = {name.lower() for function in _functions(kind) for name in _names(function.__code__)}
    marks = ("softmax", "scaled_dot_product_attention", "multiheadattention")
    return not names.isdisjoint(marks)


@cache
def interface_calls(kind: type) -> list[InterfaceCall]:
    """The calls that the source shows. A class typed at a prompt has no source."""
    calls: list[InterfaceCall] = []
    for function in _functions(kind):
        if names := _interface_names(function):
            try:
                tree = ast.parse(textwrap.dedent(inspect.getsource(function.__code__)))
            except (OSError, SyntaxError):
                continue
            calls += _calls_in(tree, names)
    return calls


@cache
def picks_class_by_name(model: type, name: str) -> type | None:
    """A module of `model` that looks up its attention class in a table which lacks `name`."""
    kinds = [model]
    for kind in kinds:
        for function in _functions(kind, roots=("__init__",)):
            names = _names(function.__code__)
            for value in map(function.__globals__.get, names):
                is_table = isinstance(value, dict) and "eager" in value and name not in value
                if is_table and "_attn_implementation" in names:
                    return kind
                is_module = isinstance(value, type) and issubclass(value, torch.nn.Module)
                # A model within the model has a config of its own, and its own check.
                if is_module and not issubclass(value, PreTrainedModel) and value not in kinds:  # type: ignore[arg-type]
                    kinds.append(value)  # type: ignore[arg-type]
    return None


def _functions(kind: type, roots: tuple[str, ...] = ("__init__", "forward")) -> list[FunctionType]:
    """The roots, and the methods and helpers that they name, short of the frameworks' own."""
    found: list[FunctionType] = []
    pending = [inspect.getattr_static(kind, name, None) for name in roots]
    while pending:
        function = inspect.unwrap(pending.pop())
        if not isinstance(function, FunctionType) or function in found or _is_framework(function):
            continue
        found.append(function)
        names = _names(function.__code__)
        for name in names:
            methods = [vars(base)[name] for base in kind.__mro__ if name in vars(base)]
            pending += methods if "super" in names else methods[:1]
            if isinstance(helper := function.__globals__.get(name), FunctionType):
                pending.append(helper)
        # A decorator may hold the function that it wraps without saying so.
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # An empty cell
                pending += filter(inspect.isfunction, [cell.cell_contents])
    return found


def _is_framework(function: FunctionType) -> bool:
    package, *within = str(function.__globals__.get("__name__")).split(".")
    return package == "torch" or (package == "transformers" and within[:1] != ["models"])


def _names(code: CodeType) -> set[str]:
    """The globals and attributes that `code` uses, in its inner functions too."""
    inner = (_names(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*inner)


def _interface_names(function: FunctionType) -> set[str]:
    return {
        name
        for name in _names(function.__code__)
        if name in ("ALL_ATTENTION_FUNCTIONS", "get_interface")
        or isinstance(function.__globals__.get(name), AttentionInterface)
    }


def _calls_in(tree: ast.AST, interface_names: set[str]) -> Iterator[InterfaceCall]:
    values = _assignments(tree)

    def is_lookup(node: ast.expr) -> bool:
        words = (getattr(part, "id", getattr(part, "attr", None)) for part in ast.walk(node))
        return not interface_names.isdisjoint(words)

    for call in ast.walk(tree):
        if not isinstance(call, ast.Call) or isinstance(call.func, ast.Attribute):
            continue
        callees = values.get(call.func.id, []) if isinstance(call.func, ast.Name) else [call.func]
        if any(map(is_lookup, callees)):
            given = {word.arg: word.value for word in call.keywords if word.arg is not None}
            masks = [*call.args[_MASK_POSITION : _MASK_POSITION + 1], given.get("attention_mask")]
            yield InterfaceCall(
                frozenset(name for name, value in given.items() if ast.unparse(value) != "None"),
                any(_is_computed(mask, values) for mask in masks if mask is not None),
            )


def _assignments(tree: ast.AST) -> dict[str, list[ast.expr]]:
    """Every expression that each local name is given."""
    values: dict[str, list[ast.expr]] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign) and node.value is not None:
            value = node.value
            if isinstance(node, ast.AugAssign):
                value = ast.BinOp(node.target, node.op, value)
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                for name in target.elts if isinstance(target, ast.Tuple) else [target]:
                    if isinstance(name, ast.Name):
                        values.setdefault(name.id, []).append(value)
    return values


def _is_computed(node: ast.expr, values: dict[str, list[ast.expr]]) -> bool:
    """Whether `node` is more than a choice among arguments and attributes, or a view of one."""
    match node:
        case ast.Name(id=name):
            others = {other: value for other, value in values.items() if other != name}
            return any(_is_computed(value, others) for value in values.get(name, []))
        case ast.IfExp(body=first, orelse=second):
            return _is_computed(first, values) or _is_computed(second, values)
        case ast.BoolOp(values=choices) | ast.Dict(values=choices):
            return any(_is_computed(choice, values) for choice in choices)
        case ast.Subscript(value=whole):
            return _is_computed(whole, values)
        case ast.Call(func=ast.Attribute(value=whole, attr=method)) if method in _KEEP_VALUES:
            return _is_computed(whole, values)
    return not isinstance(node, ast.Constant | ast.Attribute | ast.Starred)
