"""The policy as one episode sees it. Every call is recorded, as the very tokens that were given and sampled."""

import asyncio
import contextlib
import copy
import json
import math
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from hybridrl.agent.episode import Episode, EpisodeOver, Sample
from hybridrl.agent.template import IMAGES, Template, Tools, images_of
from hybridrl.agent.tool_calls import ToolCall, parse_tool_calls
from hybridrl.config import Config, ConfigError
from hybridrl.data import Task
from hybridrl.data.images import MAX_IMAGES, image_file
from hybridrl.data.messages import IMAGE, Message, to_message
from hybridrl.rollout import GenerationRequest, GenerationResult, SamplingParams
from hybridrl.rollout.seeds import derive_seed

T = TypeVar("T")


@dataclass(frozen=True)
class Reply:
    """One turn of the policy."""

    text: str  # All that the policy wrote.
    content: str  # The text without the well-formed tool calls.
    tool_calls: list[ToolCall]  # Looked for only if tools were offered.
    result: GenerationResult
    prompt_length: int

    def before(self, stops: Sequence[str]) -> str:
        """The content up to the first of these strings, as OpenAI's clients expect it."""
        return self.content[: min((self.content.index(s) for s in stops if s in self.content), default=None)]

    @property
    def message(self) -> Message:
        """To append to the conversation."""
        calls = [call for call in self.tool_calls if not call.error]
        functions = [{"type": "function", "function": {"name": c.name, "arguments": c.arguments}} for c in calls]
        return {"role": "assistant", "content": self.content} | ({"tool_calls": functions} if calls else {})


@dataclass(frozen=True)
class _Tip:
    """Where a sample's conversation stands."""

    history: list[Any]
    tools: Tools
    reply: Reply
    ids: list[int]
    echoes: list[Any]  # The forms in which an agent may hand the reply back unchanged.


class Policy:
    """Made in the event loop of its rollout. Its methods may be awaited in any loop."""

    def __init__(
        self,
        config: Config,
        template: Template,
        generate: Callable[[GenerationRequest], Awaitable[GenerationResult]],
        sampling: SamplingParams,
        seed: int,
        task: Task | None = None,
    ) -> None:
        self.episode = Episode()
        self._config, self._template, self._generate = config, template, generate
        self._sampling, self.seed, self._task = sampling, seed, task
        self.sees = template.processor is not None  # Whether messages may hold images.
        self._home = asyncio.get_running_loop()
        self._tips: dict[Sample, _Tip] = {}
        self._busy: set[Sample] = set()
        self._latest: Sample | None = None
        self.turns = self._draws = 0  # A reply that nobody saw is no turn, but its seed is spent.
        self._undo: dict[int, Callable[[], None]] = {}  # By the identity of a reply that `chat` gave.
        self._closed = False
        self._usable_images: set[bytes] = set()
        self._calls: set[asyncio.Future[GenerationResult]] = set()

    async def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Tools = None,
        *,
        max_tokens: int | None = None,
        stop: Sequence[str] = (),
    ) -> Reply:
        """If `messages` continue an earlier reply, so does its sample. Any other history begins a new one."""
        history = [_normalised(message, number, self._image_file) for number, message in enumerate(messages, 1)]
        return await self._at_home(self._chat(history, copy.deepcopy(list(tools)) if tools else None, max_tokens, stop))

    async def generate(
        self, ids: Sequence[int], *, max_tokens: int | None = None, stop: Sequence[str] = ()
    ) -> GenerationResult:
        """The same on tokens: `ids` that begin with a whole sample extend it."""
        ids, task = list(map(int, ids)), self._task
        if task and task.images and ids[: len(task.prompt_ids)] != task.prompt_ids:
            raise ConfigError(f"{task.origin}: on a task with images, the tokens must begin with its prompt.")
        return (await self._at_home(self._draw(ids, max_tokens, stop)))[0]

    def retract(self, replies: Sequence[Reply]) -> None:
        """Forget replies that never reached the agent, unless it has gone on from them. In the rollout's loop."""
        for reply in replies:
            self._undo.pop(id(reply), lambda: None)()

    def reward(self, value: float) -> None:
        """Add a reward to the last token of the latest reply."""
        if self._latest is None or not math.isfinite(value):
            raise ValueError(f"A turn's reward must be a finite number and follow a reply, but {value} was given.")
        self._latest.rewards[-1] += float(value)

    def close(self) -> None:
        """End the calls in flight and refuse others: a thread that was abandoned may go on making them."""
        self._closed = True
        for call in self._calls:
            call.cancel()

    async def _at_home(self, work: Coroutine[Any, Any, T]) -> T:
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self._home))

    async def _chat(self, history: list[Message], tools: Tools, max_tokens: int | None, stop: Sequence[str]) -> Reply:
        keys = list(map(_key, history))
        ids, task = self._tokens(history, keys, tools), self._task
        shown = task and task.images and any(IMAGE in m["content"] for m in history if m["role"] == "user")
        if task and shown and ids[: len(task.prompt_ids)] != task.prompt_ids:
            raise ConfigError(f"{task.origin}: a history with images must begin with the task's prompt, unchanged.")
        seen = {sample: sample.images for sample in self.episode.samples}
        result, sample, before = await self._draw(ids, max_tokens, stop, images_of(history))
        text = self._template.decode(result.token_ids)
        reply = Reply(text, *(parse_tool_calls(text) if tools else (text, [])), result, len(ids))
        forms = reply.message, reply.message | {"content": reply.before(stop)}, {"role": "assistant", "content": text}
        earlier, text_of_turn = self._tips.get(sample), self.episode.texts[-1]
        tip = self._tips[sample] = _Tip(keys, tools, reply, sample.ids, list(map(_key, forms)))

        def undo() -> None:
            if self._tips.get(sample) is not tip or sample.ids != tip.ids or sample in self._busy or self._closed:
                return
            sample.cut(*before)
            sample.images = seen.get(sample, ())
            del self._tips[sample]
            self._tips |= {sample: earlier} if earlier else {}
            self.episode.samples[:] = [other for other in self.episode.samples if other.token_ids]
            self.episode.texts.remove(text_of_turn)
            self.turns, self._latest = self.turns - 1, next(reversed(self.episode.samples), None)

        self._undo[id(reply)] = undo
        self.episode.messages = [*map(_as_logged, history), reply.message]
        return reply

    def _tokens(self, history: list[Message], keys: list[Any], tools: Tools) -> list[int]:
        task, template = self._task, self._template
        for tip in sorted(self._tips.values(), key=lambda tip: -len(tip.history)):
            n = len(tip.history)
            if tip.tools == tools and keys[:n] == tip.history and keys[n:] and keys[n] in tip.echoes:
                if self._config.actor_rollout_ref.rollout.multi_turn.use_inference_chat_template:
                    verbatim = {"role": "assistant", "content": tip.reply.text}
                    return template.rerender(tip.ids, [*history[:n], verbatim, *history[n + 1 :]], tools)
                return template.follow(tip.ids, history[n], history[n + 1 :], tools)
        if task and history == task.raw_prompt and tools == task.tools:
            return list(task.prompt_ids)  # As the data set measured, and perhaps cut, them.
        return template.encode(template.render(history, tools))

    async def _draw(
        self, ids: list[int], max_tokens: int | None, stop: Sequence[str], images: tuple[bytes, ...] | None = None
    ) -> tuple[GenerationResult, Sample, tuple[int, str | None]]:
        """The result, the sample that it went to, and what `Sample.cut` needs to take it out again.

        `images` are those that messages have added to the task's. Unset, the sample keeps its own.
        """
        data, rollout = self._config.data, self._config.actor_rollout_ref.rollout
        if self._closed:
            raise RuntimeError("This episode has ended.")
        task = self._task
        own = task.images if task and task.images and ids[: len(task.prompt_ids)] == task.prompt_ids else ()
        begun = [s for s in self.episode.samples if s not in self._busy and s.ids == ids[: len(s.ids)]]
        begun = [s for s in begun if images is None or s.images == (*own, *images)[: len(s.images)]]
        # What does not fit into the prompt's column goes into the response's, as tokens that are not trained on.
        sample = max(begun, key=lambda s: len(s.ids), default=None) or Sample(ids[: data.max_prompt_length])
        images = sample.images or own if images is None else (*own, *images)
        room = len(sample.prompt_ids) + data.max_response_length - len(ids)
        if len(images) > MAX_IMAGES:
            self.episode.truncated = True
            raise EpisodeOver(f"{EpisodeOver.REACHED} the {MAX_IMAGES} images that a sequence may have.")
        if room < 1 or self.turns == rollout.multi_turn.max_assistant_turns:
            self.episode.truncated = True
            limit = "data.max_response_length" if room < 1 else "rollout.multi_turn.max_assistant_turns"
            raise EpisodeOver(f"{EpisodeOver.REACHED} {limit}.")
        limit_now = min(room, self._sampling.max_new_tokens, max_tokens or room)
        params = replace(self._sampling, max_new_tokens=limit_now, stop=(*self._sampling.stop, *stop))
        seed = int(derive_seed(self.seed, self._draws)[0]) if self._draws else self.seed
        self.turns, self._draws = self.turns + 1, self._draws + 1
        self._busy.add(sample)
        routing = self._config.actor_rollout_ref.actor.router_replay.mode == "R3"
        request = GenerationRequest(ids, params, seed, with_routing=routing, images=images)
        self._calls.add(call := asyncio.ensure_future(self._generate(request)))
        try:
            result = await call
        except asyncio.CancelledError:
            self.turns -= 1
            raise
        finally:
            self._calls.discard(call)
            self._busy.discard(sample)
        if result.finish_reason == "abort":
            raise RuntimeError("The rollout aborted a request of this episode.")
        # In the order of their last tokens, so that the outcome's reward follows all that led to it.
        self.episode.samples[:] = [*(other for other in self.episode.samples if other is not sample), sample]
        before = len(sample.token_ids), sample.finish_reason
        sample.extend(ids[len(sample.ids) :], result)
        sample.images = images
        self._latest = sample
        self.episode.texts.append(self._template.decode(result.token_ids))
        return result, sample, before

    def _image_file(self, image: Any) -> bytes:
        """Every turn brings the whole history again, and decoding an image takes long."""
        if not (isinstance(image, bytes) and image in self._usable_images):
            self._usable_images.add(image := image_file(image))
        return image


def _normalised(message: Mapping[str, Any], number: int, as_file: Callable[[Any], bytes]) -> Message:
    """Templates take a call's arguments as an object, where OpenAI's clients hold them as JSON text."""
    dumped = message.model_dump() if hasattr(message, "model_dump") else copy.deepcopy(dict(message))
    normal = to_message(dumped, number)
    if normal.get(IMAGES):
        normal[IMAGES] = tuple(map(as_file, normal[IMAGES]))
    for call in normal.get("tool_calls") or ():
        with contextlib.suppress(ValueError, TypeError):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return normal


def _as_logged(message: Message) -> Message:
    rest = {key: value for key, value in message.items() if key != IMAGES}
    return rest | {"content": IMAGE * len(message.get(IMAGES) or ()) + message["content"]}


def _key(message: Message) -> Any:
    """What must be the same for a message to count as unchanged."""
    calls = [(call["function"]["name"], call["function"].get("arguments")) for call in message.get("tool_calls") or ()]
    return message["role"], message["content"].strip(), calls, message.get(IMAGES) or ()
