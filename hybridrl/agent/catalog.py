"""A run's loops and tools, found from its config. The driver makes one to check them, and each replica to use them."""

import contextlib
import functools
import inspect
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from hybridrl.agent.loops import AGENT_LOOPS, SINGLE_TURN, TOOL_AGENT, AgentLoop
from hybridrl.agent.tools.toolbox import Toolbox
from hybridrl.config import Config, ConfigError
from hybridrl.config.files import read_resolved
from hybridrl.errors import did_you_mean
from hybridrl.runtime.user_code import import_file, load_named

_KEY = "actor_rollout_ref.rollout.agent"
_FROM_VERL = """To port a loop from verl:
  AgentLoopBase                          subclass hybridrl.agent.AgentLoop, with __init__(self, context, **arguments)
  run(self, sampling_params, **kwargs)   run(self, task); the row is task.raw_prompt, task.extra_info and task.row
  self.server_manager.generate(...)      await self.policy.generate(token_ids), or self.policy.chat(messages, tools)
  return AgentLoopOutput(...)            return the reward, or None; tokens, masks and log-probs are recorded"""


@functools.cache
def _registered_by(path: Path, modified: int) -> dict[str, type[AgentLoop]]:
    """They are taken out of the registry again, since another run in this process may use the same names."""
    before = set(AGENT_LOOPS.list_available())
    try:
        with _explaining_verl():
            import_file(path, f"{_KEY}.path")
    finally:
        loops = {name: AGENT_LOOPS.get(name) for name in set(AGENT_LOOPS.list_available()) - before}
        for name in loops:
            AGENT_LOOPS.unregister(name)
    return loops


def _listed_in(file: Path) -> dict[str, tuple[Any, dict[str, Any]]]:
    """The class and the arguments of each loop in verl's file."""
    loops = {}
    for number, entry in enumerate(read_resolved(file, list), 1):
        where = f"{file}, loop {number}"
        if not (isinstance(entry, dict) and all(isinstance(entry.get(key), str) for key in ("name", "_target_"))):
            raise ConfigError(f"{where} needs a name and a _target_.")
        if (name := entry.pop("name").lower()) in loops:
            raise ConfigError(f"{where}: two loops are named {name}.")
        with _explaining_verl():
            loops[name] = load_named(entry.pop("_target_"), where, file.parent), entry
    return loops


@contextlib.contextmanager
def _explaining_verl() -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        if "No module named 'verl" not in str(error):
            raise
        raise ConfigError(f"{str(error).rstrip()}\n{_FROM_VERL}") from error


def _check_form(name: str, loop: Any) -> None:
    if isinstance(loop, type) and issubclass(loop, AgentLoop):
        taken = [parameter.name for parameter in inspect.signature(loop.run).parameters.values()]
        if "sampling_params" not in taken:
            return
    raise ConfigError(f"The loop {name} is no AgentLoop with the method run(self, task).\n{_FROM_VERL}")


class Loops:
    def __init__(self, config: Config) -> None:
        rollout = config.actor_rollout_ref.rollout
        self._agent, self._column = rollout.agent, config.data.agent_key
        path = Path(rollout.agent.path or "").resolve()
        self._own = _registered_by(path, path.stat().st_mtime_ns if path.exists() else 0) if rollout.agent.path else {}
        file = rollout.agent.agent_loop_config_path
        listed = _listed_in(Path(file).expanduser()) if file else {}
        self._own = self._own | {name: loop for name, (loop, _) in listed.items()}
        self._arguments = {name: arguments for name, (_, arguments) in listed.items()}
        self.default = rollout.agent.default_agent_loop or (TOOL_AGENT if rollout.multi_turn.enable else SINGLE_TURN)
        self._checked: dict[str, type[AgentLoop]] = {}
        for name in (self.default, *rollout.agent.loop_args, *listed):
            self.loop(name)

    def name_for(self, columns: Mapping[str, Any]) -> str:
        return str(columns.get(self._column) or self.default).strip().lower()

    def loop(self, name: str) -> type[AgentLoop]:
        name = name.lower()
        if name not in self._own and name not in AGENT_LOOPS and name not in AGENT_LOOPS.lost:
            known = sorted({*self._own, *AGENT_LOOPS.list_available()})
            raise ConfigError(
                f"No agent loop is named {name!r}.{did_you_mean(name, known)} There are: {', '.join(known)}. Register "
                f"yours in the file that {_KEY}.path names."
            )
        loop = self._own.get(name) or AGENT_LOOPS.get(name)
        if name not in self._checked:
            _check_form(name, loop)
            signature = inspect.signature(loop)
            try:
                signature.bind_partial(None, **self.arguments(name))  # A misspelled name explains a missing one.
                signature.bind(None, **self.arguments(name))
            except TypeError as error:
                takes = ", ".join(list(signature.parameters)[1:]) or "none"
                key = f"{_KEY}.{'agent_loop_config_path, the loop ' if name in self._arguments else 'loop_args.'}{name}"
                raise ConfigError(f"{key}: {error}. It takes: {takes}.") from None
            self._checked[name] = loop
        return loop

    def arguments(self, name: str) -> dict[str, Any]:
        given: dict[str, Any] = next((args for key, args in self._agent.loop_args.items() if key.lower() == name), {})
        return self._arguments.get(name, {}) | given

    def check(self) -> None:
        """Let each loop that the config names look at its arguments."""
        for name, loop in self._checked.items():
            loop.check(**self.arguments(name))

    def close(self) -> None:
        for loop in list(self._checked.values()):
            loop.shut_down()


class Catalog(Loops):
    def __init__(self, config: Config, tools: Sequence[Any] = ()) -> None:
        super().__init__(config)
        self.toolbox = Toolbox(config.actor_rollout_ref.rollout.multi_turn, tools)

    def close(self) -> None:
        self.toolbox.close()
        super().close()
