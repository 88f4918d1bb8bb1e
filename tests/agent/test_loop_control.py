"""What a loop can decide beyond its calls: their sampling, a group's rewards; and loops in verl's file."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from hybridrl.errors import ConfigError, HybridRLError
from tests.agent.test_tool_loop import GAP

THREE_WAYS = """
class Mine(Workflow):
    async def run(self, task):
        first = await self.policy.chat(task.raw_prompt, max_tokens=3, train=False, temperature=0)
        messages = [*task.raw_prompt, first.message, {"role": "tool", "content": "4"}]
        messages += [(await self.policy.chat(messages, max_tokens=4)).message, {"role": "tool", "content": "4"}]
        await self.policy.chat(messages, max_tokens=5, temperature=9)
        await self.policy.chat(task.raw_prompt, train=False)
        return self.policy.seed % 7
"""


def test_each_trained_call_is_trained_at_the_temperature_that_sampled_it(agents):
    metrics = agents.train(*agents.with_loop(THREE_WAYS), "data.max_prompt_length=32", rows=[{"prompt": "Say ab"}])
    batch, model = agents.batch, AutoModelForCausalLM.from_pretrained(agents.caller / "model")
    assert batch["temperature"].tolist() == [1, 9] * 3 and metrics[GAP] < 1e-4 and metrics["agent/turns/mean"] == 2
    for row, temperature in enumerate(batch["temperature"]):
        [(given, _), (trained, tokens)] = agents.stretches(row)
        assert (given, trained) == (False, True) and len(tokens) <= 4 + row % 2
        ids = torch.cat([batch["prompts"][row], batch["responses"][row]])[batch["attention_mask"][row].bool()]
        with torch.no_grad():
            expected = (model(ids[None]).logits[0, -len(tokens) - 1 : -1] / temperature).log_softmax(-1)
        sampled = batch["rollout_log_probs"][row][batch["response_mask"][row].bool()]
        torch.testing.assert_close(sampled, expected[range(len(tokens)), tokens], atol=1e-3, rtol=0)


RANKED = """
class Mine(Workflow):
    gives_reward = GIVES

    async def run(self, task):
        reply = await self.policy.chat(task.raw_prompt)
        self.policy.reward(0.25)
        self.episode.extra_info["x"] = int(reply.text.split(": ")[-1][0])

    @classmethod
    async def group_reward(cls, task, outcomes, auxiliary):
        assert all(o.messages[0] == task.raw_prompt[0] and str(o.extra_info["x"]) in o.text for o in outcomes)
        assert [o.reward for o in outcomes] == [None if GIVES else 100] * 3
        if task.index == FAILING:
            return [1.0]
        return [sum(o.extra_info["x"] > other.extra_info["x"] for other in outcomes) for o in outcomes]
"""


@pytest.mark.parametrize("gives", [False, True])
def test_a_groups_reward_sees_all_its_episodes(agents, gives):
    def train(failing, *settings):
        source = RANKED.replace("GIVES", str(gives)).replace("FAILING", str(failing))
        return agents.train(*agents.with_loop(source), *settings, reward="def compute_score(): return 100")

    metrics, batch = train(1, "reward.on_failure=skip"), agents.batch
    assert batch["index"].tolist() == [0] * 3 + [2] * 3 and metrics["reward/failed"] == 3
    digits = torch.tensor([info["x"] for info in batch["extra_info"]]).view(2, 3)
    wins = (digits[:, :, None] > digits[:, None]).sum(-1).flatten()
    assert batch.row_sums("token_level_scores").tolist() == (wins + 0.25).tolist() and wins.any()
    with pytest.raises(HybridRLError, match=r"(?s)Mine.group_reward failed on .*row 2.*for each of 3 episodes"):
        train(1)


LISTED = """
from hybridrl.agent import AgentLoop

class Short(AgentLoop):
    def __init__(self, context, length, reward):
        super().__init__(context)
        self.length, self.reward = length, reward

    async def run(self, task):
        await self.policy.chat(task.raw_prompt, max_tokens=self.length)
        return self.reward

class AsInVerl(AgentLoop):
    async def run(self, sampling_params, **kwargs):
        return kwargs["raw_prompt"]
"""


def listing(agents, text):
    agents.file("listed_loops.py", LISTED)
    agents.file("from_verl.py", "from verl.experimental.agent_loop import AgentLoopBase")
    return f"rollout.agent.agent_loop_config_path={agents.file('loops.yaml', text)}"


def test_verls_file_names_loops_and_their_arguments(agents):
    file = listing(agents, "- {name: short, _target_: listed_loops.Short, length: 2, reward: 1}")
    agents.train(file, "rollout.agent.loop_args.short.reward=3", rows=[{"prompt": "Say", "agent_name": "short"}])
    assert agents.batch["response_length"].tolist() == [2] * 3
    assert agents.batch.row_sums("token_level_scores").tolist() == [3] * 3


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("- {name: a, _target_: listed_loops.AsInVerl}", r"(?s)loop a is no AgentLoop with.*self\.policy\.generate"),
        ("- {name: a, _target_: from_verl.Loop}", r"(?s)loop 1: importing.*To port a loop from verl"),
        ("- {name: a, _target_: listed_loops.Short, lenght: 2}", "the loop a: .*'lenght'. It takes: length, reward"),
        ("- {name: a}", "loop 1 needs a name and a _target_"),
        ("a: b", "loops.yaml must hold a list"),
    ],
)
def test_a_loop_that_cannot_run_is_told_what_to_change(agents, text, message):
    with pytest.raises(ConfigError, match=message):
        agents.train(listing(agents, text), "rollout.agent.default_agent_loop=a")
