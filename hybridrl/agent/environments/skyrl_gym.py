"""The loop for skyrl-gym's environments, whose tasks are the rows of a data file."""

import dataclasses
import inspect
import typing
from collections.abc import Callable
from contextlib import closing
from typing import Any

from omegaconf import OmegaConf

from hybridrl.agent import threads
from hybridrl.agent.environments.base import LOOP_ARGS, kwargs_of, report
from hybridrl.agent.episode import Episode
from hybridrl.agent.loops import AgentLoop, Context, register_agent_loop
from hybridrl.data import Task
from hybridrl.errors import ConfigError, did_you_mean, import_extra
from hybridrl.runtime.user_code import load_named

_KEY = f"{LOOP_ARGS}.skyrl_gym"
# The tags that end an action. Without them, the policy goes on to invent the observation.
_STOPS = {
    "search": ["</search>", "</answer>"],
    "text2sql": ["</sql>", "</solution>"],
    "searchcode": ["</tool>", "</solution>"],
}
_RUN_CODE = ("lcb", "searchcode")


@register_agent_loop("skyrl_gym")
class SkyRLGymLoop(AgentLoop):
    """`env`, for rows without an `env_class`, is an id or a class. `env_kwargs` are its `env_config`."""

    gives_reward = True

    def __init__(
        self,
        context: Context,
        env: str | None = None,
        env_kwargs: dict[str, Any] | None = None,
        stop: str | list[str] | None = None,
        run_code: bool = False,
    ) -> None:
        super().__init__(context)
        self._name, self._kwargs, self._run_code = env, env_kwargs, run_code
        self._stop = [stop] if isinstance(stop, str) else stop

    @classmethod
    def check(
        cls, env: str | None = None, env_kwargs: dict[str, Any] | None = None, run_code: bool = False, **_: Any
    ) -> None:
        import_extra("skyrl_gym", "skyrl-gym")
        if env:
            _maker(str(env), env_kwargs, run_code, None)

    async def run(self, task: Task) -> Episode:
        if not (name := task.row.get("env_class") or self._name):
            raise ConfigError(f"{task.origin} has no column env_class, so set {_KEY}.env.")
        extras = {"reward_spec": {"ground_truth": task.ground_truth}} | task.row | {"extra_info": task.extra_info}
        if turns := self.config.actor_rollout_ref.rollout.multi_turn.max_assistant_turns:
            extras["max_turns"] = turns
        with closing(threads.Caller()) as call:
            origin = None if name == self._name else f"{task.origin}, column 'env_class'"
            env = await call(await call(_maker, str(name), self._kwargs, self._run_code, origin), extras)
            try:
                await self._play(env, task, _STOPS.get(name, []) if self._stop is None else self._stop, call)
            finally:  # Also when a limit ends the episode.
                try:
                    report(self.episode, await call(getattr(env, "get_metrics", dict)))
                finally:
                    await call(env.close)
        self.episode.reward = 0.0  # Its turns hold all of it.
        return self.episode

    async def _play(self, env: Any, task: Task, stops: list[str], call: threads.Caller) -> None:
        messages, done = list((await call(env.init, task.raw_prompt))[0]), False
        while not done:
            reply = await self.policy.chat(messages, stop=stops)
            # All of the text, since these environments look for <think>; but the last token may run past the tag.
            end = min((reply.text.index(stop) + len(stop) for stop in stops if stop in reply.text), default=None)
            step = await call(env.step, reply.text[:end])
            self.policy.reward(float(step["reward"] or 0))
            messages += [reply.message, *step["observations"]]
            done = step["done"]


def _maker(name: str, kwargs: dict[str, Any] | None, run_code: bool, origin: str | None) -> Callable[[Any], Any]:
    """From a row's extras to its environment. A row, which has an `origin`, may name only a registered one."""
    skyrl, key = import_extra("skyrl_gym", "skyrl-gym"), origin or f"{_KEY}.env"
    if name in skyrl.registry:
        spec = skyrl.registry[name]
        cls, given = spec.entry_point if callable(spec.entry_point) else load_named(spec.entry_point, key), spec.kwargs
    elif ":" in name and not origin:
        cls, given = load_named(name, key), {}
    else:
        known = sorted(skyrl.registry)
        raise ConfigError(
            f"{key}: there is no environment {name!r}.{did_you_mean(name, known)} There are: {', '.join(known)}."
        )
    if name in _RUN_CODE and not run_code:
        raise ConfigError(
            f"{key}: {name} runs the model's code with no sandbox. To allow that, set {_KEY}.run_code=true."
        )
    settings = kwargs_of(name, kwargs, skyrl.registry)
    annotation = getattr(inspect.signature(cls).parameters.get("env_config"), "annotation", None)
    kind: Any = next(filter(dataclasses.is_dataclass, (annotation, *typing.get_args(annotation))), None)
    try:  # Its dataclass has the defaults.
        config = kind(**settings) if kind else OmegaConf.create(settings)
    except TypeError as error:
        raise ConfigError(f"{_KEY}.env_kwargs: {error}.") from None
    defaults = {"env_config": config} | given
    return lambda extras: cls(**defaults | ({"env_config": config} if settings else {}) | {"extras": extras})
