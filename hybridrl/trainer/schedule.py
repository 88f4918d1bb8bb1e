"""When a trainer steps, saves, validates and stops."""

from pathlib import Path

from hybridrl.config.schema import TrainerConfig
from hybridrl.trainer.base import Trainer
from hybridrl.trainer.console import say
from hybridrl.trainer.metrics import Metrics
from hybridrl.trainer.performance import profiled, rates
from hybridrl.trainer.recovery import StopRequest
from hybridrl.trainer.run_folder import line_of

_VALIDATED = "timing_s/testing"


class Schedule:
    def __init__(self, trainer: Trainer, options: TrainerConfig, validates: bool) -> None:
        self._trainer, self._options, self._validates = trainer, options, validates
        self._checkpoints = trainer.checkpoints

    def run(self) -> None:
        """From the step that the trainer was restored to."""
        trainer, checkpoints, start = self._trainer, self._checkpoints, self._trainer.global_step
        trainer.recorder.take()
        trainer.tracking.begin()
        if self._options.val_only:
            return self._only_validate()
        if self._validation_due() and _VALIDATED not in checkpoints.folder.record(start):
            checkpoints.log(start, self._validate())
        checkpoints.settle()  # The run before may have ended first.
        trainer.console.shows_steps = "console" in self._options.loggers
        trainer.console.start(start, before=checkpoints.folder.record(0))
        with StopRequest() as stop:
            while trainer.global_step < trainer.total_steps and not stop:
                trainer.global_step += 1
                self._run_step(stop)
            if checkpoints.last_step != trainer.global_step:
                self._save({})
            checkpoints.finish()
            if stop and checkpoints.last:
                say(f"Stopped after step {trainer.global_step}, which is saved in {checkpoints.last}.")
        if start >= trainer.total_steps:
            say(f"The run has already made {start} steps. For more, raise trainer.total_training_steps.")
        trainer.console.summary(f"{checkpoints.last}/actor/huggingface")

    def _run_step(self, stop: StopRequest) -> None:
        trainer = self._trainer
        with profiled(trainer.config, trainer.placement, trainer.global_step), trainer.recorder.timed("step"):
            metrics = trainer.step()
        metrics |= trainer.recorder.take()
        metrics |= rates(metrics, trainer.placement.workers)
        trainer.console.step(trainer.global_step, metrics)
        trainer.tracking.log(metrics)
        try:
            if self._due(self._options.save_freq):  # First, so that a fault in validation costs no training.
                self._save(metrics)
            if self._validation_due() and not stop:  # A resumed run makes up for it.
                metrics |= self._validate()
        finally:
            trainer.tracking.log(late := trainer.recorder.take())
            self._checkpoints.log(trainer.global_step, metrics | late)

    def _due(self, every: int) -> bool:
        step = self._trainer.global_step
        return step == self._trainer.total_steps or (every > 0 and step % every == 0)

    def _validation_due(self) -> bool:
        options = self._options
        if not self._validates or self._trainer.global_step == 0:
            return self._validates and options.val_before_train
        return self._due(options.test_freq) or (options.best_needs_validation and self._due(options.save_freq))

    def _save(self, metrics: Metrics) -> None:
        trainer = self._trainer

        def write(folder: Path) -> None:
            trainer.save(folder)
            trainer.tracking.save(folder)

        with trainer.recorder.timed("save_checkpoint"):
            self._checkpoints.save(trainer.global_step, write, metrics, trainer.global_step == trainer.total_steps)

    def _validate(self) -> Metrics:
        with self._trainer.recorder.timed("testing"):
            metrics = self._trainer.validate()
        metrics = metrics | self._trainer.recorder.take()
        self._trainer.tracking.log(metrics)
        return metrics

    def _only_validate(self) -> None:
        step, metrics = self._trainer.global_step, self._validate()
        if self._checkpoints.begun:
            self._checkpoints.log(step, metrics)
        else:  # The history of the run that is being looked at stays as it is.
            self._checkpoints.folder.store.write(f"validation_step_{step}.json", line_of(step, metrics))
