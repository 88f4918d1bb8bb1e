"""Running episodes beside one replica: many at once, each with a time limit and retries."""

import asyncio
import contextlib
import copy
import functools
import math
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from hybridrl.agent import threads
from hybridrl.agent.batcher import Batcher
from hybridrl.agent.catalog import Catalog
from hybridrl.agent.endpoint import Conversation, Endpoint
from hybridrl.agent.episode import Episode, EpisodeOver
from hybridrl.agent.loops import AGENT_LOOPS, Context
from hybridrl.agent.policy import Policy
from hybridrl.agent.replies.formats import TOOL_FORMATS
from hybridrl.agent.template import Template
from hybridrl.agent.tools.session import ToolSession
from hybridrl.config import Config, ConfigError
from hybridrl.config.sections.entries import auxiliary_models
from hybridrl.data import Task
from hybridrl.data.processor import Processor
from hybridrl.reward.chat_client import Access, ChatClient
from hybridrl.rollout import SamplingParams
from hybridrl.runtime.stopwatch import Stopwatch
from hybridrl.runtime.threads import LoopThread


class Job(NamedTuple):
    task: Task
    sampling: SamplingParams
    seed: int
    group_seed: int


class _Failed(Exception):
    pass


class _Blocked(_Failed):
    pass


def _reached_limit(error: BaseException | None) -> bool:
    """An agent's client turns the endpoint's refusal into an error of its own, and may wrap that again."""
    while error is not None:
        if isinstance(error, EpisodeOver) or EpisodeOver.REACHED in str(error):
            return True
        error = error.__cause__ or (error.exceptions[0] if isinstance(error, ExceptionGroup) else None)
    return False


async def unless_aborted(running: asyncio.Future[Episode]) -> Episode:
    try:
        await asyncio.wait([running])
        return Episode(error="It was aborted.") if running.cancelled() else running.result()
    finally:
        running.cancel()


class _Runner(LoopThread):
    """It has tools of its own, since a tool may hold connections that belong to one event loop."""

    def __init__(self, catalog: Catalog) -> None:
        super().__init__("agents")
        self.blocked_for = Stopwatch()
        self.loop.call_soon_threadsafe(self._beat)
        self.tools = asyncio.wrap_future(self.submit(catalog.toolbox.make()))

    def _beat(self) -> None:
        self.blocked_for = Stopwatch()
        self.loop.call_later(0.1, self._beat)


class Runners:
    """Made in the replica's event loop. Users' code runs in another, so that it cannot block this one."""

    def __init__(
        self,
        config: Config,
        tokenizer: Any,
        processor: Processor | None,
        batcher: Batcher,
        loops: Mapping[str, bytes | str],
        formats: Mapping[str, bytes | str],
        servers: Mapping[str, Sequence[Access]],
        tools: Sequence[Any] = (),
    ) -> None:
        """`loops` and `formats` are the driver's registries, and `servers` are those of the auxiliary models."""
        TOOL_FORMATS.restore(formats)
        AGENT_LOOPS.restore(loops, replace=True)
        rollout = config.actor_rollout_ref.rollout
        self._config, self._agent, self._patience = config, rollout.agent, rollout.multi_turn.tool_timeout
        self._batcher, self._catalog = batcher, Catalog(config, tools)
        self._auxiliary = {name: ChatClient(model, servers[name]) for name, model in auxiliary_models(rollout).items()}
        self._running: set[asyncio.Future[Episode]] = set()
        self._template = Template.of_run(config, tokenizer, processor)
        self._room = asyncio.Semaphore(rollout.agent.max_concurrent)
        self._shared = _Runner(self._catalog)
        self._home = asyncio.get_running_loop()
        self._endpoint: Endpoint | None = None

    def start(self, jobs: Sequence[Job]) -> list[asyncio.Future[Episode]]:
        """An episode that keeps failing comes back with its `error`. A failure of the rollout is raised."""
        self._batcher.failure = None
        tasks: list[asyncio.Future[Episode]] = [asyncio.ensure_future(self._with_retries(job)) for job in jobs]
        self._running.update(tasks)
        for task in tasks:
            task.add_done_callback(self._running.discard)
        return tasks

    def cancel(self) -> None:
        for task in self._running:
            task.cancel()

    async def _with_retries(self, job: Job) -> Episode:
        failures, alone = 0, False
        async with self._room:
            while True:
                runner = _Runner(self._catalog) if alone else self._shared
                try:
                    episode = await self._attempt(job, runner)
                    episode.count("retries", failures)
                    return episode
                except _Failed as failure:
                    # Any episode may have blocked the shared runner, so each gets a try by itself before it is blamed.
                    if isinstance(failure, _Blocked) and not alone:
                        alone = True
                        if runner is self._shared:
                            self._shared = _Runner(self._catalog)
                    elif (failures := failures + 1) > self._agent.max_retries:
                        return Episode(error=str(failure))
                finally:
                    if runner is not self._shared:
                        runner.close(wait=False)

    async def _attempt(self, job: Job, runner: _Runner) -> Episode:
        task, name = copy.deepcopy(job.task), self._catalog.name_for(job.task.row)
        self._batcher.running.add(owner := object())
        with contextlib.ExitStack() as stack:
            stack.callback(self._batcher.running.discard, owner)
            generate = functools.partial(self._batcher.generate, owner)
            policy = Policy(self._config, self._template, generate, job.sampling, job.seed, job.task)
            stack.callback(policy.close)
            tools = ToolSession(await asyncio.shield(runner.tools), self._config, policy, task)
            endpoint = self._access_to(policy, stack)
            context = Context(self._config, policy, tools, self._auxiliary, endpoint, job.group_seed)
            running = asyncio.wrap_future(runner.submit(self._run_episode(name, context, task)))
            stack.callback(running.cancel)
            watch = Stopwatch()
            while not (await asyncio.wait([running], timeout=watch.POLL_SECONDS))[0] and not self._batcher.failure:
                if runner.blocked_for.read() > self._patience or runner.closed:
                    raise _Blocked(f"Its async code blocked the event loop for {self._patience:g} s (tool_timeout).")
                if watch.read() > self._agent.timeout:
                    raise _Failed(f"It took more than rollout.agent.timeout={self._agent.timeout:g} s.")
            if self._batcher.failure:
                raise self._batcher.failure
            if running.cancelled():
                raise (_Blocked if runner.closed else _Failed)("It was cancelled.")
            return running.result()

    async def _run_episode(self, name: str, context: Context, task: Task) -> Episode:
        episode, cls = context.policy.episode, self._catalog.loop(name)
        try:
            outcome = await threads.call(cls(context, **self._catalog.arguments(name)).run, task)
            episode = outcome if isinstance(outcome, Episode) else episode
            if outcome is not None and outcome is not episode:
                episode.reward = float(outcome)
        except ConfigError:
            raise
        except (Exception, SystemExit) as error:
            if not (episode.samples and _reached_limit(error)):
                raise _Failed("".join(traceback.format_exception(error, limit=-6)).rstrip()) from None
            episode.truncated = True
            episode.reward = 0.0 if cls.gives_reward and episode.reward is None else episode.reward
        finally:
            await context.tools.release()
        if not episode.samples:
            raise _Failed(f"The loop {name} never called the policy, or only with train=False.")
        if (cls.gives_reward and episode.reward is None and not cls.rewards_groups()) or not math.isfinite(
            episode.reward or 0
        ):
            raise _Failed(f"The loop {name} gave the reward {episode.reward}.")
        episode.count("turns", context.policy.turns)
        return episode

    def _access_to(self, policy: Policy, stack: contextlib.ExitStack) -> Callable[[], Access]:
        """The endpoint starts when a loop first asks for it, and a key ends with its episode."""

        async def admit() -> Access:
            if (endpoint := self._endpoint) is None:
                endpoint = self._endpoint = Endpoint(self._agent.endpoint_host, self._agent.max_request_mb)
                await endpoint.start()
            conversation = Conversation(policy)
            stack.callback(endpoint.revoke, access := endpoint.admit(lambda: conversation))
            return access

        return functools.cache(lambda: asyncio.run_coroutine_threadsafe(admit(), self._home).result())

    def close(self) -> None:
        self._shared.close(wait=False)
        self._catalog.close()
        if self._endpoint:
            asyncio.run_coroutine_threadsafe(self._endpoint.close(), self._home).result()
