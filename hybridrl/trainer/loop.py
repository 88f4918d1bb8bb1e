"""A whole run, top to bottom: set-up, steps, saving, validation and recovery.

`PPOTrainer.step` in `ppo.py` is the RL step that it repeats. SFT and DPO use the same loop.
"""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hybridrl.checkpoint.clock import SaveClock
from hybridrl.checkpoint.export import has_weights
from hybridrl.checkpoint.manager import Checkpoints
from hybridrl.checkpoint.roles import Role, checkpoint_roles
from hybridrl.checkpoint.run_folder import line_of
from hybridrl.config import Config
from hybridrl.config.environment import fetch_from_modelscope
from hybridrl.config.followers import apply_assignments
from hybridrl.experience.source import between_updates, came_between_updates
from hybridrl.rollout.seeds import derive_seed
from hybridrl.runtime.console import say
from hybridrl.runtime.metrics import Metrics, Recorder
from hybridrl.single_controller import WorkerGroup
from hybridrl.single_controller.failures import WorkerLost, is_out_of_memory
from hybridrl.tracking.console import Console
from hybridrl.tracking.health import Health
from hybridrl.tracking.manager import Tracking
from hybridrl.tracking.performance import profiled, rates
from hybridrl.trainer.callbacks import Callback, Event
from hybridrl.trainer.recovery import StopRequest, attempts
from hybridrl.workers.base import ModelWorker
from hybridrl.workers.placement import Placement

logger = logging.getLogger(__name__)


class Phase(NamedTuple):
    """Steps of one kind: the supervised warm-up, or RL. They follow the run's step `after`."""

    step: Callable[[], Metrics]
    steps: int
    after: int = 0
    begin: Callable[[], None] = lambda: None


class Trainer(ABC):
    """The life of a run.

    Attributes:
        config: The run's settings. From `fit` on, a copy with the device and the number of workers resolved.
        global_step: The step that is under way, from 1; 0 before the first.
        total_steps: Known once the data has been read, so from `init_workers` on.
        recorder: `recorder.add({name: number})` logs a metric with the current step.
        callbacks: Each is called with an `Event` after every step, validation and save.
    """

    _validates: bool

    def __init__(self, config: Config) -> None:
        apply_assignments(config)
        self.config = config
        self.run_folder = Path(config.trainer.default_local_dir).expanduser().resolve()
        self.recorder = Recorder()
        self.global_step = 0
        self.callbacks: list[Callback] = []
        self._stop = StopRequest()

    def fit(self) -> None:
        """Train to the last step, from the run folder's last checkpoint if it has one."""
        with ExitStack() as stack:
            config = fetch_from_modelscope(self.config, with_weights=not self.config.trainer.dry_run)
            self.placement = Placement(config, stack)
            self.config = config = self.placement.config
            say(*config.notices, *self._describe())
            if config.trainer.dry_run:
                return

            # Set-up: all that can fail cheaply comes before the workers.
            self.checkpoints = Checkpoints(config, stack)
            self.tracking = stack.enter_context(Tracking(config, self.checkpoints.folder, self.run_folder))
            self._phases = self._set_up(stack)
            self.total_steps = sum(phase.steps for phase in self._phases)
            self.checkpoints.plan(self.total_steps)
            self.console = stack.enter_context(closing(Console(self.total_steps, "console" in config.trainer.loggers)))

            # Recovery: when workers are lost, new ones resume from the last checkpoint.
            for attempt in attempts(self.placement, self.checkpoints):
                with attempt, ExitStack() as workers:
                    self._run(workers)

    def _run(self, workers: ExitStack) -> None:
        options, checkpoints = self.config.trainer, self.checkpoints
        self.global_step = self._last_finished = start = self._start_workers(workers)
        self._clock = SaveClock(options.save_minutes if options.save_freq <= 0 and checkpoints.resumable else 0)
        self._health = Health(options.max_idle_steps, checkpoints.folder.history())
        self.recorder.take()
        self.tracking.begin(start, checkpoints.last, checkpoints.begun)
        if options.val_only:
            return self._only_validate()
        if self._validation_due() and "timing_s/testing" not in checkpoints.folder.record(start):
            checkpoints.log(start, self._validate())
        checkpoints.apply_retention()  # The run before may have ended first.
        self.console.start(start, before=checkpoints.folder.record(0))

        with self._stop as stop:
            while self.global_step < self.total_steps and not stop:
                self.global_step += 1
                try:
                    metrics = self._train_step()
                    self._save_and_validate(metrics, stop)
                except Exception as error:
                    self._save_despite(error)
                    raise
            self._finish_saving()
            if stop and checkpoints.last:
                say(f"Stopped after step {self.global_step}, which is saved in {checkpoints.last}.")

        if start >= self.total_steps:
            self._health.require_history()
            say(f"The run has already made {start} steps. For more, raise trainer.total_training_steps.")
        model = Path(f"{checkpoints.last}/actor/huggingface")
        export = f"{checkpoints.last}. For its weights, run: hybridrl export {checkpoints.last} FOLDER"
        self.console.summary(str(model) if has_weights(model) else export)

    def _train_step(self) -> Metrics:
        with profiled(self.placement, self.global_step), self.recorder.timed("step"):
            if self._phase_step == 1:
                self._phase.begin()
            metrics = self._phase.step()
        metrics |= self.recorder.take()
        metrics |= rates(metrics, self.placement.workers)
        self.console.step(self.global_step, metrics)
        self.tracking.log(self.global_step, metrics)
        self._last_finished = self.global_step
        self._health.note(metrics)
        return metrics

    def _save_and_validate(self, metrics: Metrics, stop: StopRequest) -> None:
        try:
            self._tell("step", metrics)
            if self._due(self.config.trainer.save_freq):  # First, so that a fault in validation costs no training.
                self._save(metrics)
            elif self._clock.due(metrics["timing_s/step"]) and not (stop or self._health.diverging):
                self._save(metrics, timed=True)
            if self._validation_due() and not stop:  # A resumed run makes up for it.
                with between_updates():
                    metrics |= self._validate()
        finally:
            self.tracking.log(self.global_step, late := self.recorder.take())
            with between_updates():
                self.checkpoints.log(self.global_step, metrics | late)
        with between_updates():
            self._health.require(ended=self.global_step == self.total_steps)

    def _save(self, metrics: Metrics, timed: bool = False) -> None:
        def write(folder: Path) -> None:
            self.save(folder)
            self.tracking.save(self.global_step, folder)

        with self.recorder.timed("save_checkpoint"), self._clock.saving():
            self.checkpoints.save(self.global_step, write, metrics, self.global_step == self.total_steps, timed)
        self._tell("save", metrics, self.checkpoints.last)

    def _tell(self, kind: Any, metrics: Metrics, checkpoint: Path | None = None) -> None:
        with between_updates():
            for callback in self.callbacks:
                answer = callback(Event(kind, self.global_step, dict(metrics), checkpoint, self))
                self._stop.wanted |= isinstance(answer, bool | np.bool_) and bool(answer)

    def _move_reference_if_due(self, actor: WorkerGroup) -> bool:
        ref = self.config.actor_rollout_ref.ref
        if due := bool(ref.sync_interval) and self._phase_step % ref.sync_interval == 0:
            actor.move_reference(ref.mixup_alpha)
        return due

    def _finish_saving(self, timed: bool = False) -> None:
        if self.checkpoints.last_step != self.global_step:
            self._save({}, timed)
        self.checkpoints.finish()

    def _save_despite(self, error: Exception) -> None:
        """A reward, a tool or the data has ended the run, but the workers can still save what they have learnt."""
        sound = not (isinstance(error, WorkerLost) or is_out_of_memory(error) or self._health.diverging)
        if came_between_updates(error) and sound and self._last_finished:
            self.global_step = self._last_finished
            try:
                self._finish_saving(timed=True)
                say(f"Step {self.global_step} is saved in {self.checkpoints.last}.")
            except Exception as failure:  # The first error is the one to report.
                logger.warning("Could not save step %d: %s", self.global_step, str(failure).partition("\n")[0])

    def _validate(self) -> Metrics:
        with self.recorder.timed("testing"):
            metrics = self.validate()
        self.console.validation(self.global_step, metrics)
        self.tracking.log(self.global_step, metrics := metrics | self.recorder.take())
        self._tell("validation", metrics)
        return metrics

    def _only_validate(self) -> None:
        step, metrics = self.global_step, self._validate()
        if self.checkpoints.begun:
            self.checkpoints.log(step, metrics)
        else:  # The history of the run that is being looked at stays as it is.
            self.checkpoints.folder.store.write(f"validation_step_{step}.json", line_of(step, metrics))

    def _due(self, every: int) -> bool:
        return self.global_step == self.total_steps or (every > 0 and self.global_step % every == 0)

    def _validation_due(self) -> bool:
        options = self.config.trainer
        if not self._validates or self.global_step == 0:
            return self._validates and options.val_before_train
        return self._due(options.test_freq) or (options.best_needs_validation and self._due(options.save_freq))

    @property
    def _phase(self) -> Phase:
        return next((phase for phase in reversed(self._phases) if phase.after < self.global_step), self._phases[0])

    @property
    def _phase_step(self) -> int:
        """Schedules and intervals count from the start of their phase."""
        return self.global_step - self._phase.after

    def _roles(self, actor: WorkerGroup) -> dict[str, Role]:
        """For checkpoints. A role has the name of the attribute that holds it, or else a number."""
        models = [group for group in self.placement.groups if issubclass(group.worker_cls, ModelWorker)]
        names = {id(value): name for name, value in reversed(vars(self).items())} | {id(actor): "actor"}
        return checkpoint_roles(
            self.config, {names.get(id(group), f"role_{n}"): group for n, group in enumerate(models)}
        )

    @abstractmethod
    def _describe(self) -> list[str]:
        """The lines that open the run."""

    @abstractmethod
    def _set_up(self, stack: ExitStack) -> list[Phase]:
        """Read and check the data. It runs once."""

    @abstractmethod
    def _start_workers(self, stack: ExitStack) -> int:
        """Start the workers, and restore the last checkpoint. Returns its step."""

    @abstractmethod
    def step(self) -> Metrics:
        """One training step. Returns its metrics."""

    @abstractmethod
    def validate(self) -> Metrics:
        """Metrics on the held-out data. Those whose names begin with `val-core/` are printed."""

    def seed(self, purpose: int) -> int:
        """A seed from the run's and this step. Each use within a step takes another `purpose`; 0 to 2 are taken."""
        return int(derive_seed(self.config.trainer.seed, self.global_step, purpose)[0])

    def save(self, folder: Path) -> None:
        """Write a checkpoint's models into `folder`. Override it, and call `super()`, to add files of your own."""
        self.checkpoints.write_models(folder)

    def state_dict(self) -> dict[str, Any]:
        """What a recipe carries from step to step, as tensors, arrays and plain data. Every checkpoint holds it."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:  # noqa: B027
        """Take back a `state_dict`. It is called after `init_workers`, on resuming and after a worker failure."""
