"""Exact match of the last `<answer>...</answer>`."""

from typing import Any

from hybridrl.reward.scorers import exact_match
from hybridrl.reward.scores import NO_ANSWER


def compute_score(
    solution_str: str, ground_truth: Any, method: str = "strict", format_score: float = 0.0, score: float = 1.0
) -> float:
    graded: Any = exact_match.compute_score(solution_str, ground_truth)
    return score * graded if graded or graded.pred == NO_ANSWER else format_score
