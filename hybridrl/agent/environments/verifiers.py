"""The loop for verifiers' environments. They run in `verifiers_server.py`, and call the policy through the endpoint."""

import asyncio
import json
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hybridrl.agent.environments.base import LOOP_ARGS, report
from hybridrl.agent.environments.servers import URL, Servers
from hybridrl.agent.loops import AgentLoop, Context, register_agent_loop
from hybridrl.data import Task
from hybridrl.errors import ConfigError
from hybridrl.runtime.threads import run_to_end

_KEY = f"{LOOP_ARGS}.verifiers"
_SERVERS = Servers("verifiers", _KEY)
_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.1, 128
_AT_A_TIME = 1024  # Of an endless taskset.


@register_agent_loop("verifiers")
class VerifiersLoop(AgentLoop):
    """`env` is a taskset's id or file, and `env_kwargs` the rest of verifiers' `[env]` block.

    `harness` and `runtime` are those of the agent that the policy plays. `val_taskset` holds the taskset's settings
    that differ in validation.
    """

    gives_reward = True

    def __init__(
        self,
        context: Context,
        env: str,
        env_kwargs: dict[str, Any] | None = None,
        python: str | None = None,
        harness: str | None = None,
        runtime: str | None = None,
        val_taskset: dict[str, Any] | None = None,
        max_concurrent: int = 32,
    ) -> None:
        super().__init__(context)
        self._args = {"env": env, "env_kwargs": env_kwargs, "python": python, "harness": harness, "runtime": runtime}
        self._args |= {"val_taskset": val_taskset}
        self._max_concurrent = max_concurrent

    @classmethod
    def check(cls, max_concurrent: int = 1, **args: Any) -> None:
        if not isinstance(max_concurrent, int) or max_concurrent < 1:
            raise ConfigError(f"{_KEY}.max_concurrent takes a whole number from 1 up.")
        run_to_end(_ask("check", args))

    @classmethod
    def tasks(cls, split: str, seed: int, /, **args: Any) -> list[dict[str, Any]] | Iterator[dict[str, Any]]:
        """verifiers knows no splits. Without `val_taskset`, some tasks are held out: training leaves those out."""
        apart = split == "val" and bool(args.get("val_taskset"))

        def fetch(start: int) -> tuple[list[dict[str, Any]], bool]:
            answer = run_to_end(_ask("tasks", args, val=apart, start=start, count=_AT_A_TIME))
            return [_row(task, str(args["env"]), apart) for task in answer["tasks"]], answer["endless"]

        def endlessly(rows: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
            start = 0
            while rows:
                yield from rows
                rows = fetch(start := start + len(rows))[0]

        rows, endless = fetch(0)
        if endless:
            return endlessly(rows)
        if split == "train" or apart:
            return rows
        return random.Random(seed).sample(
            rows, min(_MOST_HELD_OUT, round(_HELD_OUT_SHARE * len(rows)) or len(rows) // 2)
        )

    @classmethod
    def shut_down(cls) -> None:
        _SERVERS.close()

    async def run(self, task: Task) -> float:
        if "verifiers_task" not in task.extra_info:
            raise ConfigError(f"{task.origin}: verifiers runs only its own tasks. Leave data.train_files unset.")
        own = {"task": task.extra_info["verifiers_task"], "val": task.extra_info["val_taskset"]}
        result = await _ask("run", self._args, **own, endpoint=self.endpoint, max_concurrent=self._max_concurrent)
        if result["error"]:
            raise RuntimeError(result["error"])
        report(self.episode, result["metrics"])
        self.episode.truncated |= result["truncated"]
        return float(result["reward"])


def _row(task: dict[str, Any], env: str, apart: bool) -> dict[str, Any]:
    """The prompt is for the data's filters and the logs. The harness builds the conversation."""
    return {
        "prompt": [{"role": "user", "content": task["prompt"]}] if task["prompt"].strip() else None,
        "data_source": f"verifiers/{Path(env).stem if env.endswith('.py') else env}",
        "extra_info": {"verifiers_task": json.dumps(task["data"]), "val_taskset": apart},
        "task_id": task["id"],
    }


async def _ask(route: str, args: dict[str, Any], **request: Any) -> dict[str, Any]:
    settings = {name: args.get(name) for name in ("env", "env_kwargs", "harness", "runtime", "val_taskset")}
    script = str(Path(__file__).with_name("verifiers_server.py"))
    # -P, or this file would be imported in the package's place.
    server = await asyncio.to_thread(_SERVERS.get, args.get("python"), "-P", script, "{fd}")
    async with server.client(_KEY) as http, http.post(f"{URL}/{route}", json=request | {"settings": settings}) as reply:
        if reply.status == 400:
            raise ConfigError(f"{_KEY}.{await reply.text()}")
        reply.raise_for_status()
        return dict(await reply.json())
