"""The three APIs, as the official clients see them, over a policy whose replies are scripted."""

import asyncio
import contextlib
import math

import aiohttp
import anthropic
import openai
import pytest

from hybridrl.agent import EpisodeOver, Policy
from hybridrl.agent.endpoint import Conversation, Endpoint
from hybridrl.agent.template import Template
from hybridrl.config import Config, ConfigError
from hybridrl.rollout import GenerationResult, SamplingParams
from tests.agent.taught import FUNCTIONS
from tests.agent.templates import add_tags
from tests.tiny import tiny_tokenizer

HI = [{"role": "user", "content": "Hi"}]
THOUGHTFUL = "<think>Hm é</think>Hello 😀 there. STOP now<|im_end|>"
CALL = "Wait.<tool_call>\n<function=patch>\n<parameter=input>\n  a\n</parameter>\n</function>\n</tool_call><|im_end|>"
TOKENIZER = tiny_tokenizer(FUNCTIONS)
add_tags(TOKENIZER, FUNCTIONS)


class Script:
    """A watched reply stops halfway until `go_on` is set."""

    def __init__(self, *texts):
        self.texts, self.requests, self.go_on = texts, [], asyncio.Event()
        config = Config()
        config.data.max_prompt_length = config.data.max_response_length = 400
        self.policy = Policy(config, Template(TOKENIZER, {}), self.generate, SamplingParams(400, 0.7), 0)

    async def generate(self, request):
        whole = TOKENIZER.encode(self.texts[min(len(self.requests), len(self.texts) - 1)])
        self.requests.append(request)
        ids = whole[: request.params.max_new_tokens]
        for i, token in enumerate(ids if request.on_tokens else ()):
            request.on_tokens([token])
            await (self.go_on.wait() if i == len(ids) // 2 else asyncio.sleep(0))
        return GenerationResult(ids, [-0.5] * len(ids), [0] * len(ids), "stop" if ids == whole else "length")

    def prompt(self, number=-1):
        return TOKENIZER.decode(self.requests[number].prompt_ids)

    def trained(self):
        samples = self.policy.episode.samples
        return [TOKENIZER.decode([t for t, own in zip(s.token_ids, s.mask, strict=True) if own]) for s in samples]


@contextlib.asynccontextmanager
async def served(*texts):
    script, endpoint = Script(*texts), Endpoint("127.0.0.1", 8)
    await endpoint.start()
    conversation = Conversation(script.policy)
    script.access = endpoint.admit(lambda: conversation)
    where = {"base_url": script.access.base_url, "api_key": script.access.api_key, "max_retries": 0, "timeout": 60}
    try:
        async with openai.AsyncOpenAI(**where) as script.openai, anthropic.AsyncAnthropic(**where) as script.anthropic:
            yield script
    finally:
        await endpoint.close()


def in_a_loop(test):
    def run():
        asyncio.run(test())

    return run


async def streamed(script, api, **more):
    """Pieces of reasoning and of text."""
    if api == "chat":
        async for chunk in await script.openai.chat.completions.create(model="", messages=HI, stream=True, **more):
            delta = chunk.choices[0].delta
            yield getattr(delta, "reasoning_content", ""), delta.content or ""
    elif api == "messages":
        async for event in await script.anthropic.messages.create(
            model="", max_tokens=99, messages=HI, stream=True, **more
        ):
            if event.type == "content_block_delta":
                yield getattr(event.delta, "thinking", ""), getattr(event.delta, "text", "")
    else:
        async for event in await script.openai.responses.create(model="", input="Hi", stream=True):
            if event.type.endswith("text.delta"):
                yield (event.delta, "") if "reasoning" in event.type else ("", event.delta)


@pytest.mark.parametrize(
    ("api", "more", "text"),
    [
        ("chat", {"stop": " STOP"}, "Hello 😀 there."),
        ("messages", {"stop_sequences": [" STOP"]}, "Hello 😀 there."),
        ("responses", {}, "Hello 😀 there. STOP now"),
    ],
)
def test_a_stream_begins_before_the_reply_ends_and_one_that_is_left_is_not_trained_on(api, more, text):
    async def play():
        async with served(THOUGHTFUL) as script:
            pieces = []
            async for piece in streamed(script, api, **more):
                pieces.append(piece)
                script.go_on.set() if piece[1] else None
            assert tuple(map("".join, zip(*pieces, strict=True))) == ("Hm é", text)
            script.go_on.clear()
            async with aiohttp.ClientSession(headers={"x-api-key": script.access.api_key}) as http:
                body = {"messages": HI, "input": "Hi", "stream": True}
                path = "chat/completions" if api == "chat" else api
                assert await (await http.post(f"{script.access.base_url}/{path}", json=body)).content.readline()
            while script.policy.turns > 1:
                await asyncio.sleep(0.01)
            assert script.trained() == [THOUGHTFUL]

    asyncio.run(play())


@in_a_loop
async def test_reasoning_and_log_probs_are_returned_and_an_echo_without_them_goes_on():
    async with served(THOUGHTFUL) as script:
        [choice] = (await script.openai.chat.completions.create(model="", messages=HI, logprobs=True)).choices
        assert (choice.message.reasoning_content, choice.message.content) == ("Hm é", "Hello 😀 there. STOP now")
        assert [entry.logprob for entry in choice.logprobs.content] == [-0.5] * len(TOKENIZER.encode(THOUGHTFUL))
        echo = [*HI, {"role": "assistant", "content": choice.message.content}, *HI]
        reply = await script.openai.responses.create(model="", input=echo, include=["message.output_text.logprobs"])
        assert len(reply.output[1].content[0].logprobs) == reply.usage.output_tokens
        assert script.trained() == [THOUGHTFUL * 2]
        cut = await script.openai.responses.create(model="", input="Hi", max_output_tokens=16)
        assert cut.incomplete_details.reason == "max_output_tokens"
        assert (await script.anthropic.messages.create(model="", max_tokens=3, messages=HI)).stop_reason == "max_tokens"


@in_a_loop
async def test_what_coding_agents_send():
    async with served(CALL, "Done<|im_end|>") as script:
        script.go_on.set()
        tools = [{"type": "custom", "name": "patch"}, {"type": "web_search"}]
        items = [{"role": "developer", "content": [{"type": "input_text", "text": "Rules"}]}, *HI]
        ask = {"model": "", "instructions": "Code.", "tools": tools}
        async with script.openai.responses.stream(input=items, **ask) as events:
            said, patch = (await events.get_final_response()).output
        assert (said.content[0].text, patch.type, patch.input) == ("Wait.", "custom_tool_call", "  a")
        result = {"type": "custom_tool_call_output", "call_id": patch.call_id, "output": "Patched"}
        await script.openai.responses.create(
            input=[*items, {"type": "item_reference", "id": said.id}, patch, result], **ask
        )
        assert script.prompt().startswith("<|im_start|>system\nCode.\n\nRules<|im_end|>") and len(script.trained()) == 1

    async with served(CALL, "Done<|im_end|>") as script:
        tools = [{"name": "patch", "input_schema": {"type": "object"}}, {"type": "web_search_20250305", "name": "web"}]
        messages = [
            {"role": "user", "content": [{"type": "text", "text": "Hi", "cache_control": {"type": "ephemeral"}}]}
        ]
        for checksum in "ab":
            system = [{"type": "text", "text": text} for text in (f"x-anthropic-billing-header: {checksum}", "Code.")]
            ask = {"model": "", "system": system, "tools": tools, "messages": messages}
            count = await script.anthropic.messages.count_tokens(**ask)
            reply = await script.anthropic.messages.create(max_tokens=300, **ask)
            assert count.input_tokens == reply.usage.input_tokens
            result = {"type": "tool_result", "tool_use_id": "call", "content": [{"type": "text", "text": "Patched"}]}
            more = {"role": "user", "content": [result, {"type": "text", "text": "Reminder"}]}
            messages = [*messages, {"role": "assistant", "content": reply.content}, more]
        assert "tool\nPatched<|im_end|>\n<|im_start|>user\nReminder" in script.prompt() and len(script.trained()) == 1


@in_a_loop
async def test_the_untrained_model_follows_a_requests_sampling_and_leaves_no_trace():
    async with served("A<|im_end|>") as script:
        for model in ("untrained", "policy"):
            await script.openai.chat.completions.create(model=model, messages=HI, temperature=0, top_p=0.5)
        assert [(r.params.temperature, r.params.top_p) for r in script.requests] == [(0, 0.5), (0.7, 1)]
        assert script.trained() == ["A<|im_end|>"] and script.policy.turns == 1


@in_a_loop
async def test_an_untrained_reply_is_context_and_another_temperature_is_another_sample():
    script, messages = Script(*(f"{letter}<|im_end|>" for letter in "ABCDE")), list(HI)
    for options in ({"train": False}, {"top_k": 3}, {"train": False, "temperature": 0}, {}, {"temperature": 2}):
        messages += [(await script.policy.chat(messages, **options)).message, *HI]
        script.policy.reward(options.get("train", 1))
    first, second = script.policy.episode.samples
    assert script.trained() == ["B<|im_end|>D<|im_end|>", "E<|im_end|>"] and script.policy.episode.texts == list("BDE")
    assert (first.temperature, second.temperature, script.requests[1].params.top_k) == (0.7, 2, 3)
    assert TOKENIZER.decode(second.ids) + "\n" == TOKENIZER.apply_chat_template(messages[:-1], tokenize=False)
    assert second.ids[: len(first.ids)] == first.ids and sum(first.rewards) == 2
    for options in ({"temperature": 0}, {"temperature": math.nan}, {"top_p": 0}):
        with pytest.raises(ConfigError, match="temperature"):
            await script.policy.chat(HI, **options)


@in_a_loop
async def test_anthropics_tool_runner_gives_one_sample():
    @anthropic.beta_async_tool
    async def patch(input: str) -> str:
        """Apply it."""
        return "Patched"

    async with served(CALL, "Done<|im_end|>") as script:
        await script.anthropic.beta.messages.tool_runner(
            model="p", max_tokens=300, tools=[patch], messages=HI
        ).until_done()
        assert script.trained() == [CALL + "Done<|im_end|>"] and "Patched" in script.prompt()


@in_a_loop
async def test_an_echo_continues_the_reply_whose_reasoning_it_has():
    script = Script(*(f"<think>{thought}</think>Yes<|im_end|>" for thought in ("AAA", "BBB", "CCC")))
    first, _ = [await script.policy.chat(HI) for _ in range(2)]
    await script.policy.chat([*HI, first.message, *HI])
    assert "AAA" in script.prompt() and len(script.trained()) == 2
    await script.policy.chat([*HI, first.message | {"reasoning_content": "Edited"}, *HI])
    assert "Edited" in script.prompt() and len(script.trained()) == 3
    with pytest.raises(EpisodeOver):
        await script.policy.chat(says("a" * 900), train=False)
    assert not script.policy.episode.truncated


def says(content):
    return [{"role": "user", "content": content}]


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("chat/completions", {"messages": HI, "top_logprobs": 2}, "top_logprobs"),
        ("chat/completions", {"messages": says([{"type": "image_url", "image_url": {"url": "/a.png"}}])}, "base64"),
        ("chat/completions", {"messages": [{"role": "assistant", "tool_calls": [{}]}, *HI]}, "needs a 'name'"),
        ("messages", {"messages": HI, "tool_choice": {"type": "any"}}, "tool_choice.type"),
        ("messages", {"messages": [*HI, {"role": "assistant", "content": "A"}]}, "cannot be begun"),
        ("messages", {"messages": says([{"type": "tool_result"}])}, "'tool_use_id' is missing"),
        ("messages", {"messages": says([{"type": "image", "source": {"type": "url"}}])}, "base64"),
        ("messages", {"messages": says("a" * 900), "stream": True}, "has reached data.max_response_length"),
        ("responses", {"input": "Hi", "previous_response_id": "resp_1"}, "nothing is stored as 'resp_1'"),
        ("responses", {"input": "Hi", "text": {"format": {"type": "json_object"}}}, "text.format"),
        ("responses", {"input": "Hi", "tools": [{"type": "local_shell"}]}, "Offer it as a function"),
    ],
)
def test_what_cannot_be_served_is_refused_with_the_reason(path, body, message):
    async def play():
        async with served("A") as script, aiohttp.ClientSession(headers={"x-api-key": script.access.api_key}) as http:
            answer = await http.post(f"{script.access.base_url}/{path}", json=body)
            assert answer.status == 400 and message in (await answer.json())["error"]["message"]
            assert (await http.post(answer.url, json=body, headers={"x-api-key": "guess"})).status == 401

    asyncio.run(play())
