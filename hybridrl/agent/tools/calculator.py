"""Arithmetic that is parsed and never executed."""

import ast
import math
import operator
from typing import Any

from hybridrl.agent.tools.functions import FunctionTool

_MAX_CHARACTERS, _MAX_BITS = 500, 4096
_OPERATORS: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_FUNCTIONS: dict[str, Any] = {"abs": abs, "min": min, "max": max} | {
    name: getattr(math, name) for name in ("sqrt", "exp", "log", "log10", "sin", "cos", "tan", "floor", "ceil")
}


def calculator(expression: str) -> str:
    """Evaluate an arithmetic expression."""
    if len(expression) > _MAX_CHARACTERS:
        raise ValueError(f"An expression may have {_MAX_CHARACTERS} characters.")
    try:
        value = _value(ast.parse(expression.strip().replace("^", "**"), mode="eval").body)
    except (SyntaxError, RecursionError):
        raise ValueError("That is no arithmetic expression.") from None
    return str(value) if isinstance(value, int) else f"{value:.12g}"


def _value(node: ast.AST) -> Any:
    match node:
        case ast.Constant(value=int() | float() as number):
            return number
        case ast.Name(id="pi" | "e" as name):
            return getattr(math, name)
        case ast.UnaryOp(op=op, operand=operand) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](_value(operand))
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
            a, b = _value(left), _value(right)
            if isinstance(op, ast.Pow) and abs(a) > 1 and b * math.log2(abs(a)) > _MAX_BITS:
                raise ValueError("The result is too large.")
            return _OPERATORS[type(op)](a, b)
        case ast.Call(func=ast.Name(id=name), args=args, keywords=[]) if name in _FUNCTIONS:
            return _FUNCTIONS[name](*map(_value, args))
    raise ValueError(f"Only numbers, + - * / // % **, and {', '.join(_FUNCTIONS)} may be used.")


class CalculatorTool(FunctionTool):
    def __init__(self, config: dict[str, Any], tool_schema: Any) -> None:
        super().__init__(calculator, schema=tool_schema)
