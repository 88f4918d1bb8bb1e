"""What a user of verl brings: launches, and code in which only the imports change."""

import importlib.util
import json
import re
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForSequenceClassification

from hybridrl import DataProto
from hybridrl.algorithms import ADV_ESTIMATORS
from hybridrl.config import ConfigError, load_config
from hybridrl.protocol import pad_dataproto_to_divisor, unpad_dataproto
from hybridrl.trainer import PPOTrainer
from tests.runs import Recording, Run, train
from tests.tiny import tiny_model, tiny_tokenizer

CALL = '<tool_call>{"name": "count", "arguments": {"by": 2}}</tool_call>'
PHRASES = [f" #### {i % 2} q{i} " for i in range(100)]


@pytest.fixture(scope="module")
def launches(shared):
    return [json.loads(line) for line in (shared / "reference" / "launches.jsonl").read_text().splitlines()]


def model_that_says(folder, phrases):
    """Each phrase is one token, so that a random model often says one."""
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(phrases)
    model = tiny_model(vocab_size=len(tokenizer))
    model.config.num_labels = 1
    scorer = AutoModelForSequenceClassification.from_config(model.config)
    for name, each in (("policy", model), ("scorer", scorer)):
        each.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
    return folder


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    folder = model_that_says(tmp_path_factory.mktemp("verl"), PHRASES)
    rows = [
        {
            "data_source": "openai/gsm8k",
            "prompt": [{"role": "user", "content": f"Is {i} odd?"}],
            "ability": "math",
            "reward_model": {"style": "rule", "ground_truth": str(i % 2)},
            "extra_info": {"split": "train", "index": i},
        }
        for i in range(8)
    ]
    pq.write_table(pa.Table.from_pylist(rows), folder / "rows.parquet")
    return folder


@pytest.mark.slow
def test_the_launches_load_or_are_refused_with_their_reason(launches):
    refused = {}
    for number, launch in enumerate(launches):
        try:
            load_config(launch)
        except ConfigError as error:
            refused[number] = str(error)
    assert list(refused) == [4, 14], refused
    assert "mtp.enable=True is refused" in refused[4]
    assert "learns nothing from actor_rollout_ref.rollout.n=1" in refused[14]


def scaled_down(launch, small):
    """Only the model, the data, the sizes and the hardware."""
    always = f"""
        actor_rollout_ref.model.path={small}/policy data.train_files={small}/rows.parquet
        data.val_files={small}/rows.parquet
        data.train_batch_size=8 data.max_prompt_length=48 data.max_response_length=8 trainer.total_training_steps=2
        actor_rollout_ref.actor.ppo_mini_batch_size=4 actor_rollout_ref.rollout.name=native reward.num_workers=1
        trainer.n_gpus_per_node=1 trainer.nnodes=1 trainer.device=cpu trainer.launcher=inline
    """.split()
    where_set = {
        r"critic\.model\.path": small / "policy",
        r"reward_model\.model\.path": small / "scorer",
        r".+\.ulysses_sequence_parallel_size|.+\.fsdp_size": 1,
        r".+\.max_resp_len": 8,
        r".+\.overlong_buffer_cfg\.len": 4,
    }
    names = [word.partition("=")[0] for word in launch]
    return always + [f"{name}={v}" for name in names for key, v in where_set.items() if re.fullmatch(key, name)]


# Each with a metric that shows its own part at work.
TRAINED = {
    "PF-PPO": (34, "critic/vf_loss"),
    "GMPO with the overlong penalty": (23, "critic/overlong_penalty/mean"),
    "GRPO": (2, "actor/kl_loss"),
    "LoRA": (6, "actor/entropy_loss"),
    "ReMax": (5, "actor/reward_kl_penalty"),
    "the optimal token baseline": (19, "actor/pg_loss"),
    "PPO with a reward model": (33, "critic/vf_loss"),
    "PPO with the reward loop and a profiler": (40, "critic/vf_loss"),
    "REINFORCE++": (42, "actor/reward_kl_penalty"),
    "REINFORCE++ with a baseline": (45, "actor/reward_kl_penalty"),
    "CISPO in bfloat16": (44, "actor/kl_loss"),
    "GPG": (51, "actor/pg_loss"),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (i > 1)) for i, name in enumerate(TRAINED)]
)
def test_a_launch_trains(launches, small, tmp_path, monkeypatch, name):
    number, metric = TRAINED[name]
    for tracker in ("wandb", "tensorboard"):
        if tracker in str(launches[number]) and not importlib.util.find_spec(tracker):
            pytest.skip(f"this launch logs to {tracker}")
    monkeypatch.setenv("WANDB_MODE", "disabled")
    monkeypatch.chdir(tmp_path)
    config = load_config([*launches[number], *scaled_down(launches[number], small)])
    PPOTrainer(config).fit()
    Path(config.trainer.default_local_dir).rename("run")
    run = Run(tmp_path)
    assert len(run.series(metric)) == 2 and any(run.series(metric))
    assert min(run.series("actor/grad_norm")) > 0 and any(run.series("critic/score/mean"))
    if config.actor_rollout_ref.model.uses_lora:
        adapter = load_file(run.model().with_name("lora_adapter") / "adapter_model.safetensors")
        assert all(weight.any() for weight in adapter.values())
    else:
        assert all(change.any() for key, change in run.change(small / "policy").items() if "proj" in key)


REWARD = """
from verl.utils.reward_score import default_compute_score

def compute_score(data_source, solution_str, ground_truth, extra_info=None, bonus=0.0, **kwargs):
    right = default_compute_score("openai/gsm8k", "#### 3", "3", extra_info)
    return {"score": right + bonus * sum(extra_info.get("tool_rewards", [])), "pred": solution_str}
"""
ESTIMATOR = """
from collections import defaultdict
import torch
import verl.utils.torch_functional as verl_F
from verl.trainer.config import AlgoConfig
from verl.trainer.ppo.core_algos import register_adv_est

@register_adv_est("over_worst")
def over_worst(token_level_rewards, response_mask, index, config: AlgoConfig | None = None, **kwargs):
    scores, groups = verl_F.masked_sum(token_level_rewards, response_mask, axis=-1), defaultdict(list)
    for i in range(len(scores)):
        groups[index[i]].append(scores[i])
    leads = torch.stack([scores[i] - min(groups[index[i]]) for i in range(len(scores))])
    advantages = (leads * config.get("stretch", 1) + config.shift).unsqueeze(-1) * response_mask
    return advantages, advantages
"""
TOOL = """
from uuid import uuid4
from verl.tools.base_tool import BaseTool
from verl.tools.schemas import OpenAIFunctionToolSchema, ToolResponse
from verl.utils.rollout_trace import rollout_trace_op

class Counter(BaseTool):
    def __init__(self, config: dict, tool_schema: OpenAIFunctionToolSchema):
        super().__init__(config, tool_schema)
        self._counts = {}

    async def create(self, instance_id=None, **kwargs):
        instance_id = instance_id or str(uuid4())
        self._counts[instance_id] = self.config["start"]
        return instance_id, ToolResponse()

    @rollout_trace_op
    async def execute(self, instance_id, parameters, **kwargs):
        self._counts[instance_id] += parameters["by"]
        return ToolResponse(text=str(self._counts[instance_id])), await self.calc_reward(instance_id), {}

    async def calc_reward(self, instance_id, **kwargs):
        return self._counts[instance_id] / 12

    async def release(self, instance_id, **kwargs):
        del self._counts[instance_id]
"""
TOOLS = """
tools:
  - class_name: verl_counter.Counter
    config: {type: native, start: 10}
    tool_schema:
      type: function
      function: {name: count, description: Count., parameters: {type: object, properties: {by: {type: integer}}}}
"""


def ported(source):
    """With the imports that docs/migration.md gives."""
    page = (Path(__file__).parents[2] / "docs" / "migration.md").read_text()
    for theirs, ours in re.findall(r"^\| `(verl\.[\w.]+)`: .+ \| `(.+)` \|$", page, re.MULTILINE):
        source = source.replace(f" {theirs} ", f" {ours} ")
    return source


def test_code_written_for_verl_trains_with_only_its_imports_changed(tmp_path, monkeypatch):
    model = model_that_says(tmp_path, [f"{CALL}{i}" for i in range(100)]) / "policy"
    for name, text in {"verl_estimator.py": ESTIMATOR, "verl_counter.py": TOOL, "tools.yaml": TOOLS}.items():
        (tmp_path / name).write_text(ported(text))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("HYBRIDRL_USE_EXTERNAL_MODULES", "verl_estimator")
    template = "{{ tools | default([]) | tojson }}{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}"
    settings = f"""
        algorithm.adv_estimator=over_worst +algorithm.stretch=4 ++algorithm.shift=0.25 trainer.total_training_steps=1
        +custom_reward_function.reward_kwargs.bonus=0.5 rollout.multi_turn.enable=true data.max_response_length=64
        rollout.multi_turn.format=hermes
        rollout.multi_turn.tool_config_path={tmp_path}/tools.yaml rollout.multi_turn.max_assistant_turns=2
        rollout.stop=['</tool_call>'] data.max_prompt_length=256
    """.split()
    settings.append(f"model.custom_chat_template={template}")
    try:
        train(tmp_path / "job", model, *settings, trainer=Recording, reward=ported(REWARD))
    finally:
        ADV_ESTIMATORS.unregister("over_worst")
    batch = Recording.seen
    called = torch.tensor(
        [{"role": "tool", "content": "12", "name": "count"} in list(chat) for chat in batch["messages"]]
    )
    scores = batch.row_sums("token_level_scores")
    assert 0 < called.sum() < len(batch) and scores.tolist() == (1 + 0.5 * called).tolist()
    worst = torch.stack([scores[torch.from_numpy(batch["uid"] == uid)].min() for uid in batch["uid"]])
    assert batch["advantages"][:, 0].tolist() == (4 * (scores - worst) + 0.25).tolist()


@pytest.mark.parametrize(("divisor", "rows"), [(3, [0, 1, 2]), (8, [0, 1, 2, 0, 1, 2, 0, 1])])
def test_a_batch_is_padded_with_its_first_rows(divisor, rows):
    padded, extra = pad_dataproto_to_divisor(DataProto.from_dict({"x": torch.arange(3)}), divisor)
    assert padded["x"].tolist() == rows and unpad_dataproto(padded, extra)["x"].tolist() == [0, 1, 2]


def test_gdpo_reads_the_parts_that_the_reward_function_returns(tmp_path, tiny):
    reward = "def compute_score(solution_str): return {'score': 1, 'odd': sum(map(ord, solution_str)) % 2}"
    keys = ["algorithm.adv_estimator=gdpo", "+algorithm.gdpo_reward_keys=[odd]", "trainer.total_training_steps=1"]
    train(tmp_path, tiny(), *keys, trainer=Recording, reward=reward)
    advantages = Recording.seen["advantages"][:, 0]
    odd = torch.tensor([parts["odd"] == 1 for parts in Recording.seen["reward_parts"]])
    assert odd[advantages.argmax()] and not odd[advantages.argmin()] and advantages.max() > 0
