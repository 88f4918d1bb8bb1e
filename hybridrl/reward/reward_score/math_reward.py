"""The last box."""

from hybridrl.reward.equivalence import equivalent, plain
from hybridrl.reward.maths import last_boxed
from hybridrl.reward.scorers.maths import score_math as compute_score

__all__ = ["compute_score", "is_equiv", "last_boxed_only_string", "remove_boxed"]


def last_boxed_only_string(string: str) -> str | None:
    return None if (content := last_boxed(string)) is None else f"\\boxed{{{content}}}"


def remove_boxed(s: str) -> str:
    if (content := last_boxed(s)) is None:
        raise ValueError(f"{s!r} is no box.")
    return content


def is_equiv(str1: str | None, str2: str | None) -> bool:
    return str1 == str2 if str1 is None or str2 is None else equivalent(plain(str1), plain(str2))
