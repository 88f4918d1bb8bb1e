"""Reward functions that are called on the driver: those that take a whole batch, and those given as Python objects."""

import asyncio
import inspect
import math
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from hybridrl.errors import ConfigError
from hybridrl.reward.functions import RewardFunction, accepted, takes_batches
from hybridrl.reward.needs import check_needs
from hybridrl.reward.pool.loading import ARGUMENTS, describe
from hybridrl.reward.scores import RewardError, Score, SkippedFailures, to_score
from hybridrl.runtime.console import warn_once
from hybridrl.runtime.registry import named_parameters
from hybridrl.runtime.threads import LoopThread

if TYPE_CHECKING:
    from hybridrl.protocol import DataProto
    from hybridrl.reward.config import RewardConfig

_PLURALS = ("data_sources", "solution_strs", "ground_truths", "extra_infos")
_AT_ONCE = 128


@dataclass(frozen=True)
class RewardFunctions:
    """Functions with verl's signature or TRL's. A response's score is the weighted sum of those that apply to it."""

    functions: Sequence[RewardFunction]
    weights: Sequence[float] | None = None

    def __post_init__(self) -> None:
        for function in self.functions:
            if not callable(function) or hasattr(function, "state_dict"):
                raise ConfigError(
                    f"reward_funcs takes functions, not {type(function).__name__}. For a model, set "
                    "reward_model.enable and reward_model.model.path."
                )
        if self.weights is not None and not (
            len(self.weights) == len(self.functions) and all(map(math.isfinite, self.weights))
        ):
            raise ConfigError(f"reward_weights needs a finite number for each of the {len(self.functions)} functions.")

    @property
    def factors(self) -> list[float]:
        return [1.0] * len(self.functions) if self.weights is None else list(map(float, self.weights))

    def names(self) -> list[str]:
        """For the metrics."""
        own = [getattr(getattr(each, "func", each), "__name__", type(each).__name__) for each in self.functions]
        return [f"{name.strip('<>')}{f'_{i}' * (own.count(name) > 1)}" for i, name in enumerate(own, 1)]


class Caller:
    """`state` gives what TRL's functions get as `trainer_state`."""

    def __init__(self, given: RewardFunctions, config: "RewardConfig") -> None:
        self._given, self._kwargs = given, dict(config.custom_reward_function.reward_kwargs)
        self._skips, self._skipped = config.on_failure == "skip", SkippedFailures()
        self._thread = LoopThread("reward")  # One for the run, since a client is tied to the loop that first used it.
        self.state: Callable[[], Any] = lambda: SimpleNamespace(global_step=0, max_steps=0)
        if unread := self._kwargs.keys() - {name for each in given.functions for name in accepted(each, self._kwargs)}:
            raise RewardError(f"custom_reward_function.reward_kwargs: no reward function takes {min(unread)}.")
        for name, function in zip(given.names(), given.functions, strict=True):
            check_needs(function)
            try:
                if not takes_batches(function):
                    inspect.signature(function).bind(**dict.fromkeys(accepted(function, [*ARGUMENTS, *self._kwargs])))
            except TypeError as error:
                raise RewardError(
                    f"The reward function {name!r} cannot be called: {error}. It must take `completions`, as in TRL, "
                    f"or some of {', '.join(ARGUMENTS)}, as in verl."
                ) from None

    def close(self) -> None:
        self._thread.close()

    def __call__(self, batch: "DataProto") -> list[Score]:
        names, weights = self._given.names(), self._given.factors
        extras: list[dict[str, float]] = [{} for _ in range(len(batch))]
        results = [self._results(name, f, batch, extras) for name, f in zip(names, self._given.functions, strict=True)]
        scores = []
        for row, origin in enumerate(batch["origin"]):
            found = {name: each[row] for name, each in zip(names, results, strict=True) if each[row] is not None}
            if failed := next((name for name, score in found.items() if score.value is None), None):
                if not self._skips:
                    raise RewardError(f"The reward function {failed!r} failed on {origin}:\n{found[failed].error}")
                self._skipped.show(origin, str(found[failed].error))
                scores.append(Score(None))
                continue
            if not found:
                warn_once("Every reward function returned None for some response, which therefore scores 0.")
            parts = dict(extras[row])
            for name, score in found.items():  # Two functions may report a number of the same name.
                parts |= {
                    key if len(names) == 1 or key == "pred" else f"{name}_{key}": x for key, x in score.parts.items()
                }
            parts |= {name: score.value for name, score in found.items() if len(names) > 1}
            total = sum(w * found[name].value for name, w in zip(names, weights, strict=True) if name in found)
            scores.append(Score(total, parts))
        return scores

    def _results(self, name: str, function: RewardFunction, batch: "DataProto", extras: list[Any]) -> list[Any]:
        """For each row a `Score`, or None where the function does not apply."""
        truths = [each["ground_truth"] for each in batch["reward_model"]]
        columns = list(batch["data_source"]), list(batch["response_text"]), truths, list(batch["extra_info"])
        if not takes_batches(function):
            rows = [dict(zip(ARGUMENTS, values, strict=True)) for values in zip(*columns, strict=True)]
            return [_score(result) for result in self._call_all(function, rows)]
        in_verls_form = "solution_strs" in named_parameters(function)
        given = dict(zip(_PLURALS, columns, strict=True)) if in_verls_form else self._as_in_trl(batch, truths, extras)
        [result] = self._call_all(function, [given])
        if isinstance(result, Score):
            return [result] * len(batch)
        if not hasattr(result, "__len__") or isinstance(result, Mapping | str) or len(result) != len(batch):
            raise RewardError(
                f"The reward function {name!r} must return a list of {len(batch)} scores, one a response."
            )
        return [None if not in_verls_form and _is_nan(each) else _score(each) for each in result]

    def _call_all(self, function: RewardFunction, calls: list[dict[str, Any]]) -> list[Any]:
        """What each call returns, or a `Score` with its error."""
        results: list[Any] = []
        names = accepted(function, calls[0] | self._kwargs) if calls else []  # All have the same keys.
        for given in (call | self._kwargs for call in calls):
            try:
                results.append(function(**{name: given[name] for name in names}))
            except Exception as error:
                results.append(Score(None, error=describe(error)))
        return self._thread.submit(_awaited(results)).result() if any(map(inspect.isawaitable, results)) else results

    def _as_in_trl(self, batch: "DataProto", truths: list[Any], extras: list[Any]) -> dict[str, Any]:
        rows = batch["row"] if "row" in batch else batch["extra_info"]
        prompts, completions = [], []
        for i, (row, prompt, text) in enumerate(zip(rows, batch["raw_prompt"], batch["response_text"], strict=True)):
            if isinstance(plain := row.get("prompt", prompt), str):  # There, text gets text back.
                prompts.append(plain)
                completions.append(text)
                continue
            turns = batch["messages"][i][len(prompt) :] if "messages" in batch else None
            prompts.append(prompt)
            completions.append(turns or [{"role": "assistant", "content": text}])

        def log_extra(column: str, values: Sequence[Any]) -> None:
            for extra, value in zip(extras, values, strict=True):
                extra |= {column: float(value)} if isinstance(value, int | float) else {}

        given: dict[str, Any] = {"ground_truth": truths}
        given |= {name: [row.get(name) for row in rows] for name in {name for row in rows for name in row}}
        if "responses" in batch:
            pairs = zip(batch["responses"], batch["response_length"], strict=True)
            given["completion_ids"] = [ids[:length].tolist() for ids, length in pairs]
        given.pop("prompt", None)
        logs = {"log_extra": log_extra, "log_metric": lambda name, value: log_extra(name, [value] * len(rows))}
        return given | logs | {"prompts": prompts, "completions": completions, "trainer_state": self.state()}


def _is_nan(result: Any) -> bool:
    """To TRL it means what None does."""
    return hasattr(result, "__float__") and math.isnan(result)


def _score(result: Any) -> Score | None:
    return result if result is None or isinstance(result, Score) else to_score(result)


async def _awaited(results: list[Any]) -> list[Any]:
    room = asyncio.Semaphore(_AT_ONCE)

    async def one(result: Awaitable[Any] | Any) -> Any:
        try:
            async with room:
                return await result if inspect.isawaitable(result) else result
        except Exception as error:
            return Score(None, error=describe(error))

    return await asyncio.gather(*map(one, results))
