"""The last box, for the reward manager `batch`."""

from collections.abc import Sequence
from typing import Any

from hybridrl.reward.scorers.maths import score_math


def compute_score_batched(
    data_sources: Sequence[str], solution_strs: Sequence[str], ground_truths: Sequence[Any], extra_infos: Sequence[Any]
) -> list[float]:
    return list(map(score_math, solution_strs, ground_truths))
