"""One episode's use of the tools. Whatever goes wrong with a call, the model gets a message and the episode goes on."""

import asyncio
import contextlib
import json
import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

from hybridrl.agent import threads
from hybridrl.agent.episode import ToolUse
from hybridrl.agent.policy import Policy
from hybridrl.agent.replies.reading import ToolCall
from hybridrl.agent.template import IMAGES
from hybridrl.agent.tools.base import BaseTool, ToolResponse
from hybridrl.config import Config, ConfigError
from hybridrl.data import Task
from hybridrl.data.images import image_file
from hybridrl.data.messages import Message
from hybridrl.runtime.console import warn_once
from hybridrl.runtime.stopwatch import time_limit

_CUT = "...(truncated)..."


class ToolSession:
    def __init__(self, tools: Mapping[str, BaseTool], config: Config, policy: Policy, task: Task) -> None:
        self._tools, self._config = tools, config.actor_rollout_ref.rollout.multi_turn
        self._policy, self._episode = policy, policy.episode
        self._kwargs = task.extra_info.get("tools_kwargs") or {}
        self._instances: dict[str, asyncio.Future[str]] = {}

    async def answer(self, calls: Sequence[ToolCall]) -> list[Message]:
        """Run the calls of the latest reply at once. Returns a tool's message for each."""
        most = self._config.max_parallel_calls
        too_many = ToolCall(error=f"At most {most} tool calls are run in one turn.")
        outcomes = await asyncio.gather(*(self._run(call if i < most else too_many) for i, call in enumerate(calls)))
        for _, reward, _ in outcomes:
            self._episode.extra_info.setdefault("tool_rewards", []).append(reward)
            self._policy.reward(self._config.tool_reward_weight * reward)
            if reward and not self._config.tool_reward_weight:
                warn_once(
                    "Tools give rewards, which reach the reward function as extra_info['tool_rewards']. To add them to "
                    "the score, set actor_rollout_ref.rollout.multi_turn.tool_reward_weight."
                )
        return [
            {"role": "tool", "content": self._cut(text)}
            | ({"name": call.name} if call.name else {})
            | ({IMAGES: images} if images else {})
            for call, (text, _, images) in zip(calls, outcomes, strict=True)
        ]

    async def _run(self, call: ToolCall) -> tuple[str, float, tuple[bytes, ...]]:
        for name, amount in {"tool_calls": 1, "tool_errors": 0}.items():
            self._episode.count(name, amount)
        try:
            if call.error or call.name not in self._tools:
                raise LookupError(call.error or f"There is no tool {call.name!r}. There are: {', '.join(self._tools)}.")
            self._episode.tool_use.setdefault(call.name, ToolUse()).calls += 1
            room = getattr(self._tools[call.name], "room", None) or contextlib.nullcontext()
            async with room, time_limit(self._config.tool_timeout):
                instance = await self._instance(call.name)
                execute = self._tools[call.name].execute
                result = await threads.call(execute, instance, call.arguments, **self._options(call.name, "execute"))
            response, reward, metrics = _unpacked(result)
            response = ToolResponse(image=[response]) if hasattr(response, "getexif") else response
            shown = getattr(response, "image", None) if hasattr(response, "text") else None
            if shown and not self._policy.sees:
                warn_once(f"The tool {call.name} returns images, which this model cannot read, so they are left out.")
                response, shown = ToolResponse(text="\n".join(filter(None, [response.text, "(image left out)"]))), None
            images = tuple([await asyncio.to_thread(image_file, image) for image in shown or ()])
        except ConfigError:
            raise
        except Exception as error:
            self._episode.count("tool_errors")
            reason = str(error) or ("It took too long." if isinstance(error, TimeoutError) else type(error).__name__)
            if call.name in self._tools and not call.error:
                use = self._episode.tool_use[call.name]
                use.failures, use.error = use.failures + 1, f"{type(error).__name__}: {reason[:500]}"
                warn_once(f"The tool {call.name} raised {type(error).__name__}; agent/tool_errors counts such calls.")
            return f"Error: {reason}", 0.0, ()
        for name, value in (metrics or {}).items():
            if isinstance(value, Real) and math.isfinite(value):
                self._episode.count(f"{call.name}/{name}", float(value))
        return _text(call.name, response), float(reward or 0), images

    async def _instance(self, name: str) -> str:
        async def create() -> str:
            made = await threads.call(self._tools[name].create, create_kwargs=self._options(name, "create"))
            return made[0] if isinstance(made, tuple) else made

        known = self._instances.get(name)
        if known is None or known.cancelled() or (known.done() and known.exception()):
            self._instances[name] = asyncio.ensure_future(create())
        return await asyncio.shield(self._instances[name])

    def _options(self, name: str, phase: str) -> dict[str, Any]:
        return dict((self._kwargs.get(name) or {}).get(f"{phase}_kwargs") or {})

    def _cut(self, text: str) -> str:
        limit = self._config.max_tool_response_length
        if len(text) > limit:
            head = {"left": 0, "middle": limit // 2, "right": limit}[self._config.tool_response_truncate_side]
            text = text[:head] + _CUT + text[len(text) - (limit - head) :]
        return text.encode(errors="replace").decode()  # A tokenizer refuses half of a surrogate pair.

    async def release(self) -> None:
        for name, instance in self._instances.items():
            with contextlib.suppress(Exception):  # The episode is complete, whatever becomes of the tool.
                async with time_limit(self._config.tool_timeout):
                    await threads.call(self._tools[name].release, await instance, **self._options(name, "release"))


def _unpacked(result: Any) -> tuple[Any, Any, Any]:
    """verl's `(response, reward, metrics)`, of which the last may be left out. Any other value is the response."""
    if isinstance(result, tuple) and len(result) in (2, 3):
        response, reward, metrics = (*result, None)[:3]
        shaped = isinstance(reward, Real | None) and isinstance(metrics, Mapping | None)
        if shaped and (len(result) == 3 or not isinstance(response, Real)):  # Two numbers are a result.
            return response, reward, metrics
    return result, None, None


def _text(name: str, response: Any) -> str:
    if hasattr(response, "text"):
        if getattr(response, "video", None):
            raise ConfigError(f"The tool {name} returned a video, but a tool's result must be text or images.")
        return response.text or ""
    return (
        json.dumps(response, ensure_ascii=False, default=str)
        if isinstance(response, dict | list | tuple)
        else str(response)
    )
