"""The last box or stated answer."""

from typing import Any

from hybridrl.reward.scorers.maths import score_numina


def compute_score(model_output: str, ground_truth: Any) -> tuple[bool, bool, str]:
    """Whether it is right, whether it has a box, and the answer."""
    graded: Any = score_numina(model_output, ground_truth)
    return bool(graded), "\\box" in model_output, graded.pred
