"""A program that lists a verifiers environment's tasks and runs its episodes, for `verifiers.py`.

Its Python need not have HybridRL. It opens no run on Prime's platform, and starts a remote sandbox only when told to.
"""

import asyncio
import contextlib
import copy
import functools
import itertools
import os
import shutil
import signal
import socket
import sys
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from aiohttp import web
from pydantic import ValidationError
from verifiers.v1.clients import ModelContext
from verifiers.v1.configs.agent import agent_config_fields
from verifiers.v1.configs.client import EvalClientConfig
from verifiers.v1.runtimes import runtime_is_local
from verifiers.v1.utils import loaders
from verifiers.v1.utils.compile import resolve_runtime_config, validate_pairing


@contextlib.contextmanager
def _blaming(argument: str) -> Iterator[None]:
    """The loop turns this status into an error about its argument."""
    try:
        yield
    except web.HTTPException:
        raise
    except ValidationError as error:
        first = error.errors()[0]
        raise _wrong(".".join(["env_kwargs", *map(str, first["loc"])]), f"{first['msg']}.") from None
    except Exception as error:
        raise _wrong(argument, f"{type(error).__name__}: {error}") from None


def _wrong(argument: str, problem: str) -> web.HTTPException:
    return web.HTTPBadRequest(text=f"{argument}: {problem}")


def _load(settings: dict[str, Any], val: bool) -> Any:
    name, raw = str(settings["env"]), copy.deepcopy(settings["env_kwargs"] or {})
    if name.endswith(".py"):
        file = Path(name).expanduser().absolute()
        sys.path.insert(0, str(file.parent))  # And for the tool servers that it starts:
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(file.parent), os.environ.get("PYTHONPATH")]))
        name = file.stem
    with _blaming("env"):
        task_type = loaders.task_type(name)
        raw["taskset"] = {**raw.get("taskset", {}), **(settings["val_taskset"] if val else {}), "id": name}
        seats = agent_config_fields(loaders.resolve_env_config(copy.deepcopy(raw)))
    if len(ours := [seat for seat, agent in seats.items() if agent.client is None]) != 1:
        raise _wrong(
            "env_kwargs",
            f"the policy plays exactly one of the agents ({', '.join(seats)}). Give each other one a model of its own, "
            "in NAME.model and NAME.client.base_url.",
        )
    for argument, field in (("harness", "id"), ("runtime", "type")):
        if settings[argument]:
            raw.setdefault(ours[0], {}).setdefault(argument, {})[field] = settings[argument]
    with _blaming("harness"):
        for seat, agent in seats.items():
            own = raw.setdefault(seat, {})
            # verifiers' defaults are a shell, in a sandbox of Prime's that a public tunnel connects to this machine.
            default = loaders.default_harness_id(name)
            default = "null" if default == "bash" and not task_type.NEEDS_CONTAINER else default
            harness = own.setdefault("harness", {}).setdefault("id", agent.harness.id if agent.harness else default)
            needs = loaders.harness_class(harness)
            boxed = needs.EXECUTES_CODE or needs.NEEDS_CONTAINER or task_type.NEEDS_CONTAINER
            local = agent.runtime.type if runtime_is_local(agent.runtime) else "docker" if boxed else "subprocess"
            own.setdefault("runtime", {}).setdefault("type", local)
    with _blaming("env"):
        env = loaders.load_environment(config := loaders.resolve_env_config(raw))
    with _blaming("runtime"):
        for agent in agent_config_fields(config).values():
            validate_pairing(loaders.load_harness(agent.harness), task_type, agent.runtime)
            # Without uv, a harness would run an installer from the web.
            program = {"subprocess": "uv", "docker": "docker"}.get(agent.runtime.type)
            if program and not shutil.which(program):
                raise _wrong("runtime", f"{agent.runtime.type} needs the program {program}, which is not on the PATH.")
    return env


class Service:
    """Each request brings the settings: on a command line, secrets in them would show."""

    def __init__(self, stack: contextlib.AsyncExitStack) -> None:
        self._stack, self._starting = stack, asyncio.Lock()
        self._envs: dict[str, Any] = {}
        self._rooms: dict[Any, asyncio.Semaphore] = {}  # Of those that are serving.
        self._tasks: Any = functools.cache(lambda env: ([], iter(env.taskset)))

    def _env(self, asked: dict[str, Any]) -> Any:
        if (key := repr((asked["settings"], asked.get("val", False)))) not in self._envs:
            self._envs[key] = _load(asked["settings"], asked.get("val", False))
        return self._envs[key]

    async def check(self, request: web.Request) -> web.Response:
        self._env(await request.json())
        return web.json_response({})

    async def tasks(self, request: web.Request) -> web.Response:
        """All of them, or of an endless taskset `count` from `start`."""
        env = self._env(asked := await request.json())
        end = None if env.taskset.bounded else asked["start"] + asked["count"]
        with _blaming("env"):  # On a thread, since `load` may run an event loop of its own.
            known, rest = await asyncio.to_thread(self._tasks, env)
            await asyncio.to_thread(known.extend, itertools.islice(rest, end and max(0, end - len(known))))
        tasks = known[asked["start"] : end]
        with _blaming("runtime"):
            for task, agent in itertools.product(tasks, agent_config_fields(env.config).values()):
                if agent.client is None:
                    resolve_runtime_config(agent.runtime, task)
        contents = [task.with_data(idx=None).hash for task in tasks]
        by_position = len(set(contents)) == 1  # Its position is then a task's seed.
        listed = [
            {"prompt": task.data.prompt_text, "data": task.data.model_dump(mode="json")}
            | {"id": task.hash if by_position else content}
            for task, content in zip(tasks, contents, strict=True)
        ]
        return web.json_response({"tasks": listed, "endless": end is not None})

    async def run(self, request: web.Request) -> web.Response:
        env = self._env(asked := await request.json())
        async with self._starting:
            if env not in self._rooms:
                await self._stack.enter_async_context(env.serving())
                if env._runs_local():
                    # The shared proxy keeps a client for each key for good, and each episode has a key of its own.
                    env._interception = None
                self._rooms[env] = asyncio.Semaphore(asked["max_concurrent"])
        kind = env.taskset.task_type()
        task = kind(kind.data_type().model_validate_json(asked["task"]), env.config.taskset.task)
        url, key, model = asked["endpoint"]
        variable = f"POLICY_API_KEY_{uuid.uuid4().hex}"  # Under such a name, a harness does not inherit it.
        async with self._rooms[env]:
            os.environ[variable] = key
            try:
                client = EvalClientConfig(base_url=url, api_key_var=variable)
                episode = await env.run_episode(task, ModelContext(model, client), on_discard=_refuse_retry)
            finally:
                del os.environ[variable]
        return web.json_response(_outcome(env, episode, variable))


def _refuse_retry(trace: Any) -> None:
    raise RuntimeError(f"verifiers would try again, but the first try has been recorded: {trace.last_error}")


def _outcome(env: Any, episode: Any, variable: str) -> dict[str, Any]:
    ours = [trace for trace in episode.traces if trace.agent.config.client.api_key_var == variable]
    if len(ours) > 1 or any(not trace.agent.trainable for trace in ours):
        raise _wrong(
            "env",
            f"the policy had {len(ours)} runs in one episode. Only a single, trainable run can be given its reward: "
            "for several tries at a task, set actor_rollout_ref.rollout.n.",
        )
    if not (ours and env.complete(episode)):
        errors = [*episode.errors, *(error for trace in episode.traces for error in trace.errors)]
        return {"error": "\n".join(f"{error.type}: {error.message}" for error in errors) or "The policy had no run."}
    [trace] = ours
    metrics = trace.metrics | {name: reward.score for name, reward in trace.rewards.items() if reward}
    return {"error": None, "reward": trace.reward, "metrics": metrics, "truncated": trace.is_truncated}


async def main(descriptor: int) -> None:
    parent, stop = os.getppid(), asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
    async with contextlib.AsyncExitStack() as stack:
        service, app = Service(stack), web.Application(client_max_size=2**30)
        app.add_routes(web.post(f"/{name}", getattr(service, name)) for name in ("check", "tasks", "run"))
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=2)
        await runner.setup()
        try:
            await web.SockSite(runner, socket.socket(fileno=descriptor), backlog=1024).start()
            while os.getppid() == parent and not stop.is_set():
                await asyncio.sleep(0.1)
        finally:
            await runner.cleanup()


if __name__ == "__main__":
    os.set_inheritable(int(sys.argv[1]), False)
    asyncio.run(main(int(sys.argv[1])))
