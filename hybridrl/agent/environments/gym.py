"""The loop for text environments with Gymnasium's interface."""

from collections.abc import Iterator
from contextlib import closing
from typing import Any

from hybridrl.agent import threads
from hybridrl.agent.environments.base import LOOP_ARGS, opening, report, reset_seed, seeded_tasks
from hybridrl.agent.episode import Episode
from hybridrl.agent.loops import AgentLoop, Context, register_agent_loop
from hybridrl.data import Task
from hybridrl.errors import ConfigError, import_extra
from hybridrl.runtime.threads import run_to_end
from hybridrl.runtime.user_code import load_named

_KEY = f"{LOOP_ARGS}.gym"


@register_agent_loop("gym")
class GymLoop(AgentLoop):
    """Each observation is a user's message, each reply an action, and each step's reward that turn's.

    `env` is an id for `gymnasium.make`, or a class as `module:Name` or `file.py:Name`. A row's
    `extra_info.reset_options` go to `reset`.
    """

    gives_reward = True

    def __init__(self, context: Context, env: str, env_kwargs: dict[str, Any] | None = None) -> None:
        super().__init__(context)
        self._name, self._kwargs = env, env_kwargs or {}

    @classmethod
    def check(cls, env: str, env_kwargs: dict[str, Any] | None = None) -> None:
        if hasattr(made := _make(str(env), env_kwargs or {}), "close"):
            run_to_end(threads.call(made.close))

    @classmethod
    def tasks(cls, split: str, seed: int, /, **_: Any) -> Iterator[dict[str, Any]]:
        return seeded_tasks(split, seed)

    async def run(self, task: Task) -> Episode:
        with closing(threads.Caller()) as call:
            return await self._play(task, call)

    async def _play(self, task: Task, call: threads.Caller) -> Episode:
        env = await call(_make, self._name, self._kwargs)
        try:
            options = task.extra_info.get("reset_options")
            observation, _ = await call(env.reset, seed=reset_seed(task, self.group_seed), options=options)
            messages, terminated = opening(task, str(observation)), False
            while not (terminated or self.episode.truncated):
                reply = await self.policy.chat(messages)
                observation, reward, terminated, truncated, info = await call(env.step, reply.content)
                self.policy.reward(float(reward))
                report(self.episode, info)
                self.episode.truncated = bool(truncated and not terminated)
                messages += [reply.message, {"role": "user", "content": str(observation)}]
        finally:
            if hasattr(env, "close"):
                await call(env.close)
        self.episode.reward = 0.0  # Its turns hold all of it.
        return self.episode


def _make(name: str, kwargs: dict[str, Any]) -> Any:
    try:
        if name.rpartition(":")[2].isidentifier() and ":" in name:
            return load_named(name, f"{_KEY}.env")(**kwargs)
        gymnasium = import_extra("gymnasium", "gym")
        try:
            return gymnasium.make(name, **kwargs)
        except gymnasium.error.UnregisteredEnv as error:
            raise ConfigError(f"{_KEY}.env: {error}") from None
    except TypeError as error:
        raise ConfigError(f"{_KEY}.env_kwargs: {error}") from error
