"""The calls that are made with one key."""

import asyncio
import functools
import hashlib
from collections.abc import Callable

from hybridrl.agent.endpoint.question import Json, Question
from hybridrl.agent.policy import Policy, Reply

Show = Callable[[int, str, str], None]
"""It gets a reply's number among the question's, and its reasoning and its text so far."""


class Conversation:
    """One episode's calls. A reply that did not reach the agent led to nothing, and so is not trained on."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.stored: dict[str, list[Json]] = {}
        self._latest: dict[bytes, asyncio.Future[list[Reply]]] = {}

    async def ask(self, question: Question, repeated: bool, show: Show | None) -> list[Reply]:
        """`repeated` says that the client is trying the same call again."""
        key = hashlib.sha256(ascii(question).encode()).digest()
        if repeated and (earlier := self._latest.get(key)) and not earlier.cancel():
            self.policy.retract([] if earlier.cancelled() or earlier.exception() else earlier.result())
        self._latest[key] = asyncio.ensure_future(self._draw(question, show))
        return await self._latest[key]

    async def _draw(self, question: Question, show: Show | None) -> list[Reply]:
        options: Json = {"max_tokens": question.max_tokens, "stop": question.stops, "train": question.train}
        if not question.train:  # What is trained on is sampled as the run says, whatever an agent's defaults are.
            options |= {"temperature": question.temperature, "top_p": question.top_p}
        replies: list[Reply] = []

        async def one(index: int) -> Reply:
            on_text = functools.partial(show, index) if show else None
            replies.append(
                reply := await self.policy.chat(question.messages, question.tools, on_text=on_text, **options)
            )
            return reply

        calls = [asyncio.ensure_future(one(index)) for index in range(question.n)]
        try:
            return await asyncio.gather(*calls)
        except BaseException:  # The client has left, or gets an error: it sees none of them.
            for call in calls:
                call.cancel()
            self.policy.retract(replies)
            raise
