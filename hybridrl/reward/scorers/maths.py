"""Scorers of mathematical answers."""

import re
from typing import Any

from hybridrl.reward.equivalence import library
from hybridrl.reward.maths import ANSWER_PHRASE, grade, last_boxed, last_stated
from hybridrl.reward.needs import needs
from hybridrl.reward.scores import Graded

_ANSWER_LINE = re.compile(r"answer[\s*]*:[\s*]*", re.IGNORECASE)


@needs(library)
def score_math(solution_str: str, ground_truth: Any) -> float:
    """1 if the final box holds the ground truth, or one of them if that is a list; otherwise 0."""
    return grade(solution_str, ground_truth)


@needs(library)
def score_dapo(solution_str: str, ground_truth: Any) -> dict[str, Any]:
    """1 or -1, for the last box or `Answer:` line."""
    right = grade(solution_str, ground_truth, last_stated(solution_str, _ANSWER_LINE))
    return {"score": 1.0 if right else -1.0, "acc": bool(right), "pred": right.pred}


@needs(library)
def score_numina(solution_str: str, ground_truth: Any) -> float:
    """These prompts ask for no box, so a response without one may say "the answer is"."""
    stated = None if last_boxed(solution_str) else last_stated(solution_str, ANSWER_PHRASE)
    return grade(solution_str, ground_truth, stated)


@needs(library)
def score_geometry(solution_str: str, ground_truth: Any) -> float:
    """0.9 for the right box, and 0.1 for beginning with `<think>` and having a box after `</think>`."""
    right = grade(solution_str, ground_truth)
    return Graded(0.9 * right + 0.1 * thinks_then_boxes(solution_str), right.pred)


def thinks_then_boxes(text: str) -> bool:
    return text.startswith("<think>") and "}" in text.partition("</think>")[2].partition("\\boxed{")[2]
