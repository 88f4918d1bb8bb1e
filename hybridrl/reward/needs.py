"""What a scorer needs besides its arguments, so that a lack shows at start-up and not after the first generation."""

from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])


def needs(check: Callable[[], object]) -> Callable[[F], F]:
    """`check` raises a `HybridRLError` if the scorer cannot work."""

    def mark(function: F) -> F:
        vars(function)["hybridrl_needs"] = check
        return function

    return mark


def check_needs(function: Callable[..., Any]) -> None:
    if check := getattr(function, "hybridrl_needs", None):
        check()
