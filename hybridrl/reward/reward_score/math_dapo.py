"""1 or -1, for the last `Answer:` line or box."""

from typing import Any

from hybridrl.reward.equivalence import plain as normalize_final_answer
from hybridrl.reward.reward_score.math_reward import last_boxed_only_string, remove_boxed
from hybridrl.reward.scorers.maths import score_dapo

__all__ = ["compute_score", "last_boxed_only_string", "normalize_final_answer", "remove_boxed"]


def compute_score(solution_str: str, ground_truth: Any, strict_box_verify: bool = False) -> dict[str, Any]:
    return score_dapo((last_boxed_only_string(solution_str) or "") if strict_box_verify else solution_str, ground_truth)
