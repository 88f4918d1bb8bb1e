"""What makes two runs the same: which settings matter for what, and digests of the user's code.

A checkpoint, a shared buffer and a file of responses each record an identity, a dictionary of plain values, and are
reused only while `differing` finds nothing.
"""

import functools
import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from hybridrl.algorithms import ADV_ESTIMATORS, POLICY_LOSSES
from hybridrl.config import Config
from hybridrl.config.fields import keys_of, nest, values_of
from hybridrl.config.sections.entries import auxiliary_models
from hybridrl.config.sharing import comparable
from hybridrl.reward import REWARD_MANAGERS
from hybridrl.reward.functions import REWARD_FUNCTIONS
from hybridrl.reward.in_process import RewardFunctions
from hybridrl.runtime.redaction import HIDDEN
from hybridrl.runtime.source_code import as_defined, code_digest, read_sources, sources_of

REWARD, ALGORITHM, TUNED, HARMLESS = "reward", "algorithm", "tuned", "harmless"
_TOOLS = "the tools' code"  # It counts as a tuned setting, so that a broken tool can be fixed.

# Any other key is tuned: it may change, and the step is marked. Files and models are known by content, so may move.
_KINDS = {
    REWARD: r"reward\.(custom_reward_function\.(name|reward_kwargs\..+)|reward_manager\..+|rule_weight"
    r"|reward_model\.(enable|weight|label)|judge\.(prompt|pattern|max_score|served_model|auxiliary)"
    r"|sandbox_fusion\.max_tests)|actor_rollout_ref\.rollout\.(multi_turn\.tool_reward_weight"
    r"|agent\.(default_agent_loop|loop_args\.(?!(openenv|verifiers)\.(python|max_concurrent)$).+))",
    ALGORITHM: r"algorithm\.(adv_estimator|norm_adv_by_std_in_grpo|use_kl_in_reward|kl_penalty|overlong_buffer\.enable)"
    r"|actor_rollout_ref\.actor\.(policy_loss\.loss_mode|loss_agg_mode|use_kl_loss|kl_loss_type)"
    r"|(sft|dpo|warmup)\.(loss_type|loss_agg_mode)"
    r"|distillation\.(enabled|distillation_loss\.(loss_mode|use_task_rewards|use_policy_gradient))",
    HARMLESS: r"trainer\.(logger.*|log_val_generations|report_groups|\w+_dir|\w+_name|ray_address|env_vars\..+"
    r"|\w+_timeout|max_restarts|max_idle_steps|save_\w+|max_actor_ckpt_to_keep|push_to_hub|hub_private|best_\w+"
    r"|profile_\w+|timeline_file|device.*|peak_tflops|val_only|launcher|nnodes|n_gpus_per_node)"
    r"|(actor_rollout_ref|critic|reward\.reward_model)\.(ref\.)?model\.(lora_adapter_)?path|buffer\.(url|path)"
    r"|distillation\.(nnodes|n_gpus_per_node|teacher_models\..+\.(model_path|url))"
    r"|data\.custom_cls\.path|reward\.(custom_reward_function\.path|sandbox_fusion\.url)"
    r"|actor_rollout_ref\.rollout\.(urls|agent\.\w*path|multi_turn\.(\w+_path|format))"
    r"|.*(train_files|num_workers|gpu_memory_utilization|checkpoint\.\w+)",
}
# The settings under which experience means the same to a trainer and its explorers.
EXPERIENCE = (
    r"data\.(train_batch_size|max_(prompt|response)_length)|algorithm\.adv_estimator|trainer\.(seed|explorers)"
    r"|actor_rollout_ref\.(model\.lora_rank|rollout\.(name|quantization|n|temperature)|actor\.router_replay\.mode)"
)
# Those that decide what is sampled. Those that only change the rounding are left out.
SAMPLING = (
    r"trainer\.seed|data\.max_response_length|actor_rollout_ref\.rollout\.(n|temperature|top_[kp]|stop(_token_ids)?"
    r"|ignore_eos|task_sets|quantization|agent\.default_agent_loop|multi_turn\.(enable|max_\w+))"
)
# All that has a part in generating and scoring.
COLLECTION = r"(data|reward|actor_rollout_ref\.(model|rollout))\..+"


def settings_in(config: Config, scope: str) -> dict[str, Any]:
    return {key: value for key, value in values_of(config).items() if re.fullmatch(scope, key)}


def differing(then: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """The keys whose values differ. NaN equals itself here."""
    return [
        key for key in {**then, **now} if then.get(key) != now.get(key) and repr(then.get(key)) != repr(now.get(key))
    ]


def digest(value: Any) -> str:
    """For an identity that is too large to record, or may hold secrets."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]


class Change(NamedTuple):
    key: str
    then: Any
    now: Any

    @property
    def kind(self) -> str:
        return kind_of(self.key)

    def __str__(self) -> str:
        then, now = ("unset" if value is None else value for value in (self.then, self.now))
        return f"{self.key}: {then} -> {now}"


def kind_of(key: str) -> str:
    return next((kind for kind, pattern in _KINDS.items() if re.fullmatch(pattern, key)), TUNED)


def settings_of(config: Config) -> dict[str, Any]:
    """As a checkpoint's manifest holds them."""
    tools = _tools_code(config)
    return comparable(nest(values_of(config)), keys_of(type(config))) | {_TOOLS: tools and tools[:8]}


def changed_settings(saved: dict[str, Any], now: dict[str, Any], schema: type[Config]) -> list[Change]:
    keys = keys_of(schema)
    # A key that the saved run lacked was at its default, and one that no longer exists cannot be set as it was.
    defaults = values_of(schema()) | schema.defaults
    then = {key: now[key] if "${" in str(value) else value for key, value in defaults.items() if key in now}
    then |= {key: value for key, value in saved.items() if key in keys or key.startswith(tuple(f"{k}." for k in keys))}
    then[_TOOLS] = saved.get(_TOOLS, now[_TOOLS])
    unread = ("trainer.resume_", *(() if now.get("reward.sandbox_fusion.url") else ("reward.sandbox_fusion.",)))
    return [
        Change(key, then.get(key), now.get(key))
        for key in differing(now, then)
        if not key.startswith(unread) and not _both_hidden(then.get(key), now.get(key))
    ]


def _both_hidden(*values: Any) -> bool:
    return HIDDEN in values and all(str(value).startswith(HIDDEN) for value in values)


def reward_code(
    config: Config, sources: Iterable[str], functions: RewardFunctions | None = None
) -> dict[str, str | None]:
    """Digests of the user's code that gives rewards."""
    registered = [REWARD_FUNCTIONS.get(name) for name in sorted(sources) if name in REWARD_FUNCTIONS]
    agent = config.actor_rollout_ref.rollout.agent
    judge = auxiliary_models(config.actor_rollout_ref.rollout).get(config.reward.judge.auxiliary or "")
    return {
        "code": _given_code(functions) if functions else _file_digest(config.custom_reward_function.path),
        "registered code": _source_digest([REWARD_MANAGERS.get(config.reward.reward_manager.name), *registered]),
        "agents' code": _file_digest(agent.path, agent.agent_loop_config_path),
        "judge's model": (judge.model.path or judge.served_model) if judge else None,
    }


def _given_code(given: RewardFunctions) -> str:
    return digest([_source_digest(given.functions), list(map(as_defined, given.functions)), given.factors])


def algorithm_code(config: Config, pipeline: type, actor_loss: type) -> dict[str, str | None]:
    """Digests of the user's estimator and loss, be they registered functions or a recipe's classes."""
    loss = POLICY_LOSSES.get(config.actor_rollout_ref.actor.policy_loss.loss_mode), actor_loss
    estimator = ADV_ESTIMATORS.get(config.algorithm.adv_estimator), pipeline
    return {"estimator's code": _source_digest(estimator), "loss's code": _source_digest(loss)}


def workers_code(config: Config) -> tuple[str | None, ...]:
    """Of the files that new workers read again."""
    agent = config.actor_rollout_ref.rollout.agent
    return _file_digest(agent.path, agent.agent_loop_config_path), _tools_code(config)


def _tools_code(config: Config) -> str | None:
    turns = config.actor_rollout_ref.rollout.multi_turn
    return _file_digest(turns.function_tool_path, turns.tool_config_path)


def _file_digest(*paths: str | None) -> str | None:
    return code_digest(source for path in paths for source in read_sources(path).values())


def _source_digest(entries: Iterable[Any]) -> str | None:
    sources = []
    for entry in entries:
        if isinstance(entry, functools.partial):  # Other values may print as their address.
            given = [*enumerate(entry.args), *entry.keywords.items()]
            sources.append(repr([pair for pair in given if isinstance(pair[1], int | float | str)]).encode())
            entry = entry.func
        if not getattr(entry, "__module__", "").startswith("hybridrl."):
            sources += sources_of(entry)
    return code_digest(sources)
