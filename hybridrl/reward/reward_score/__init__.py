"""The built-in scorers, in the modules and with the arguments of `verl.utils.reward_score`."""

from hybridrl.reward.functions import default_compute_score
from hybridrl.reward.reward_score import (
    geo3k,
    gsm8k,
    math_batch,
    math_dapo,
    math_reward,
    math_verify,
    prime_math,
    search_r1_like_qa_em,
)

__all__ = [
    "default_compute_score",
    "geo3k",
    "gsm8k",
    "math_batch",
    "math_dapo",
    "math_reward",
    "math_verify",
    "prime_math",
    "search_r1_like_qa_em",
]
