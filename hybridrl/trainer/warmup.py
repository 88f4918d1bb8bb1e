"""Supervised steps before RL. They are the run's first steps, and so are logged, saved and resumed as any other."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from hybridrl.algorithms.supervised import SFTLoss
from hybridrl.trainer.console import say
from hybridrl.trainer.examples import Examples, update_on
from hybridrl.trainer.metrics import Metrics

if TYPE_CHECKING:
    from hybridrl.trainer.ppo import PPOTrainer


def add_warmup(trainer: "PPOTrainer") -> None:
    """Put `warmup.steps` in front of the trainer's own, once it has counted those."""
    options = trainer.config.warmup
    identity: dict[str, Any] = {"steps": options.steps}
    if options.steps:
        warmup = _Warmup(trainer, trainer.step)
        examples, data = warmup.examples, options.data
        identity |= examples.dataset.identity() | {"order": [data.train_batch_size, data.shuffle, examples.seed]}
        trainer.step = warmup.step  # type: ignore[method-assign]
        trainer.total_steps += options.steps
        say(f"warm-up  {options.steps} more steps come first, on {examples.dataset}")
        say(*(f"columns  {layout}" for layout in examples.dataset.layouts))
        if {"ref_log_prob", "kl"} & {*trainer.columns_needed(), *trainer.actor_loss.outputs}:
            say("The KL is to the reference policy, which the warm-up does not change. To move it, run main_sft first.")
    # Also without one, since a resume that added or lost a warm-up would count its steps wrongly.
    trainer.checkpoints.expect("warmup", ", ".join(options.data.train_files) or "none", identity)


class _Warmup:
    def __init__(self, trainer: "PPOTrainer", rl_step: Callable[[], Metrics]) -> None:
        self._trainer, self._rl_step, self._options = trainer, rl_step, trainer.config.warmup
        data = self._options.data
        self.examples = Examples(trainer.config, data, trainer.tokenizer, data.train_files, section="warmup.data")
        self._sampler, self._drawn = self.examples.sampler(), 0

    def step(self) -> Metrics:
        trainer, steps = self._trainer, self._options.steps
        if trainer.global_step <= steps:
            return self._supervised_step(trainer.global_step)
        if trainer.global_step == steps + 1:  # Adam's moments are those of another loss.
            trainer.resharding.release()
            trainer.actor_rollout.reset_optimizer()
            trainer.resharding.sync()
        return self._rl_step()

    def _supervised_step(self, step: int) -> Metrics:
        trainer, options = self._trainer, self._options
        if self._drawn >= step:  # Lost workers have made the run go back.
            self._sampler, self._drawn = self.examples.sampler(), 0
        while self._drawn < step:
            (epoch, positions), self._drawn = self._sampler.next_batch(), self._drawn + 1
        trainer.resharding.release()
        with trainer.recorder.timed("update_actor"):
            batch, lr = self.examples.batch(positions), options.optim.lr_at(step, options.steps)
            metrics = update_on(batch, trainer.actor_rollout, SFTLoss(options), lr)
        if trainer.config.trainer.mode != "train":  # There it would only write weights that no one reads.
            with trainer.recorder.timed("update_weights"):
                trainer.resharding.sync()
        return metrics | {"train/epoch": epoch}
