"""The number after `####`, or with `method="flexible"` the last number."""

import re
from typing import Any

from hybridrl.reward.scorers import gsm8k


def extract_solution(solution_str: str, method: str = "strict") -> str | None:
    if method not in ("strict", "flexible"):
        raise ValueError(f"method is strict or flexible, not {method!r}.")
    lead = r"####\s*\$?" if method == "strict" else ""
    numbers = re.findall(lead + r"(-?\.?\d(?:[.,]?\d)*)", solution_str)
    return numbers[-1].replace(",", "") if numbers else None


def compute_score(
    solution_str: str, ground_truth: Any, method: str = "strict", format_score: float = 0.0, score: float = 1.0
) -> float:
    answer = extract_solution(solution_str, method)
    if gsm8k.compute_score(solution_str if method == "strict" else f"#### {answer}", ground_truth):
        return score
    return 0.0 if answer is None else format_score
