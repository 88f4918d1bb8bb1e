"""How a run's reward function gets from the driver into a scoring process."""

import dis
import inspect
import os
import re
import sys
import traceback
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hybridrl.errors import HybridRLError
from hybridrl.reward.config import RewardConfig, SandboxConfig
from hybridrl.reward.functions import (
    REWARD_FUNCTIONS,
    RewardFunction,
    accepted,
    default_compute_score,
    function_for,
    takes_batches,
)
from hybridrl.reward.needs import check_needs
from hybridrl.reward.scorers.code import use_sandbox
from hybridrl.reward.scores import RewardError
from hybridrl.runtime.registry import named_parameters, takes_any_keyword
from hybridrl.runtime.source_code import Sources, fix_imports, read_sources
from hybridrl.runtime.user_code import no_file, no_function, run_file

ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")
_LAST_LOAD = ExitStack()


@dataclass(frozen=True)
class ScorerSpec:
    """Made on the driver, which need not run the user's file."""

    path: str | None
    name: str
    kwargs: dict[str, Any]
    sources: list[str]
    registered: dict[str, bytes | str]
    sandbox: SandboxConfig
    """With this process's share of `max_concurrent`."""
    code: Sources
    """As the run found it. A process that is started later must not pick up an edit."""

    @classmethod
    def capture(cls, config: RewardConfig, sources: set[str], processes: int) -> "ScorerSpec":
        custom, sandbox = config.custom_reward_function, config.sandbox_fusion
        if sandbox.url and not re.match(r"https?://[^/\s]", sandbox.url):
            raise RewardError("reward.sandbox_fusion.url takes an address such as http://host:8080/run_code.")
        path = os.path.abspath(os.path.expanduser(custom.path)) if custom.path else None
        sandbox = replace(sandbox, max_concurrent=max(1, sandbox.max_concurrent // processes))
        kwargs, registered = dict(custom.reward_kwargs), REWARD_FUNCTIONS.export()
        return cls(path, custom.name, kwargs, sorted(sources), registered, sandbox, read_sources(path))


class Scorer:
    """The loaded function, checked against the arguments that it will get."""

    def __init__(self, spec: ScorerSpec) -> None:
        use_sandbox(spec.sandbox)
        custom = load_function(Path(spec.path), spec.name, spec.code) if spec.path else None
        REWARD_FUNCTIONS.restore(spec.registered, replace=True)
        for source in spec.sources:
            if source.lower() in REWARD_FUNCTIONS.lost:  # Raise now, since a custom function may hand over to it.
                function_for(source)
        functions = {spec.name: custom} if custom else {source: function_for(source) for source in spec.sources}
        self.takes_batches = bool(custom and takes_batches(custom))  # Then it is never called here.
        _check_signatures({} if self.takes_batches else functions, {} if self.takes_batches else spec.kwargs)
        for label, function in functions.items():
            try:
                check_needs(function)
            except HybridRLError as error:
                raise RewardError(f"The reward function for {label!r} cannot work. {error}") from None
        are_async = [inspect.iscoroutinefunction(function) for function in functions.values()]
        self.any_async, self.all_async = any(are_async), set(are_async) == {True}
        self.sources_with_truth = {s for s in spec.sources if _reads(custom or functions[s], "ground_truth")}
        self._function = custom or default_compute_score
        self._kwargs = spec.kwargs
        self._names = accepted(self._function, [*ARGUMENTS, *spec.kwargs])

    def __call__(self, values: tuple[Any, ...]) -> Any:
        arguments = dict(zip(ARGUMENTS, values, strict=True)) | self._kwargs
        return self._function(**{name: arguments[name] for name in self._names})


def _reads(function: RewardFunction, name: str) -> bool:
    """verl's signature has every argument, so naming one does not show that it is used."""
    if not (code := getattr(inspect.unwrap(function), "__code__", None)):
        return name in named_parameters(function)
    loads = [step.argval for step in dis.get_instructions(code) if "LOAD_FAST" in step.opname]
    used = name in code.co_cellvars or any(name in (load if isinstance(load, tuple) else [load]) for load in loads)
    return used if name in named_parameters(function) else takes_any_keyword(function) and name in code.co_consts


def describe(error: BaseException) -> str:
    """The traceback, from the first frame that is the user's."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__", "").startswith(
        ("hybridrl.reward.", "hybridrl.runtime.user_code", "importlib.")
    ):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames)).rstrip()


def load_function(path: Path, name: str, code: Sources) -> RewardFunction:
    if not code:
        raise RewardError(no_file("custom_reward_function.path", path))
    _LAST_LOAD.close()  # The driver loads one for each run, and the next run's file may have modules of the same names.
    _LAST_LOAD.callback(fix_imports(code))
    _LAST_LOAD.callback(_leave_search_path, str(path.parent), sys.path.count(str(path.parent)))
    try:
        module = run_file(path, next(iter(code.values())))
    except BaseException as error:
        raise RewardError(f"custom_reward_function.path: importing {path} failed.\n{describe(error)}") from error
    function = getattr(module, name, None)
    if not callable(function):
        names = [key for key, value in vars(module).items() if inspect.isfunction(value)]
        raise RewardError(no_function("custom_reward_function.name", path, name, names))
    return function


def _leave_search_path(folder: str, count_before: int) -> None:
    if sys.path.count(folder) > count_before:
        sys.path.remove(folder)


def _check_signatures(functions: dict[str, RewardFunction], kwargs: dict[str, Any]) -> None:
    unread = set(kwargs)
    for label, function in functions.items():
        names = accepted(function, [*ARGUMENTS, *kwargs])
        unread -= set(names)
        try:
            inspect.signature(function).bind(**dict.fromkeys(names))
        except TypeError as error:
            raise RewardError(
                f"The reward function {label!r} cannot be called: {error}. It is given, by keyword, those of "
                f"{', '.join(ARGUMENTS)} and custom_reward_function.reward_kwargs that it names."
            ) from error
    if unread:
        raise RewardError(
            f"custom_reward_function.reward_kwargs: no reward function takes {', '.join(sorted(unread))}."
        )
