"""Setting up an RL run before any worker starts: its data, its reward and the checks."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from hybridrl.buffer import Pipeline
from hybridrl.checkpoint.manager import Checkpoints
from hybridrl.config import Config, ConfigError
from hybridrl.config.identity import REWARD, reward_code
from hybridrl.config.plan import describe_plan
from hybridrl.errors import HybridRLError
from hybridrl.experience.agents import Agents
from hybridrl.experience.buffer_source import offline_steps
from hybridrl.experience.prompts import Prompts
from hybridrl.planner import describe_run, require_fit
from hybridrl.reward import RewardManager
from hybridrl.reward.functions import function_for
from hybridrl.reward.in_process import RewardFunctions
from hybridrl.reward.start import start_manager
from hybridrl.runtime.console import say
from hybridrl.trainer.preflight import check_back_ends, check_models
from hybridrl.trainer.warmup import Warmup
from hybridrl.workers.base import tokenizer_of
from hybridrl.workers.device import DeviceWorker
from hybridrl.workers.placement import Placement


class Parts(NamedTuple):
    tokenizer: Any
    agents: Agents
    prompts: Prompts
    rule_scorer: RewardManager | None
    warmup: Warmup | None
    rl_steps: int


def set_up(
    placement: Placement,
    checkpoints: Checkpoints,
    run_folder: Path,
    stack: ExitStack,
    functions: RewardFunctions | None = None,
    tools: Sequence[Any] = (),
) -> Parts:
    """`checkpoints` is told what the run reads, and refuses to resume a run that read something else."""
    config = placement.config
    options, manager, scores = config.trainer, config.reward.reward_manager, config.trainer.mode != "train"
    Pipeline(config.buffer)  # It checks the operators and their arguments.
    tokenizer = tokenizer_of(config.actor_rollout_ref.model)
    agents = Agents(config, tokenizer, stack, tools)
    prompts = Prompts(config, tokenizer, plan=agents.plan)
    stored = offline_steps(config, run_folder, checkpoints.resumes) if options.offline else None
    steps = options.total_training_steps or stored or options.total_epochs * prompts.sampler.steps_per_epoch
    say(f"data     {prompts}; {steps} steps")
    checkpoints.expect("data", prompts.source, prompts.identity())
    if scores:  # Otherwise the explorers do, and each keeps its own record.
        source = ", ".join(functions.names()) if functions else config.custom_reward_function.path or manager.name
        checkpoints.expect(REWARD, source, reward_code(config, prompts.scored_sources, functions))

    warmup = Warmup(config, tokenizer) if config.warmup.steps else None
    # Also without one, since a resume that added or lost a warm-up would count its steps wrongly.
    identity = warmup.identity if warmup else {"steps": 0}
    checkpoints.expect("warmup", ", ".join(config.warmup.data.train_files) or "none", identity)

    check_models(config, tokenizer, prompts.longest, prompts.has_images)
    check_back_ends(config, placement.workers, installed=not placement.on_cluster)
    scorer = None
    chosen = functions or config.custom_reward_function.path or manager.name != "naive"
    # Distillation alone needs no reward. It uses one that is there, to measure progress.
    wanted = chosen or not config.distillation.alone or _built_in_scores(prompts)
    if scores and wanted and config.reward.effective_rule_weight and prompts.scored_sources:
        scorer = start_manager(config.reward, prompts.scored_sources, tokenizer, functions)
        stack.callback(scorer.close)
        prompts.require_ground_truths(scorer.sources_with_truth)
    return Parts(tokenizer, agents, prompts, scorer, warmup, steps)


def _built_in_scores(prompts: Prompts) -> bool:
    try:
        for source in prompts.scored_sources:
            function_for(source)
        prompts.require_ground_truths(prompts.scored_sources)
    except HybridRLError:
        return False
    return True


def describe(placement: Placement, columns: set[str]) -> list[str]:
    """The plan of batches. A dry run adds the checks and the memory, with no worker, weights or data."""
    config, workers = placement.config, placement.workers
    plan = describe_plan(config, config.trainer.device, workers)
    if not config.trainer.dry_run:
        return plan
    try:
        check_back_ends(config, workers, installed=False)
        return describe_run(config, config.trainer.device, workers, columns)
    except ConfigError:
        raise
    except HybridRLError as error:  # The models may be on the cluster only.
        return [*plan, f"memory   is not planned. {error}"]


def fit_to_memory(placement: Placement, columns: set[str]) -> Config:
    """The config to start the workers with. A run that cannot fit is refused."""
    config, device_gb = placement.config, None
    if config.trainer.mode != "both" or (placement.on_cluster and config.trainer.device == "cpu"):
        return config
    if placement.on_cluster:  # The driver's machine says nothing about the workers'.
        devices = placement.group(DeviceWorker)
        placement.groups.remove(devices)
        device_gb = min(devices.memory()) / 2**30
    try:
        config, lines = require_fit(config, columns, device_gb)
    except ConfigError:
        raise
    except HybridRLError:  # A kind of model that the planner does not know.
        return config
    say(*lines)
    return config
