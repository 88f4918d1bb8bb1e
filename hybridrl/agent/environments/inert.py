"""Whether an answer is harmless for a scorer that evaluates it, as several of reasoning-gym's do."""

import ast
import math

_LITERAL = (ast.Expression, ast.Constant, ast.Name, ast.Load, ast.UnaryOp, ast.UAdd, ast.USub)
_FORMULA = (*_LITERAL, ast.BinOp, ast.Add, ast.Sub, ast.Mult, ast.Div, ast.FloorDiv, ast.Pow, ast.Call)
_TRIGONOMETRY = ("sin", "cos", "tan", "cot", "sec", "csc")
_FUNCTIONS = {"exp", "log", "ln", "sqrt", "abs", "Abs", "Rational", "arcsin", "arccos", "arctan"}
_FUNCTIONS |= {f"{inverse}{name}{kind}" for name in _TRIGONOMETRY for inverse in ("", "a") for kind in ("", "h")}
_HIGHEST_POWER = 1000  # 9**9**9 would hold the GIL for hours.
_UNREADABLE = (SyntaxError, ValueError, RecursionError, MemoryError, OverflowError)


def inert_for_eval(answer: str) -> bool:
    """Lists of constants and names, and text that is no Python at all."""
    try:
        return all(isinstance(node, (*_LITERAL, ast.List, ast.Tuple)) for node in ast.walk(_parsed(answer)))
    except _UNREADABLE as error:
        return isinstance(error, SyntaxError)


def inert_for_sympy(answer: str) -> bool:
    """Arithmetic on numbers, names and the common functions. SymPy reads more than Python does, so it must parse."""
    try:
        return all(map(_in_formula, ast.walk(tree := _parsed(answer)))) and _power(tree) <= _HIGHEST_POWER
    except _UNREADABLE:
        return False


def _parsed(answer: str) -> ast.Expression:
    return ast.parse(answer.strip(), mode="eval")


def _in_formula(node: ast.AST) -> bool:
    if isinstance(node, ast.Constant):
        return isinstance(node.value, int | float)  # SymPy would evaluate a string in its turn.
    if isinstance(node, ast.Call):
        return isinstance(node.func, ast.Name) and node.func.id in _FUNCTIONS
    return isinstance(node, _FORMULA)


def _power(node: ast.AST) -> float:
    """A bound on the power that any number is raised to."""
    if not (isinstance(node, ast.BinOp) and isinstance(node.op, ast.Pow)):
        return max(map(_power, ast.iter_child_nodes(node)), default=1.0)
    numbers = [part.value for part in ast.walk(node.right) if isinstance(part, ast.Constant)]
    exponent = math.prod(max(2.0, value, 1 / (value or 1)) for value in numbers if isinstance(value, int | float))
    return _power(node.left) * exponent ** _power(node.right)
