"""The policy as one episode sees it. Every call is recorded, as the very tokens that were given and sampled."""

import asyncio
import copy
import math
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn, TypeVar

from hybridrl.agent.episode import Episode, EpisodeOver, Sample
from hybridrl.agent.replies.reader import ReplyStream
from hybridrl.agent.replies.reading import ToolCall, Tools
from hybridrl.agent.template import IMAGES, Template, images_of
from hybridrl.config import Config, ConfigError
from hybridrl.data import Task
from hybridrl.data.images import MAX_IMAGES, image_file
from hybridrl.data.messages import IMAGE, REASONING, Message, to_chat, tool_call
from hybridrl.rollout import GenerationRequest, GenerationResult, SamplingParams
from hybridrl.rollout.base import TokenWatcher
from hybridrl.rollout.seeds import derive_seed

T = TypeVar("T")


@dataclass(frozen=True)
class Reply:
    """One turn of the policy."""

    text: str  # All that the policy wrote.
    content: str  # The text without the reasoning and the well-formed tool calls.
    reasoning: str  # Empty if the chat template knows no reasoning, since the content then keeps it.
    tool_calls: list[ToolCall]  # Looked for only if tools were offered.
    result: GenerationResult
    prompt_length: int

    def before(self, stops: Sequence[str]) -> str:
        """The content up to the first of these strings, as the clients of an API expect it."""
        return before_stops(self.content, stops)

    @property
    def message(self) -> Message:
        """To append to the conversation."""
        calls = [tool_call(call.name, call.arguments) for call in self.tool_calls if not call.error]
        more = {REASONING: self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.content} | {key: value for key, value in more.items() if value}


def before_stops(text: str, stops: Sequence[str]) -> str:
    return text[: min((text.index(stop) for stop in stops if stop in text), default=None)]


@dataclass(frozen=True)
class _Call:
    """How one reply is to be drawn."""

    params: SamplingParams
    train: bool


@dataclass(frozen=True)
class _Tip:
    """Where a sample's conversation stands."""

    history: list[Any]
    tools: Tools
    reply: Reply
    ids: list[int]
    echoes: list[Any]  # The forms in which an agent may hand the reply back unchanged.
    thoughts: list[str]  # Of each message of the history, and of the reply.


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
        on_text: Callable[[str, str], None] | None = None,
        **options: Any,
    ) -> Reply:
        """If `messages` continue an earlier reply, so does its sample. Any other history begins a new one.

        Args:
            on_text: It is called with the reasoning and the content so far, as they grow, in the rollout's event loop.
            options: As for `generate`.
        """
        history, call = self._history(messages), self._call(**options)
        if tools:
            self._template.replies.require_calls()
        return await self._at_home(self._chat(history, copy.deepcopy(list(tools)) if tools else None, call, on_text))

    async def generate(self, ids: Sequence[int], **options: Any) -> GenerationResult:
        """The same on tokens: `ids` that begin with a whole sample extend it.

        Args:
            options: For this call, `max_tokens`, `stop`, `temperature`, `top_k` and `top_p`. With `train=False` it
                leaves no trace in the episode, except as context where a later call continues it.
        """
        ids, task, call = list(map(int, ids)), self._task, self._call(**options)
        if task and task.images and ids[: len(task.prompt_ids)] != task.prompt_ids:
            raise ConfigError(f"{task.origin}: on a task with images, the tokens must begin with its prompt.")
        return (await self._at_home(self._draw(ids, call)))[0]

    def count_tokens(self, messages: Sequence[Mapping[str, Any]], tools: Tools = None) -> int:
        """Of the prompt that `chat` would give the model. In the rollout's loop."""
        history = self._history(messages)
        return len(self._tokens(history, list(map(_key, history)), tools or None))

    def token_text(self, token: int) -> str:
        return str(self._template.tokenizer.decode([token]))

    def _history(self, messages: Sequence[Any]) -> list[Message]:
        history = to_chat(m.model_dump() if hasattr(m, "model_dump") else copy.deepcopy(dict(m)) for m in messages)
        return [m | {IMAGES: tuple(map(self._image_file, m[IMAGES]))} if m.get(IMAGES) else m for m in history]

    def _call(
        self,
        *,
        max_tokens: int | None = None,
        stop: Sequence[str] = (),
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        train: bool = True,
    ) -> _Call:
        run, given = self._sampling, {"temperature": temperature, "top_k": top_k, "top_p": top_p}
        params = replace(
            run,
            max_new_tokens=min(run.max_new_tokens, max_tokens or run.max_new_tokens),
            stop=(*run.stop, *([stop] if isinstance(stop, str) else stop)),
            **{name: value for name, value in given.items() if value is not None},  # type: ignore[arg-type]
        )
        if not (0 <= params.temperature < math.inf and 0 < params.top_p <= 1 and params.top_k >= -1):
            raise ConfigError(f"A call needs a temperature from 0, a top_p in (0, 1] and a top_k from -1, not {given}.")
        if train and run.temperature and not params.temperature:
            raise ConfigError("A greedy reply has no distribution to train on: pass train=False with temperature=0.")
        # Where the run is greedy, as in validation and for ReMax's baseline, so is all that it would train on.
        return _Call(replace(params, temperature=0.0) if train and not run.temperature else params, train)

    def retract(self, replies: Sequence[Reply]) -> None:
        """Forget replies that never reached the agent, unless it has gone on from them. In the rollout's loop."""
        for reply in replies:
            self._undo.pop(id(reply), lambda: None)()

    def reward(self, value: float) -> None:
        """Add a reward to the last token of the latest reply that is trained on."""
        if not math.isfinite(value) or (value and self._latest is None):
            raise ValueError(f"A turn's reward must be finite and follow a trained reply, but {value} was given.")
        if self._latest:
            self._latest.rewards[-1] += float(value)

    def close(self) -> None:
        """End the calls in flight and refuse others: a thread that was abandoned may go on making them."""
        self._closed = True
        for call in self._calls:
            call.cancel()

    async def _at_home(self, work: Coroutine[Any, Any, T]) -> T:
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self._home))

    async def _chat(
        self, history: list[Message], tools: Tools, call: _Call, on_text: Callable[[str, str], None] | None
    ) -> Reply:
        keys = list(map(_key, history))
        ids, task = self._tokens(history, keys, tools), self._task
        shown = task and task.images and any(IMAGE in m["content"] for m in history if m["role"] == "user")
        if task and shown and ids[: len(task.prompt_ids)] != task.prompt_ids:
            raise ConfigError(f"{task.origin}: a history with images must begin with the task's prompt, unchanged.")
        seen = {sample: sample.images for sample in self.episode.samples}
        replies, how = self._template.replies, {"calls": bool(tools), "thoughts_apart": self._template.reasons}
        watch = (
            self._watcher(ReplyStream(replies, replies.begin(tools, ids, partial=True, **how)), on_text)
            if on_text
            else None
        )
        result, sample, before = await self._draw(ids, call, images_of(history), watch)
        text = replies.text(result.token_ids)
        parsed = replies.read(result.token_ids, tools, ids, result.finish_reason != "stop", **how)
        reply = Reply(text, parsed.text, parsed.reasoning, parsed.tool_calls, result, len(ids))
        stopped = reply.message | {"content": reply.before(call.params.stop)}
        forms = reply.message, stopped, {"role": "assistant", "content": text}
        earlier = self._tips.get(sample)
        thoughts = [*(message.get(REASONING, "") for message in history), reply.reasoning]
        tip = self._tips[sample] = _Tip(keys, tools, reply, sample.ids, list(map(_key, forms)), thoughts)
        if not call.train:
            return reply

        def undo() -> None:
            if self._tips.get(sample) is not tip or sample.ids != tip.ids or sample in self._busy or self._closed:
                return
            sample.cut(*before)
            sample.images = seen.get(sample, ())
            del self._tips[sample]
            self._tips |= {sample: earlier} if earlier else {}
            self.episode.samples[:] = [other for other in self.episode.samples if other.token_ids]
            self.episode.texts.remove(text)
            self.turns, self._latest = self.turns - 1, next(reversed(self.episode.samples), None)

        self._undo[id(reply)] = undo
        self.episode.messages = [*map(_as_logged, history), reply.message]
        return reply

    def _watcher(self, stream: ReplyStream, on_text: Callable[[str, str], None]) -> TokenWatcher:
        def show(tokens: list[int]) -> None:
            stream.add(tokens)
            on_text(stream.reading.reasoning, stream.reading.text)

        return lambda tokens: self._home.call_soon_threadsafe(show, tokens)

    def _tokens(self, history: list[Message], keys: list[Any], tools: Tools) -> list[int]:
        task, template = self._task, self._template
        for tip in sorted(reversed(self._tips.values()), key=lambda tip: -len(tip.history)):
            n = len(tip.history)
            if tip.tools == tools and keys[:n] == tip.history and keys[n:] and keys[n] in tip.echoes:
                if not _same_thoughts(history, tip.thoughts):
                    continue
                if self._config.actor_rollout_ref.rollout.multi_turn.use_inference_chat_template:
                    history = [*history[:n], self._as_shown(tip.reply, history[n]), *history[n + 1 :]]
                    if template.rewrites(history, n, tools):
                        return template.encode(template.render(history, tools))
                return template.follow(tip.ids, history[n], history[n + 1 :], tools)
        if task and history == task.raw_prompt and tools == task.tools:
            return list(task.prompt_ids)  # As the data set measured, and perhaps cut, them.
        return template.encode(template.render(history, tools))

    def _as_shown(self, reply: Reply, echo: Message) -> Message:
        """With the reasoning that an agent may have dropped, and as text if the template shows no calls."""
        if reply.tool_calls and not self._template.shows_calls:
            return {"role": "assistant", "content": reply.text}
        return reply.message | {key: echo[key] for key in ("tool_calls",) if key in echo}  # With the agent's ids.

    async def _draw(
        self, ids: list[int], call: _Call, images: tuple[bytes, ...] | None = None, watch: TokenWatcher | None = None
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
        sample = max(begun, key=lambda s: len(s.ids), default=None)
        images = (sample.images if sample else own) if images is None else (*own, *images)
        temperature = call.params.temperature or 1.0
        if not (sample and call.train and sample.temperature == temperature):
            # What does not fit into the prompt's column goes into the response's, as tokens that are not trained on.
            sample = Sample(ids[: data.max_prompt_length], temperature=temperature)
        room = len(sample.prompt_ids) + data.max_response_length - len(ids)
        if len(images) > MAX_IMAGES:
            self._end(f"the {MAX_IMAGES} images that a sequence may have", call)
        if room < 1:
            self._end("data.max_response_length", call)
        if call.train and self.turns == rollout.multi_turn.max_assistant_turns:
            self._end("rollout.multi_turn.max_assistant_turns", call)
        params = replace(call.params, max_new_tokens=min(room, call.params.max_new_tokens))
        seed = int(derive_seed(self.seed, self._draws)[0]) if self._draws else self.seed
        self.turns, self._draws = self.turns + call.train, self._draws + 1
        self._busy.add(sample)
        routing = call.train and self._config.actor_rollout_ref.actor.router_replay.mode == "R3"
        request = GenerationRequest(ids, params, seed, with_routing=routing, images=images, on_tokens=watch)
        self._calls.add(drawing := asyncio.ensure_future(self._generate(request)))
        try:
            result = await drawing
        except asyncio.CancelledError:
            self.turns -= call.train
            raise
        finally:
            self._calls.discard(drawing)
            self._busy.discard(sample)
        if result.finish_reason == "abort":
            raise RuntimeError("The rollout aborted a request of this episode.")
        before = len(sample.token_ids), sample.finish_reason
        sample.extend(ids[len(sample.ids) :], result)
        sample.images = images
        if call.train:
            # In the order of their last tokens, so that the outcome's reward follows all that led to it.
            self.episode.samples[:] = [*(other for other in self.episode.samples if other is not sample), sample]
            self._latest = sample
            self.episode.texts.append(self._template.replies.text(result.token_ids))
        return result, sample, before

    def _end(self, limit: str, call: _Call) -> NoReturn:
        self.episode.truncated |= call.train
        raise EpisodeOver(f"{EpisodeOver.REACHED} {limit}.")

    def _image_file(self, image: Any) -> bytes:
        """Every turn brings the whole history again, and decoding an image takes long."""
        if not (isinstance(image, bytes) and image in self._usable_images):
            self._usable_images.add(image := image_file(image))
        return image


def _same_thoughts(history: list[Message], thoughts: list[str]) -> bool:
    """Most agents drop a reply's reasoning. Where they keep it, it tells equal answers apart."""
    pairs = ((message.get(REASONING, ""), thought) for message, thought in zip(history, thoughts, strict=False))
    return all(given.split() == known.split() for given, known in pairs if given and known)


def _as_logged(message: Message) -> Message:
    rest = {key: value for key, value in message.items() if key != IMAGES}
    return rest | {"content": IMAGE * len(message.get(IMAGES) or ()) + message["content"]}


def _key(message: Message) -> Any:
    """What must be the same for a message to count as unchanged."""
    calls = [(call["function"]["name"], call["function"].get("arguments")) for call in message.get("tool_calls") or ()]
    return message["role"], message["content"].strip(), calls, message.get(IMAGES) or ()
