"""The loop for OpenEnv's environments: those with actions, and those with MCP tools."""

import asyncio
import json
import re
from collections.abc import Iterator
from typing import Any

from hybridrl.agent.environments.base import opening, report, reset_seed, seeded_tasks
from hybridrl.agent.environments.openenv_client import SERVERS, Refused, Session, connect, open_session
from hybridrl.agent.episode import Episode
from hybridrl.agent.loops import AgentLoop, Context, register_agent_loop
from hybridrl.agent.policy import Policy
from hybridrl.agent.tools.base import BaseTool, ToolResponse, tool_schema
from hybridrl.agent.tools.session import ToolSession
from hybridrl.data import Task
from hybridrl.runtime.threads import run_to_end

_MCP_ACTIONS = ("Action", "CallToolAction", "ListToolsAction")
_FENCE = re.compile(r"```\w*\n(.*?)```", re.DOTALL)


@register_agent_loop("openenv")
class OpenEnvLoop(AgentLoop):
    """`env` is a server's URL, or an app that `python` serves. `env_kwargs` go to `reset`."""

    gives_reward = True

    def __init__(
        self, context: Context, env: str, env_kwargs: dict[str, Any] | None = None, python: str | None = None
    ) -> None:
        super().__init__(context)
        self._env, self._kwargs, self._python = env, env_kwargs or {}, python

    @classmethod
    def check(cls, env: str, python: str | None = None, **_: Any) -> None:
        async def reach() -> None:
            async with connect(str(env), python):
                pass

        run_to_end(reach())

    @classmethod
    def tasks(cls, split: str, seed: int, /, **_: Any) -> Iterator[dict[str, Any]]:
        return seeded_tasks(split, seed)

    @classmethod
    def shut_down(cls) -> None:
        SERVERS.close()

    async def run(self, task: Task) -> Episode:
        options = {
            "seed": reset_seed(task, self.group_seed),
            **self._kwargs,
            **task.extra_info.get("reset_options", {}),
        }
        async with open_session(self._env, self._python, options) as session:
            try:
                if session.action_schema.get("title") in _MCP_ACTIONS:
                    await self._use_tools(session, task)
                else:
                    await self._act(session, task)
            finally:  # Also when a limit ends the episode.
                report(self.episode, session.latest["observation"].get("metadata") or session.latest.get("metadata"))
        self.episode.reward = 0.0  # Its turns hold all of it.
        return self.episode

    async def _act(self, session: Session, task: Task) -> None:
        schema = session.action_schema
        fields = {name: field for name, field in schema.get("properties", {}).items() if name != "metadata"}
        needed = schema.get("required") or list(fields)
        only = needed[0] if len(needed) == 1 and fields[needed[0]].get("type") == "string" else None
        shown = {key: schema[key] for key in ("$defs", "required") if key in schema} | {"properties": fields}
        how = "" if only else f"\n\nReply with one action, as a JSON object with this schema: {json.dumps(shown)}"
        messages = opening(task, _shown(session.latest) + how)
        self.episode.count("invalid_actions", 0)
        while not session.latest["done"]:
            reply = await self.policy.chat(messages)
            try:
                session.latest = await session.ask(
                    "step", {only: reply.content.strip()} if only else _action(reply.content)
                )
            except Refused as error:
                if error.code != "VALIDATION_ERROR":
                    raise
                self.episode.count("invalid_actions")
                answer = f"Error: {error}"
            else:
                self.policy.reward(float(session.latest["reward"] or 0))
                answer = _shown(session.latest)
            messages += [reply.message, {"role": "user", "content": answer}]

    async def _use_tools(self, session: Session, task: Task) -> None:
        listed = (await session.ask("step", {"type": "list_tools"}))["observation"]["tools"]
        one_at_a_time = asyncio.Semaphore()
        tools = {tool["name"]: _Tool(tool, session, self.policy, one_at_a_time) for tool in listed}
        schemas = [tool.get_openai_tool_schema().model_dump(exclude_unset=True) for tool in tools.values()]
        calls, messages = ToolSession(tools, self.config, self.policy, task), opening(task, _shown(session.latest))
        while not session.latest["done"] and (reply := await self.policy.chat(messages, schemas)).tool_calls:
            messages += [reply.message, *await calls.answer(reply.tool_calls)]
            session.require_open()  # A lost server fails the episode, where a tool's error would only lower its score.


class _Tool(BaseTool):
    """A call is a step, so its reward is the turn's and it may end the episode."""

    def __init__(self, listed: dict[str, Any], session: Session, policy: Policy, room: asyncio.Semaphore) -> None:
        super().__init__({}, tool_schema(listed["name"], listed["description"], listed["input_schema"]))
        self._session, self._policy, self.room = session, policy, room

    async def execute(
        self, instance_id: str, parameters: dict[str, Any], **kwargs: Any
    ) -> tuple[ToolResponse, float, dict[str, Any]]:
        if (session := self._session).latest["done"]:
            return ToolResponse(text="The episode has ended."), 0.0, {}
        session.latest = await session.ask(
            "step", {"type": "call_tool", "tool_name": self.name, "arguments": parameters}
        )
        self._policy.reward(float(session.latest["reward"] or 0))
        if error := session.latest["observation"].get("error"):
            raise RuntimeError(error["message"] if isinstance(error, dict) else error)
        result = session.latest["observation"].get("result")
        if isinstance(result, dict) and isinstance(result.get("content"), list):
            result = "\n".join(part.get("text") or f"({part.get('type')} left out)" for part in result["content"])
        return ToolResponse(text=_shown(session.latest) if result is None else _text(result)), 0.0, {}


def _action(reply: str) -> dict[str, Any]:
    try:
        action = json.loads(fenced[1] if (fenced := _FENCE.search(reply)) else reply)
    except (ValueError, RecursionError):
        action = None
    if not isinstance(action, dict):
        raise Refused({"code": "VALIDATION_ERROR", "message": "The reply must be one JSON object."})
    return action


def _shown(step: dict[str, Any]) -> str:
    """An observation's fields. Its metadata may hold the solution, so is shown only if the class has no field."""
    fields = dict(step["observation"])
    metadata = fields.pop("metadata", None) or step.get("metadata") or {}
    filled = {name: value for name, value in (fields or metadata).items() if value not in (None, "", [], {})}
    return _text(next(iter(filled.values())) if len(filled) == 1 else filled or "")


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
