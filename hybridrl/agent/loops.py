"""Agent loops, which Trinity-RFT calls workflows: the base class, the registry, and the two simplest."""

import asyncio
import inspect
from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

from hybridrl.agent.episode import Episode, Outcome
from hybridrl.agent.policy import Policy
from hybridrl.agent.tools.session import ToolSession
from hybridrl.config import Config
from hybridrl.data import Task
from hybridrl.reward.chat_client import Access, ChatClient
from hybridrl.runtime.registry import Registry

T = TypeVar("T")
SINGLE_TURN, TOOL_AGENT = "single_turn_agent", "tool_agent"


@dataclass(frozen=True)
class Context:
    config: Config
    policy: Policy
    tools: ToolSession
    auxiliary: Mapping[str, ChatClient]
    endpoint: Callable[[], Access]
    group_seed: int


class AgentLoop:
    """One instance runs one episode. Keyword arguments of a subclass's `__init__` come from `agent.loop_args`."""

    gives_reward: ClassVar[bool] = False  # Its rows need no reward function.
    uses_tools: ClassVar[bool] = False  # Its rows' prompts show the run's tools.

    def __init__(self, context: Context) -> None:
        self.config, self.policy, self.tools = context.config, context.policy, context.tools
        self.auxiliary, self.episode = context.auxiliary, context.policy.episode
        self.group_seed = context.group_seed  # The same for all the episodes that are compared with this one.
        self._endpoint, self._loop = context.endpoint, asyncio.get_running_loop()

    async def run(self, task: Task) -> Episode | float | None:
        """Run the episode through `self.policy` or `self.endpoint`. A number that it returns is the outcome's reward.

        A subclass may define it as a plain function, which then runs on a thread of its own.
        """
        raise NotImplementedError

    @classmethod
    async def group_reward(
        cls, task: Task, outcomes: Sequence[Outcome], auxiliary: Mapping[str, ChatClient]
    ) -> Sequence[float]:
        """A reward for each of a task's episodes, in place of the one that it has: for judges that compare or rank.

        It runs on the driver, once all have ended. A subclass may define it as a plain function.
        """
        raise NotImplementedError

    @classmethod
    def rewards_groups(cls) -> bool:
        return inspect.getattr_static(cls, "group_reward") is not vars(AgentLoop)["group_reward"]

    @classmethod
    def tasks(cls, split: str, seed: int, /, *args: Any, **loop_args: Any) -> Iterable[dict[str, Any]] | None:
        """Rows as a data file would hold them, for `train` or `val`, if the loop makes its own. They may be endless.

        The same seed must give the same rows. Equal rows, or rows with the same `task_id`, are one task.
        """
        return None

    @classmethod
    def check(cls, /, *args: Any, **loop_args: Any) -> None:
        """Raise `ConfigError` for arguments that cannot work. The driver calls it at start-up."""

    @classmethod
    def shut_down(cls) -> None:
        """End whatever this process's episodes share, such as a server."""

    @property
    def endpoint(self) -> Access:
        """For a client of OpenAI or Anthropic. Calls that are made with its key belong to this episode."""
        return self._endpoint()

    def wait(self, work: Coroutine[Any, Any, T]) -> T:
        """In a plain `run`, this takes the place of `await`."""
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()


AGENT_LOOPS: Registry[type[AgentLoop]] = Registry("agent loop")
register_agent_loop = register_workflow = AGENT_LOOPS.register
Workflow = AgentLoop


@register_agent_loop(SINGLE_TURN)
class SingleTurn(AgentLoop):
    async def run(self, task: Task) -> Episode:
        await self.policy.generate(task.prompt_ids)
        return self.episode


@register_agent_loop(TOOL_AGENT)
class ToolAgent(AgentLoop):
    """The policy calls tools until it replies without one."""

    uses_tools = True

    async def run(self, task: Task) -> Episode:
        limits, messages = self.config.actor_rollout_ref.rollout.multi_turn, list(task.raw_prompt)
        while (reply := await self.policy.chat(messages, task.tools)).tool_calls:  # type: ignore[arg-type]
            turns = self.policy.turns
            if turns == limits.max_assistant_turns or turns > (limits.max_user_turns or turns):
                self.episode.truncated = True  # No call is run whose result the policy would never see.
            if self.episode.truncated or reply.result.finish_reason != "stop":
                break
            messages += [reply.message, *await self.tools.answer(reply.tool_calls)]
        return self.episode
