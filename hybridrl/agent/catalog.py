"""A run's loops and tools, found from its config. The driver makes one to check them, and each replica to use them."""

import functools
import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hybridrl.agent.loops import AGENT_LOOPS, SINGLE_TURN, TOOL_AGENT, AgentLoop
from hybridrl.agent.tools.toolbox import Toolbox
from hybridrl.config import Config, ConfigError
from hybridrl.errors import did_you_mean
from hybridrl.runtime.user_code import import_file

_KEY = "actor_rollout_ref.rollout.agent"


@functools.cache
def _registered_by(path: Path, modified: int) -> dict[str, type[AgentLoop]]:
    """They are taken out of the registry again, since another run in this process may use the same names."""
    before = set(AGENT_LOOPS.list_available())
    try:
        import_file(path, f"{_KEY}.path")
    finally:
        loops = {name: AGENT_LOOPS.get(name) for name in set(AGENT_LOOPS.list_available()) - before}
        for name in loops:
            AGENT_LOOPS.unregister(name)
    return loops


class Loops:
    def __init__(self, config: Config) -> None:
        rollout = config.actor_rollout_ref.rollout
        self._agent, self._column = rollout.agent, config.data.agent_key
        path = Path(rollout.agent.path or "").resolve()
        self._own = _registered_by(path, path.stat().st_mtime_ns if path.exists() else 0) if rollout.agent.path else {}
        self.default = rollout.agent.default_agent_loop or (TOOL_AGENT if rollout.multi_turn.enable else SINGLE_TURN)
        self._checked: dict[str, type[AgentLoop]] = {}
        for name in (self.default, *rollout.agent.loop_args):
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
            signature = inspect.signature(loop)
            try:
                signature.bind_partial(None, **self.arguments(name))  # A misspelled name explains a missing one.
                signature.bind(None, **self.arguments(name))
            except TypeError as error:
                takes = ", ".join(list(signature.parameters)[1:]) or "none"
                raise ConfigError(f"{_KEY}.loop_args.{name}: {error}. It takes: {takes}.") from None
            self._checked[name] = loop
        return loop

    def arguments(self, name: str) -> dict[str, Any]:
        return next((args for key, args in self._agent.loop_args.items() if key.lower() == name), {})

    def check(self) -> None:
        """Let each loop that the config names look at its arguments."""
        for name, loop in self._checked.items():
            loop.check(**self.arguments(name))

    def close(self) -> None:
        for loop in list(self._checked.values()):
            loop.shut_down()


class Catalog(Loops):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.toolbox = Toolbox(config.actor_rollout_ref.rollout.multi_turn)

    def close(self) -> None:
        self.toolbox.close()
        super().close()
