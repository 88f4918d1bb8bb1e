"""Scorers of mathematical answers. Each finds the one final answer, which math-verify compares with the truth."""

import functools
import re
import reprlib
from decimal import Decimal
from types import ModuleType
from typing import Any

from hybridrl.errors import import_extra
from hybridrl.reward.needs import needs
from hybridrl.reward.scores import Graded

MAX_ANSWER_CHARACTERS = 1000

_BOX = re.compile(r"\\(?:boxed|fbox)(?:\s*\{| +(?P<bare>[^$\s]+))")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)  # An escaped one does not count.
_ANSWER_LINE = re.compile(r"answer[\s*]*:[\s*]*", re.IGNORECASE)
_ANSWER_PHRASE = re.compile(r"answer(?:[\s*]*:| is:?)[\s*]*", re.IGNORECASE)
_DELIMITER = re.compile(r"(?<!\\)(?:\$|\\[()\[\]])")
# Questions ask "what percent" or "how many dollars", and answers may or may not repeat it. math-verify minds these.
_UNIT = re.compile(
    r"(?<=[0-9}]) ?(?:\\?%|(?:percent|dollar|cent|degree|hour|minute|second|day|mile|meter|pound|point|way"
    r"|(?:square )?unit)s?|inches|feet|[ck]m|mph)$"
)
_PERCENT = re.compile(r"(?<![0-9.])([0-9]*\.?[0-9]+) ?\\?%")
_WHOLE = re.compile(r"-?[0-9]{1,100}")


def _library() -> ModuleType:
    return import_extra("math_verify", "math")


@needs(_library)
def score_math(solution_str: str, ground_truth: Any) -> float:
    """1 if the last box holds the ground truth, or one of them if that is a list; otherwise 0."""
    return _grade(last_boxed(solution_str), ground_truth)


@needs(_library)
def score_dapo(solution_str: str, ground_truth: Any) -> dict[str, Any]:
    """1 or -1, for the last box or `Answer:` line."""
    right = _grade(_last_stated(solution_str, _ANSWER_LINE), ground_truth)
    return {"score": 1.0 if right else -1.0, "acc": bool(right), "pred": right.pred}


@needs(_library)
def score_numina(solution_str: str, ground_truth: Any) -> float:
    """These prompts ask for no box, so a response without one may say "the answer is"."""
    return _grade(last_boxed(solution_str) or _last_stated(solution_str, _ANSWER_PHRASE), ground_truth)


@needs(_library)
def score_geometry(solution_str: str, ground_truth: Any) -> float:
    """0.9 for the right box, and 0.1 for beginning with `<think>` and having a box after `</think>`."""
    after_thought = solution_str.partition("</think>")[2]
    well_formed = solution_str.startswith("<think>") and "}" in after_thought.partition("\\boxed{")[2]
    right = _grade(last_boxed(solution_str), ground_truth)
    return Graded(0.9 * right + 0.1 * well_formed, right.pred)


def last_boxed(text: str) -> str | None:
    """What the last box holds. None if there is none, or the text ends inside it."""
    if not (box := _last(_BOX, text)):
        return None
    if box["bare"]:
        return box["bare"]
    depth = 1
    for brace in _BRACE.finditer(text, box.end()):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return text[box.end() : brace.start()]
    return None


def _last(pattern: re.Pattern[str], text: str) -> re.Match[str] | None:
    return next(reversed(list(pattern.finditer(text))), None)


def _last_stated(text: str, lead: re.Pattern[str]) -> str | None:
    """The rest of the line after the last `lead`, unless a box comes later."""
    if not (found := _last(lead, text)) or _BOX.search(text, found.end()):
        return last_boxed(text)
    return text[found.end() :].partition("\n")[0].strip().rstrip("*.")


def _grade(answer: str | None, ground_truth: Any) -> Graded:
    truths = list(map(_truth, ground_truth if isinstance(ground_truth, list | tuple) else [ground_truth]))
    if not truths or not all(truths):
        raise ValueError(f"This scorer needs an answer in reward_model.ground_truth, got {reprlib.repr(ground_truth)}.")
    answer = _plain(answer or "")
    pairs = [(answer, truth) for truth in truths]
    pairs += [(_UNIT.sub("", answer), _UNIT.sub("", truth)) for truth in truths]
    return Graded(any(_equal(*pair) for pair in dict.fromkeys(pairs)), answer or None)


def _truth(value: Any) -> str:
    if isinstance(value, float):
        return format(Decimal(repr(value)), "f")  # Not as 1e-05.
    if not isinstance(value, str | int | Decimal):
        return ""
    boxed = last_boxed(text := str(value))
    return _plain(text if boxed is None else boxed)


def _plain(latex: str) -> str:
    return " ".join(_DELIMITER.sub("", latex).replace("\N{MINUS SIGN}", "-").split())


def _equal(answer: str, truth: str) -> bool:
    if answer == truth:
        return True
    if _WHOLE.fullmatch(answer) and _WHOLE.fullmatch(truth):
        return int(answer) == int(truth)
    return 0 < len(answer) <= MAX_ANSWER_CHARACTERS and _library().verify(_parsed(truth), _parsed(answer))


@functools.lru_cache(maxsize=256)  # A group's responses share the truth, and often the answer.
def _parsed(latex: str) -> list[Any]:
    # Only as LaTeX, which has a grammar: math-verify's other route hands the text to Python's `eval`. And only as a
    # whole, or an answer that cannot be read would be searched for a part that can.
    library = _library()
    latex = _PERCENT.sub(r"\\frac{\1}{100}", latex)  # Its parser for ANTLR 4.9, which Hydra pins, fails on these.
    as_box = library.LatexExtractionConfig(boxed_match_priority=0)
    return library.parse(f"\\boxed{{{latex}}}", [as_box], extraction_mode="first_match")
