"""The loop for reasoning-gym's generated questions."""

import ast
import dataclasses
import functools
import inspect
import itertools
import json
import os
import re
import subprocess
import sys
from collections.abc import Callable, Iterator
from typing import Any

from hybridrl.agent import threads
from hybridrl.agent.environments import reasoning_gym_entries
from hybridrl.agent.environments.base import LOOP_ARGS, first_seed, kwargs_of
from hybridrl.agent.environments.inert import inert_for_eval, inert_for_sympy
from hybridrl.agent.loops import AgentLoop, Context, register_agent_loop
from hybridrl.data import Task
from hybridrl.errors import ConfigError, did_you_mean, import_extra

_KEY = f"{LOOP_ARGS}.reasoning_gym"
# Their entries depend on the order of a set of strings, or on the global generator. A process of their own fixes both.
_UNREPEATABLE = (
    "isomorphic_strings",
    "knight_swap",
    "list_functions",
    "polynomial_multiplication",
    "ransom_note",
    "word_ladder",
)
_ANSWER = re.compile(r".*<answer>(.*?)</answer>", re.DOTALL)


@register_agent_loop("reasoning_gym")
class ReasoningGymLoop(AgentLoop):
    """One reply, scored by its task. `env` is a task's name or a list of them, and `env_kwargs` their config."""

    gives_reward = True

    def __init__(self, context: Context, env: str | list[str], env_kwargs: dict[str, Any] | None = None) -> None:
        super().__init__(context)
        self._names, self._kwargs = _listed(env), env_kwargs

    @classmethod
    def check(cls, env: str | list[str], env_kwargs: dict[str, Any] | None = None) -> None:
        for name in (names := _listed(env)):
            _generator(name, kwargs_of(name, env_kwargs, names))

    @classmethod
    def tasks(
        cls, split: str, seed: int, /, env: str | list[str], env_kwargs: dict[str, Any] | None = None
    ) -> Iterator[dict[str, Any]]:
        names = _listed(env)
        streams = [_entries(name, kwargs_of(name, env_kwargs, names), first_seed(split, seed)) for name in names]
        for name, stream in itertools.cycle(zip(names, streams, strict=True)):
            entry = ast.literal_eval(text := next(stream))
            yield {
                "prompt": [{"role": "user", "content": entry["question"]}],
                "data_source": f"reasoning_gym/{name}",
                "reward_model": {"ground_truth": entry["answer"]},
                "extra_info": {"task": name, "entry": text},
                "task_id": entry["question"],
            }

    async def run(self, task: Task) -> float:
        if (name := task.extra_info.get("task")) not in self._names:
            raise ConfigError(f"{task.origin}: reasoning_gym runs only its own tasks. Leave data.train_files unset.")
        text = (await self.policy.chat(task.raw_prompt)).content  # type: ignore[arg-type]
        answer = (tagged[1] if (tagged := _ANSWER.match(text)) else text).strip()
        kwargs = json.dumps(kwargs_of(name, self._kwargs, self._names))
        return float(await threads.call(score, name, kwargs, answer, task.extra_info["entry"]))


def score(name: str, kwargs: str, answer: str, entry: str) -> float:
    generator, guards = _scorer(name, kwargs)
    task = ast.literal_eval(entry)
    if answer != task["answer"] and not all(inert(answer) for inert in guards):
        return 0.0
    try:
        return float(generator.score_answer(answer, task))
    except Exception:  # Some scorers raise on an answer of another form, which is a wrong one.
        if isinstance(task["answer"], str):
            generator.score_answer(task["answer"], task)  # Unless they raise on any.
        return 0.0


@functools.cache
def _scorer(name: str, kwargs: str) -> tuple[Any, list[Callable[[str], bool]]]:
    generator = _generator(name, json.loads(kwargs))
    code = inspect.getsource(generator.score_answer)
    guards = {r"\beval\(": inert_for_eval, r"\b(parse_expr|sympify)\(": inert_for_sympy}
    return generator, [inert for call, inert in guards.items() if re.search(call, code)]


def _entries(name: str, kwargs: dict[str, Any], seed: int) -> Iterator[str]:
    if name not in _UNREPEATABLE:
        yield from reasoning_gym_entries.entries(name, kwargs, seed)
        return
    command = [sys.executable, "-P", reasoning_gym_entries.__file__, json.dumps([name, kwargs, seed])]
    env = os.environ | {"PYTHONHASHSEED": "0", "PYTHONUTF8": "1"}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, encoding="utf-8") as child:
        try:
            yield from child.stdout or ()
        finally:
            child.kill()
    raise ConfigError(f"{_KEY}: the generator of {name} failed, with the error above.")


def _listed(env: str | list[str]) -> list[str]:
    if not (names := list(map(str, env)) if isinstance(env, list) else [str(env)]) or "composite" in names:
        raise ConfigError(f"{_KEY}.env takes a task's name, or for a mix a list such as [chain_sum,leg_counting].")
    return names


def _generator(name: str, kwargs: dict[str, Any]) -> Any:
    factory = import_extra("reasoning_gym", "reasoning-gym").factory  # The package, so that threads wait for all of it.
    if name not in factory.DATASETS:
        known = sorted(factory.DATASETS)
        raise ConfigError(
            f"{_KEY}.env: there is no task {name!r}.{did_you_mean(name, known)} There are: {', '.join(known)}."
        )
    takes = [
        field.name for field in dataclasses.fields(factory.DATASETS[name][1]) if field.name not in ("seed", "size")
    ]
    for wrong in kwargs.keys() - takes:
        hint = " The run sets it, from trainer.seed and data.train_max_samples." if wrong in ("seed", "size") else ""
        raise ConfigError(f"{_KEY}.env_kwargs.{wrong} is no setting of {name}.{hint} It takes: {', '.join(takes)}.")
    try:
        return factory.create_dataset(name, seed=0, size=1, **kwargs)
    except (AssertionError, TypeError, ValueError) as error:
        raise ConfigError(f"{_KEY}.env_kwargs do not suit {name}: {error}") from None
