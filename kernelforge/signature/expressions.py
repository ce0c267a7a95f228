"""Expressions of sizes, such as `k // 128`: one tree, which is read from text and prints to Python and to C."""

import functools
import operator
import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    import ast


class Operation(NamedTuple):
    operator: str
    operands: tuple["Expr", ...]


class Place(NamedTuple):
    """In a launch plan: something that a call supplies, such as the size of one axis of one tensor."""

    kind: str
    #: Which tensor, scalar, buffer of the workspace or launch.
    number: int = 0
    axis: int = 0


#: A string is a name.
Expr = int | float | str | Place | Operation
#: Gives the source for a name or a place.
Spell = Callable[[Any], str]


class _Operator(NamedTuple):
    """In each template, {0} and so on stand for the operands."""

    c: str
    #: The rest are for the operators that an op's sizes may use.
    python: str | None = None
    compute: Callable[[Any, Any], Any] | None = None


_OPERATORS = {
    "+": _Operator("({0} + {1})", "({0} + {1})", operator.add),
    "-": _Operator("({0} - {1})", "({0} - {1})", operator.sub),
    "*": _Operator("({0} * {1})", "({0} * {1})", operator.mul),
    "//": _Operator("kf_floordiv({0}, {1})", "({0} // {1})", operator.floordiv),
    "%": _Operator("kf_floormod({0}, {1})", "({0} % {1})", operator.mod),
    "ceildiv": _Operator("kf_ceildiv({0}, {1})", "(({0} + {1} - 1) // {1})", lambda a, b: -(-a // b)),
    "min": _Operator("kf_min({0}, {1})", "_min({0}, {1})", min),
    "max": _Operator("kf_max({0}, {1})", "_max({0}, {1})", max),
    # A launch plan also has these, with the meanings that they have in C.
    **{sign: _Operator(f"({{0}} {sign} {{1}})") for sign in ("/", "==", "!=", "<", "<=", ">", ">=", "&&", "||")},
    **{sign: _Operator(f"({{0}} {sign} {{1}})") for sign in ("&", "|", "^", "<<", ">>")},
    "remainder": _Operator("({0} % {1})"),
    "when": _Operator("(!{0} || {1})"),
    "not": _Operator("!{0}"),
    "select": _Operator("({0} ? {1} : {2})"),
    "cast": _Operator("({0}){1}"),
}
_DIVISIONS = ("//", "%", "ceildiv")
_SIGNS = {"Add": "+", "Sub": "-", "Mult": "*", "FloorDiv": "//", "Mod": "%"}
_FUNCTIONS = ("ceildiv", "min", "max")
_LARGEST_NUMBER = 2**62
_LONGEST_TEXT = 200


def apply(name: str, *operands: Expr) -> Operation:
    return Operation(name, operands)


@functools.cache
def parse(text: str) -> Expr:
    """Raises ValueError for anything but names, whole numbers, + - * // %, ceildiv, min and max."""
    if re.fullmatch(r"[0-9]{1,18}", text):
        return int(text)
    if re.fullmatch(r"[A-Za-z0-9_]{1,64}", text) and not text.isdigit():
        return text
    import ast

    if len(text) > _LONGEST_TEXT:
        raise ValueError(f"the size {text[:40]!r}... is over the limit of {_LONGEST_TEXT} characters")
    try:
        return _from_syntax(ast.parse(text.strip(), mode="eval").body)
    except SyntaxError:
        raise ValueError(f"the size {text!r} is not an expression") from None
    except ValueError as problem:
        raise ValueError(f"the size {text!r} {problem}") from None


def _from_syntax(node: "ast.expr") -> Expr:
    import ast

    match node:
        case ast.Name(name):
            return name
        case ast.Constant(int(number)) if type(number) is int and number <= _LARGEST_NUMBER:
            return number
        case ast.BinOp(left, sign, right) if type(sign).__name__ in _SIGNS:
            name = _SIGNS[type(sign).__name__]
        case ast.Call(ast.Name(name), [left, right], []) if name in _FUNCTIONS:
            pass
        case _:
            raise ValueError("may hold only dimensions, whole numbers, + - * // %, and ceildiv, min and max of two")
    first, second = _from_syntax(left), _from_syntax(right)
    if name in _DIVISIONS and second == 0:
        raise ValueError("divides by 0")
    return apply(name, first, second)


def names_in(expression: Expr) -> list[str]:
    """In order, each once."""
    if isinstance(expression, Operation):
        return list(dict.fromkeys(name for operand in expression.operands for name in names_in(operand)))
    return [expression] if isinstance(expression, str) else []


def places_in(expression: Expr) -> list[Place]:
    if isinstance(expression, Operation):
        return [place for operand in expression.operands for place in places_in(operand)]
    return [expression] if isinstance(expression, Place) else []


def factors(expression: Expr) -> list[Expr]:
    if isinstance(expression, Operation) and expression.operator == "*":
        return [factor for operand in expression.operands for factor in factors(operand)]
    return [expression]


def evaluate(expression: Expr, sizes: Mapping[str, int]) -> int:
    """Raises ZeroDivisionError where a divisor is a dimension of size 0."""
    if isinstance(expression, str):
        return sizes[expression]
    if isinstance(expression, int):
        return expression
    assert isinstance(expression, Operation), f"{expression} is not a size"
    compute = _OPERATORS[expression.operator].compute
    assert compute, f"{expression.operator} is not an operator of sizes"
    size: int = compute(*(evaluate(operand, sizes) for operand in expression.operands))
    return size


def solve(expression: Expr, name: str, value: Expr, multiple: int = 1) -> Expr | None:
    """`name` in terms of the expression's value, where only one size can give that. `name` is a multiple of `multiple`.

    The result is only a candidate: the caller must still check that the expression has that value.
    """
    if expression == name:
        return value
    match expression:
        case Operation("+", (inner, int(number)) | (int(number), inner)):
            return solve(inner, name, apply("-", value, number), multiple)
        case Operation("-", (inner, int(number))):
            return solve(inner, name, apply("+", value, number), multiple)
        case Operation("*", (inner, int(number)) | (int(number), inner)) if number > 0:
            return solve(inner, name, apply("//", value, number), multiple)
        case Operation("//", (inner, int(number))) if inner == name and multiple % number == 0:
            return apply("*", value, number)
    return None


def to_python(expression: Expr, spell: Spell = str) -> str:
    """The result may call `_min` and `_max`."""
    if not isinstance(expression, Operation):
        return repr(expression) if isinstance(expression, int | float) else spell(expression)
    template = _OPERATORS[expression.operator].python
    assert template, f"{expression.operator} is not an operator of sizes"
    return template.format(*(to_python(operand, spell) for operand in expression.operands))


def to_c(expression: Expr, spell: Spell = str) -> str:
    """The result may call the functions of the launcher's kf.h."""
    if not isinstance(expression, Operation):
        return repr(expression) if isinstance(expression, int | float) else spell(expression)
    return _OPERATORS[expression.operator].c.format(*(to_c(operand, spell) for operand in expression.operands))


def to_checked_c(expression: Expr, spell: Spell) -> str:
    """C for a size. It sets a variable `failed` where the arithmetic would overflow or divide by 0."""
    if not isinstance(expression, Operation):
        return to_c(expression, spell)
    operands = [to_checked_c(operand, spell) for operand in expression.operands]
    if checked := {"+": "kf_checked_add", "-": "kf_checked_sub", "*": "kf_checked_mul"}.get(expression.operator):
        return f"{checked}({', '.join(operands)}, &failed)"
    if expression.operator in (*_DIVISIONS, "/", "remainder") and not isinstance(expression.operands[1], int):
        operands[1] = f"kf_checked_divisor({operands[1]}, &failed)"
    return _OPERATORS[expression.operator].c.format(*operands)
