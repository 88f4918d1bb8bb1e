"""What an agent loop leaves behind."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hybridrl.rollout import GenerationResult

NO_VERSION = -1


class EpisodeOver(Exception):
    """The episode has used up its turns or its tokens. That is no failure: it is scored as it stands."""

    REACHED = "The episode has reached"


@dataclass(eq=False)
class Sample:
    """One unbroken sequence of tokens, and so one row of a batch. The lists cover what follows the prompt."""

    prompt_ids: list[int]
    token_ids: list[int] = field(default_factory=list)
    mask: list[bool] = field(default_factory=list)  # The tokens that the policy wrote.
    log_probs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    finish_reason: str | None = None
    routed_experts: np.ndarray | None = None
    temperature: float = 1.0  # The trainer's log-probs follow it, so it holds for all its turns.
    images: tuple[bytes, ...] = ()  # The task's, if the sample begins with its prompt, and then its messages'.

    @property
    def ids(self) -> list[int]:
        return self.prompt_ids + self.token_ids

    def extend(self, context: list[int], result: GenerationResult) -> None:
        """Add tokens that the policy was given, and then those that it sampled."""
        self.token_ids += [*context, *result.token_ids]
        self.mask += [False] * len(context) + [True] * len(result.token_ids)
        self.log_probs += [0.0] * len(context) + result.log_probs
        self.versions += [NO_VERSION] * len(context) + result.versions
        self.rewards += [0.0] * (len(context) + len(result.token_ids))
        self.finish_reason = result.finish_reason
        if (
            routed := result.routed_experts
        ) is not None:  # Earlier tokens keep the experts that they were sampled with.
            earlier = routed[:0] if self.routed_experts is None else self.routed_experts
            self.routed_experts = np.concatenate([earlier, routed[len(earlier) :]])

    def cut(self, length: int, finish_reason: str | None) -> None:
        """Go back to an earlier turn's end."""
        for values in (self.token_ids, self.mask, self.log_probs, self.versions, self.rewards):
            del values[length:]
        self.finish_reason = finish_reason
        if self.routed_experts is not None:  # The last token sampled has not been through the model.
            self.routed_experts = self.routed_experts[: len(self.ids) - 1]


@dataclass
class ToolUse:
    calls: int = 0
    failures: int = 0
    error: str = ""  # The last.


@dataclass
class Episode:
    """What one run of an agent loop leaves: its samples, its reward and its metrics."""

    samples: list[Sample] = field(default_factory=list)
    reward: float | None = None  # Of the outcome. Unset, the reward function gives it.
    truncated: bool = False  # A limit ended it.
    texts: list[str] = field(default_factory=list)  # What the policy wrote, turn by turn.
    messages: list[dict[str, Any]] = field(default_factory=list)  # The last conversation.
    extra_info: dict[str, Any] = field(default_factory=dict)  # Added to the row's, for the reward function.
    metrics: dict[str, float] = field(default_factory=dict)  # Logged under `agent/`.
    tool_use: dict[str, ToolUse] = field(default_factory=dict)
    error: str | None = None  # Why it is left out.

    def count(self, name: str, amount: float = 1) -> None:
        self.metrics[name] = self.metrics.get(name, 0) + amount


@dataclass(frozen=True)
class Outcome:
    """A finished episode, as the reward of its group sees it."""

    text: str  # What the policy wrote, its turns joined by newlines.
    messages: list[dict[str, Any]]  # Its last conversation.
    reward: float | None  # From its loop, or else from the reward function.
    extra_info: dict[str, Any]
    truncated: bool
