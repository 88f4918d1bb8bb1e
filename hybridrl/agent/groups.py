"""Rewards that compare the episodes of one task."""

import asyncio
import math
import reprlib
import traceback
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from hybridrl.agent import threads
from hybridrl.agent.episode import Outcome
from hybridrl.agent.loops import AgentLoop
from hybridrl.data import Task
from hybridrl.reward.chat_client import ChatClient
from hybridrl.runtime.stopwatch import time_limit


class Group(NamedTuple):
    loop: type[AgentLoop]
    task: Task
    outcomes: list[Outcome]


async def reward_groups(
    groups: Sequence[Group], auxiliary: Mapping[str, ChatClient], timeout: float, at_once: int
) -> list[list[float] | str]:
    """For each group its rewards, or why it has none."""
    room = asyncio.Semaphore(at_once)

    async def reward(group: Group) -> list[float] | str:
        try:
            async with room, time_limit(timeout):
                given = await threads.call(group.loop.group_reward, group.task, group.outcomes, auxiliary)
            rewards = [float(value) for value in given]
        except TimeoutError:
            return f"It took more than rollout.agent.timeout={timeout:g} s."
        except Exception as error:
            return "".join(traceback.format_exception(error, limit=-4)).rstrip()
        if len(rewards) != len(group.outcomes) or not all(map(math.isfinite, rewards)):
            return f"It returned {reprlib.repr(given)}, not a finite number for each of {len(group.outcomes)} episodes."
        return rewards

    return await asyncio.gather(*map(reward, groups))
