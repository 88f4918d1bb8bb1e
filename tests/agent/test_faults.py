"""Tools that are broken, calls that are repeated, and requests that are malformed."""

import asyncio
import contextlib
import io
import json
import re
from pathlib import Path

import aiohttp
import pytest

from hybridrl.agent.endpoint import Conversation, Endpoint
from hybridrl.agent.policy import Policy
from hybridrl.agent.template import Template
from hybridrl.config import Config, ConfigError
from hybridrl.errors import HybridRLError
from hybridrl.rollout import GenerationResult, SamplingParams
from tests.runs import Run
from tests.tiny import tiny_tokenizer

HI = [{"role": "user", "content": "Hi"}]


def test_a_tool_that_always_fails_stops_the_run_after_a_save(agents):
    broken = agents.with_functions('def double(x: int):\n    """Doubles."""\n    raise OSError("The index is gone.")')
    with pytest.raises(HybridRLError, match=r"calls of the tool double have all failed.*OSError: The index is gone"):
        agents.train(*broken, "trainer.total_training_steps=9", "trainer.max_idle_steps=3")
    assert Run(agents.folder / "1").model().parts[-3] == "global_step_2"


def test_tools_that_no_row_would_use_are_refused(agents):
    with pytest.raises(ConfigError, match="function_tool_path is set, but no row has an agent"):
        agents.train(agents.with_functions()[1])


@contextlib.asynccontextmanager
async def served(delays=()):
    """The policy's n-th reply is the token 40 + n."""
    asked = []

    async def generate(request):
        asked.append(request)
        token = 40 + len(asked)
        await asyncio.sleep(dict(enumerate(delays, 41)).get(token, 0))
        return GenerationResult([token], [0.0], [0], "stop")

    policy = Policy(Config(), Template(tiny_tokenizer(), {}, 1024), generate, SamplingParams(8, 1.0), 0)
    endpoint = Endpoint("127.0.0.1", 8)
    await endpoint.start()
    try:
        conversation = Conversation(policy)
        yield policy, endpoint.admit(lambda: conversation)
    finally:
        await endpoint.close()


def trained(policy):
    return [[t for t, own in zip(s.token_ids, s.mask, strict=True) if own] for s in policy.episode.samples]


def test_a_reply_whose_call_timed_out_is_not_trained_on():
    openai = pytest.importorskip("openai")

    async def play():
        async with (
            served(delays=[1.5]) as (policy, access),
            openai.AsyncOpenAI(base_url=access.base_url, api_key=access.api_key, timeout=1) as client,
        ):
            await client.chat.completions.create(model="policy", messages=HI)
            await asyncio.sleep(0.5)
            assert trained(policy) == [[42]] and policy.turns == 1

    asyncio.run(play())


def test_nor_is_one_that_was_lost_on_its_way():
    async def play():
        async with served() as (policy, access), aiohttp.ClientSession() as http:

            async def ask(messages, tries):
                headers = {"Authorization": f"Bearer {access.api_key}", "x-stainless-retry-count": str(tries)}
                answer = await http.post(
                    f"{access.base_url}/chat/completions", json={"messages": messages}, headers=headers
                )
                return (await answer.json())["choices"][0]["message"]

            await ask(HI, 0)
            history = [*HI, await ask(HI, 1), *HI]
            await ask(history, 0)
            await ask(history, 1)
            assert trained(policy) == [[42, 44]] and policy.turns == len(policy.episode.texts) == 2

    asyncio.run(play())


def test_a_huge_or_corrupt_request_gets_one_line(caplog, monkeypatch):
    sizes, call = [], type(tiny_tokenizer()).__call__
    monkeypatch.setattr(
        type(tiny_tokenizer()), "__call__", lambda s, text, **k: sizes.append(len(text)) or call(s, text, **k)
    )
    bodies = [
        (json.dumps({"messages": [{"role": "user", "content": "a b " * 1_700_000}]}), {}, "max_response_length"),
        (json.dumps({"messages": HI * 20_000}), {}, "at most 10000 items"),
        ("not gzip", {"Content-Encoding": "gzip"}, "corrupt|gzip"),
        ('{"messages": [', {}, "Invalid JSON"),
    ]

    async def play():
        async with served() as (_, access):
            for body, more, message in bodies:
                headers = {"Authorization": f"Bearer {access.api_key}", **more}
                async with aiohttp.request(
                    "POST", f"{access.base_url}/chat/completions", data=io.BytesIO(body.encode()), headers=headers
                ) as answer:
                    assert answer.status == 400 and re.search(message, await answer.text())

    asyncio.run(play())
    # Not `asyncio`'s records, which also come from whatever the garbage collector finds of other tests.
    logged = [record for record in caplog.records if record.name.startswith(("aiohttp", "hybridrl"))]
    assert max(sizes) < 10_000 and not any(record.exc_info for record in logged)


def test_an_edited_tool_is_a_change_of_the_run(agents):
    settings = agents.with_functions('def double(x: int):\n    """Doubles."""\n    return 2 * x')
    agents.train(*settings)
    file = Path(settings[1].partition("=")[2])
    file.write_text(file.read_text().replace("2 * x", "3 * x"))
    with pytest.raises(ConfigError, match="nothing would be trained with these changes: the tools' code"):
        agents.train(*settings, f"trainer.default_local_dir={agents.run.path}")
