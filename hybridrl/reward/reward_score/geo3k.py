"""The last box, and a share for thinking before it."""

from typing import Any

from hybridrl.reward.scorers.maths import score_math, thinks_then_boxes


def format_reward(predict_str: str) -> float:
    return float(thinks_then_boxes(predict_str))


def acc_reward(predict_str: str, ground_truth: Any, use_boxed: bool = True) -> float:
    return score_math(predict_str if use_boxed else f"\\boxed{{{predict_str}}}", ground_truth)


def compute_score(predict_str: str, ground_truth: Any, use_boxed: bool = True, format_score: float = 0.1) -> float:
    right = acc_reward(predict_str, ground_truth, use_boxed)
    return (1 - format_score) * right + format_score * format_reward(predict_str)
