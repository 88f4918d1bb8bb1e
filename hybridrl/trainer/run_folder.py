"""A run's folder: its lock, its config and its metrics."""

import contextlib
import json
import math
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from filelock import FileLock, Timeout

from hybridrl.config import Config, ConfigError
from hybridrl.config.loader import to_yaml
from hybridrl.trainer.checkpoints.store import PARTIAL, Store
from hybridrl.trainer.records import CONFIG, METRICS, Record, read_records


class RunFolder:
    def __init__(self, config: Config) -> None:
        self.path = Path(config.trainer.default_local_dir).expanduser().resolve()
        self.store = Store(self.path)
        self._config, self._last_step = config, -1
        self._lock = FileLock(self.path / ".lock", blocking=False)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        except Timeout:
            raise ConfigError(f"Another run is using {self.path}. Change trainer.default_local_dir.") from None
        except OSError as error:
            raise ConfigError(f"trainer.default_local_dir: cannot write to {self.path} ({error.strerror}).") from None

    def begin(self, history: Iterable[Record]) -> None:
        """Write the config, and the records that the run goes on from."""
        for left in (*self.path.glob(f"{PARTIAL}*"), *self.path.glob(".weights-*")):  # By a run that was killed.
            shutil.rmtree(left, ignore_errors=True)
        self.store.write(CONFIG, to_yaml(self._config))
        self._rewrite(history)

    def history(self, folder: Path | None = None) -> Iterator[Record]:
        """The records of this folder, or of a checkpoint's. A line that was cut short is left out."""
        return read_records((folder or self.path) / METRICS)

    def record(self, step: int) -> Record:
        return next((record for record in self.history() if record["step"] == step), {})

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        """A step has one line, to which it may add later."""
        if step > self._last_step:
            with self.store.reached(), (self.path / METRICS).open("a", encoding="utf-8") as file:
                file.write(line_of(step, metrics))
            self._last_step = step
        else:
            more = json.loads(line_of(step, metrics))
            self._rewrite(record | more if record["step"] == step else record for record in self.history())

    def copy_records(self, folder: Path, step: int, metrics: Mapping[str, float]) -> None:
        """Into a checkpoint, which so has all that a run on another machine needs."""
        (folder / CONFIG).write_text(to_yaml(self._config), encoding="utf-8")
        with (folder / METRICS).open("w", encoding="utf-8") as file:
            with contextlib.suppress(FileNotFoundError), (self.path / METRICS).open(encoding="utf-8") as logged:
                shutil.copyfileobj(logged, file)
            file.write(line_of(step, metrics) if step > self._last_step else "")

    def _rewrite(self, history: Iterable[Record]) -> None:
        records = list(history)
        self.store.write(METRICS, "".join(json.dumps(record) + "\n" for record in records))
        self._last_step = records[-1]["step"] if records else -1

    def close(self) -> None:
        self._lock.release()


def line_of(step: int, metrics: Mapping[str, float]) -> str:
    record = {name: value if math.isfinite(value) else None for name, value in metrics.items()}  # JSON has no NaN.
    return json.dumps({"step": step, **record}) + "\n"
