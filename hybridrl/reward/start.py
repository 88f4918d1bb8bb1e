"""Starting the reward manager that a config names, be it written for this package or for verl."""

from collections.abc import Mapping
from numbers import Real
from typing import TYPE_CHECKING, Any

from hybridrl.reward.functions import accepted
from hybridrl.reward.in_process import RewardFunctions
from hybridrl.reward.manager import (
    REWARD_MANAGERS,
    BatchRewardManager,
    FunctionRewardManager,
    RewardManager,
    Rewards,
    users_function,
)
from hybridrl.reward.scorers.code import use_sandbox
from hybridrl.runtime.registry import named_parameters

if TYPE_CHECKING:
    from hybridrl.protocol import DataProto


def start_manager(
    config: Any, sources: set[str], tokenizer: Any = None, functions: RewardFunctions | None = None
) -> RewardManager:
    """It is ready, and the caller closes it. `config` is the section `reward`."""
    kind, arguments = REWARD_MANAGERS.get(config.reward_manager.name), config.reward_manager.name_args
    use_sandbox(config.sandbox_fusion)  # For a function on the driver that hands over to the built-in scorers.
    if functions:
        return BatchRewardManager(config, sources, functions)
    if "tokenizer" in named_parameters(kind):
        return _FromVerl(config, sources, kind, tokenizer)
    manager = kind.__new__(kind)
    manager.tokenizer = tokenizer  # Its `__init__` may want it.
    kind.__init__(manager, config, sources, **arguments)
    try:
        manager.wait_ready()
    except BaseException:
        manager.close()
        raise
    if type(manager) is FunctionRewardManager and manager.pool.takes_batches:
        manager.close()
        return BatchRewardManager(config, sources)
    return manager


def as_rewards(result: Any) -> Rewards:
    """From whatever a manager may return."""
    if isinstance(result, Mapping):
        columns = result.get("reward_extra_info") or {}
        rows = zip(*columns.values(), strict=True)
        parts = [
            {k: v for k, v in zip(columns, row, strict=True) if isinstance(v, Real) or k == "pred"} for row in rows
        ]
        return Rewards(result["reward_tensor"], parts or None)
    return Rewards(*result) if isinstance(result, tuple) else Rewards(result)


class _FromVerl(RewardManager):
    def __init__(self, config: Any, sources: set[str], kind: Any, tokenizer: Any) -> None:
        super().__init__(config, sources)
        offered = {"tokenizer": tokenizer, "num_examine": 0, "compute_score": users_function(config)}
        offered["reward_fn_key"] = "data_source"
        self._inner = kind(
            **{name: offered[name] for name in accepted(kind, offered)}, **config.reward_manager.name_args
        )

    def __call__(self, batch: "DataProto") -> Rewards:
        return as_rewards(self._inner(batch[:], **dict.fromkeys(accepted(self._inner, ["return_dict"]), True)))
