"""Whole runs with a model that writes its template's own format, through the tool loop and the official clients."""

import pytest

from hybridrl.errors import ConfigError
from tests.agent.caller import Agents
from tests.agent.taught import TOOLS, assert_whole_episodes, save_taught
from tests.agent.templates import FOLDER, needs_trl
from tests.agent.test_tool_loop import assert_log_probs_are_the_models
from tests.tiny import tiny_tokenizer

pytestmark = [needs_trl, pytest.mark.xdist_group("taught")]
FORMATS = "qwen3_5_think", "glm4_7", "gptoss", "gemma4_v5"
ROWS = [{"prompt": "@"}] * 2


@pytest.fixture(scope="module")
def taught(tmp_path_factory):
    return save_taught(tmp_path_factory.mktemp("taught"), {n: (FOLDER / f"{n}.jinja").read_text() for n in FORMATS})


@pytest.fixture
def agents(tmp_path, taught):
    return Agents(tmp_path, taught)


@pytest.mark.parametrize("template", FORMATS)
def test_a_model_completes_tool_episodes_in_its_own_format(agents, template):
    metrics = agents.train(*agents.with_functions(), "data.max_prompt_length=256", template=template, rows=ROWS)
    assert_whole_episodes(agents, metrics)
    assert_log_probs_are_the_models(agents)


def test_a_run_that_could_call_no_tool_is_refused_before_it_starts(agents):
    with pytest.raises(ConfigError, match=r"format=hermes does not read\. Unset it, and the format is glm"):
        agents.train(*agents.with_functions(), "rollout.multi_turn.format=hermes", template="glm4_7")
    tiny_tokenizer().save_pretrained(agents.folder / "plain")
    with pytest.raises(ConfigError, match=r"does not show tool calls.*format=hermes"):
        agents.train(*agents.with_functions(), template=agents.folder / "plain")


LOOP = f"""
class Mine(Workflow):
    def __init__(self, context, stream):
        super().__init__(context)
        self.stream = stream

    def run(self, task):
        assert agent(*self.endpoint, self.stream).startswith("#")

import json
TOOL = {TOOLS[0]["function"]}
"""
ANTHROPIC = """
import anthropic

def agent(base_url, api_key, model, stream):
    client = anthropic.Anthropic(base_url=base_url, api_key=api_key)
    tools = [{"name": "double", "description": TOOL["description"], "input_schema": TOOL["parameters"]}]
    messages = [{"role": "user", "content": "@"}]
    while True:
        if stream:
            with client.messages.stream(model=model, max_tokens=99, tools=tools, messages=messages) as events:
                reply = events.get_final_message()
        else:
            reply = client.messages.create(model=model, max_tokens=99, tools=tools, messages=messages)
        thought, last = reply.content
        assert thought.thinking in "?!"
        if reply.stop_reason != "tool_use":
            return last.text
        result = {"type": "tool_result", "tool_use_id": last.id, "content": str(2 * last.input["x"])}
        messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": [result]}]
"""
RESPONSES = """
import openai

def agent(base_url, api_key, model, stream):
    client = openai.OpenAI(base_url=base_url, api_key=api_key)
    tools, items, more = [{"type": "function", **TOOL}], [{"role": "user", "content": "@"}], {}
    while True:
        if stream:
            with client.responses.stream(model=model, tools=tools, input=items, store=False) as events:
                reply = events.get_final_response()
        else:
            reply = client.responses.create(model=model, tools=tools, input=items, **more)
        thought, last = reply.output
        assert thought.content[0].text in "?!"
        if last.type != "function_call":
            return reply.output_text
        output = str(2 * json.loads(last.arguments)["x"])
        result = {"type": "function_call_output", "call_id": last.call_id, "output": output}
        items, more = [*items, *reply.output, result] if stream else [result], {"previous_response_id": reply.id}
"""


@pytest.mark.parametrize(("stream", "template"), [(False, "gptoss"), (True, "qwen3_5_think")])
@pytest.mark.parametrize("agent", [ANTHROPIC, RESPONSES], ids=["anthropic", "responses"])
def test_an_agent_on_an_official_client_is_trained_on_exactly_the_sampled_tokens(agents, agent, stream, template):
    room = "data.max_prompt_length=256"
    agents.train(*agents.with_functions(), room, template=template, rows=ROWS)
    expected = agents.batch
    settings = *agents.with_loop(LOOP + agent), f"rollout.agent.loop_args.mine.stream={stream}"
    metrics = agents.train(*settings, room, "rollout.agent.max_retries=0", template=template, rows=ROWS)
    for column in ("prompts", "responses", "response_mask"):
        assert agents.batch[column].equal(expected[column])
    assert_log_probs_are_the_models(agents)
    assert metrics["actor/grad_norm"] > 0
