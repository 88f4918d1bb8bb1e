"""The last box or stated answer, compared by Math-Verify."""

from typing import Any

from hybridrl.reward.scorers.maths import score_numina


def compute_score(model_output: str, ground_truth: Any) -> float:
    return score_numina(model_output, ground_truth)
