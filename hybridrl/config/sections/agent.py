"""The sections of the rollout that concern agents."""

from dataclasses import dataclass
from typing import Any

from hybridrl.runtime.options import Section, option


@dataclass
class MultiTurnConfig(Section):
    enable: bool = option(False, "Make `tool_agent` the loop of rows that name none.")
    tool_config_path: str | None = option(None, "A YAML file that lists tool classes and MCP servers.")
    function_tool_path: str | None = option(None, "A Python file of typed functions to offer as tools.")
    format: str | None = option(None, "How the model writes a tool call; unset, as its chat template does.")
    max_assistant_turns: int | None = option(None, "Most replies of the policy in one episode.", at_least=1)
    max_user_turns: int | None = option(None, "Most rounds of tool results in one episode.", at_least=1)
    max_parallel_calls: int = option(1, "Tool calls of one reply that are run; the others get an error.", at_least=1)
    max_tool_response_length: int = option(256, "Characters of a tool's result that the model sees.", at_least=1)
    tool_response_truncate_side: str = option(
        "middle", "Which part of a longer result is cut.", choices=("left", "right", "middle")
    )
    tool_timeout: float = option(60.0, "Seconds after which a tool call gives the model an error.", above=0)
    tool_reward_weight: float = option(0.0, "The factor with which a tool's reward is added to its turn.")
    use_inference_chat_template: bool = option(
        False, "Render the history anew for each turn; where the template then rewrites it, a new sample begins."
    )


@dataclass
class AgentConfig(Section):
    default_agent_loop: str | None = option(None, "The loop of rows that name none; unset, a single turn.")
    path: str | None = option(None, "A Python file that registers loops of your own.")
    agent_loop_config_path: str | None = option(None, "verl's YAML list of loops, each with `name` and `_target_`.")
    loop_args: dict[str, Any] = option({}, "Keyword arguments of each loop, under its name.")
    max_concurrent: int = option(512, "Most episodes that one replica's runners run at once.", at_least=1)
    timeout: float = option(3600.0, "Seconds after which an episode has failed.", above=0)
    max_retries: int = option(2, "How often a failed episode is run again before it is left out.", at_least=0)
    max_failed_share: float = option(
        0.5,
        "Stop if more than this share of a training batch's episodes fail, and more than three.",
        at_least=0,
        at_most=1,
    )
    lockstep: float | None = option(
        None,
        "Seconds that generation waits for slower episodes, so that a run repeats exactly; unset, 1 for the native "
        "rollout on CPU and otherwise 0.",
        at_least=0,
    )
    endpoint_host: str = option("127.0.0.1", "The address that the policy's endpoint listens on.")
    max_request_mb: float = option(8.0, "The largest request that an endpoint takes, in MiB.", above=0)
    auxiliary_models: dict[str, Any] = option({}, "Frozen models by name, each with the keys in docs/agents.md.")


@dataclass
class TaskSetConfig(Section):
    """An entry of `rollout.task_sets`. What is unset is as for the whole run."""

    temperature: float | None = option(None, "In training.", above=0)
    top_k: int | None = option(None, "In training.", at_least=-1)
    top_p: float | None = option(None, "In training.", above=0, at_most=1)
    max_new_tokens: int | None = option(None, "For each reply, also in validation.", at_least=1)
