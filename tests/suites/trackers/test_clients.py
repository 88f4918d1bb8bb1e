"""One run goes to all four trackers. It fails after its checkpoint, is resumed, and each tracker is read back."""

import json
import re
import struct
import sys
from types import SimpleNamespace

import pytest

from hybridrl.trainer import PPOTrainer
from tests.runs import Run, train

SECRET = "sk-0123456789abcdef"
TEXT = '<script>x</script> | **b** ``` \r![a](http://127.0.0.1:9/a.png) "--x_x--0_0--alert(1)--x_x--0_0--" 猫'
SCORE, VALIDATION = "critic/score/mean", "val-core/flat/reward/mean@1"


class Marked(PPOTrainer):
    life = 2

    def step(self):
        if (self.life, self.global_step) == (1, 4):
            raise ZeroDivisionError
        return super().step() | {"life": self.life, "odd/../name (1)": 7, "nan": float("nan")}

    def annotate_validation(self, batch):
        batch["response_text"] = [f"{TEXT} {SECRET}"] * len(batch)
        return batch


class Failing(Marked):
    life = 1


@pytest.fixture(scope="module")
def tracked(tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("tracked")
    settings = f"""
        trainer.logger=[console,tensorboard,wandb,mlflow,swanlab] trainer.project_name=proj trainer.experiment_name=exp
        trainer.total_training_steps=4 trainer.save_freq=2 data.val_files={folder}/rows.jsonl
        trainer.logger_kwargs.tensorboard.filename_suffix=.mine trainer.logger_kwargs.wandb.tags=[mine]
        trainer.logger_kwargs.mlflow.tracking_uri=sqlite:///{folder}/mlflow.db trainer.logger_kwargs.mlflow.tags.a=mine
        trainer.logger_kwargs.mlflow.artifact_location={folder}/artifacts trainer.logger_kwargs.swanlab.tags=[mine]
        trainer.env_vars.JUDGE_API_KEY={SECRET}
    """.split()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(folder))
        patch.setattr(sys, "argv", ["main_ppo", *settings])
        with pytest.raises(ZeroDivisionError):
            train(folder, tiny(), *settings, trainer=Failing)
        train(folder, tiny(), *settings, trainer=Marked)
    run = Run(folder)
    state = json.loads((run.path / "tracking.json").read_text())
    assert state["has"] == dict.fromkeys(("tensorboard", "wandb", "mlflow", "swanlab"), 4)

    def expected(name):
        return {record["step"]: record[name] for record in run.metrics if name in record}

    assert list(expected(SCORE)) == [1, 2, 3, 4] and list(expected(VALIDATION)) == [0, 4]
    return SimpleNamespace(folder=folder, path=run.path, id=state["id"], expected=expected)


def test_no_file_has_the_secret(tracked):
    files = [file for file in tracked.folder.rglob("*") if file.is_file()]
    assert {".wandb", ".swanlab", ".db", ".mine"} <= {file.suffix for file in files}
    assert not [file for file in files if SECRET.encode() in file.read_bytes()]


def test_tensorboard(tracked):
    from html import unescape

    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
    from tensorboard.plugin_util import markdown_to_safe_html
    from tensorboard.util.tensor_util import make_ndarray

    events = EventAccumulator(str(tracked.path / "tensorboard")).Reload()

    def series(tag):
        return [(event.step, make_ndarray(event.tensor_proto).item()) for event in events.Tensors(tag)]

    for name in (SCORE, VALIDATION):
        assert dict(series(name)) == pytest.approx(tracked.expected(name))
    assert series("life") == [(1, 1), (2, 1), (3, 2), (4, 2)]  # The first life's step 3 is gone.
    (first, _), (last, markdown) = series("val/generations")
    html = markdown_to_safe_html(markdown)
    assert (first, last) == (0, 4) and set(re.findall(r"<(\w+)", html)) == {"p", "strong", "pre", "code", "hr"}
    assert unescape(html).count(TEXT.replace("\r", "\n") + " ???") == 3
    assert b"train_batch_size: 5" in series("config")[0][1]


def wandb_records(path):
    """Its log is LevelDB's: blocks of 32 KiB, in which a record may come in fragments."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, record = path.read_bytes(), 7, b""
    while (at := at + (-at % 32768 if -at % 32768 < 7 else 0)) + 7 <= len(data):
        _, size, kind = struct.unpack_from("<IHB", data, at)
        record, at = record + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):
            yield Record.FromString(record)
            record = b""


def test_wandb(tracked):
    files = sorted(tracked.path.glob("wandb/offline-run-*/*.wandb"))
    records = [record for file in files for record in wandb_records(file)]

    def of(kind):
        return [getattr(record, kind) for record in records if record.HasField(kind)]

    runs = {(run.run_id, run.project, run.display_name, *run.tags) for run in of("run")}
    assert len(files) == 2 and runs == {(tracked.id, "proj", "exp", "mine")}
    assert [ending.exit_code for ending in of("exit")] == [1, 0]
    assert {item.key: json.loads(item.value_json) for item in of("run")[0].config.update}["data"][
        "train_batch_size"
    ] == 5
    rows = [{x.key or ".".join(x.nested_key): json.loads(x.value_json) for x in row.item} for row in of("history")]
    steps = [row["training/global_step"] for row in rows]
    assert steps == [0, 1, 2, 3, 3, 4] == [row["_step"] for row in rows]
    for name in (SCORE, VALIDATION):
        assert {step: row[name] for step, row in zip(steps, rows, strict=True) if name in row} == tracked.expected(name)
    table = json.loads((files[1].parent / "files" / rows[-1]["val/generations.path"]).read_text())
    assert [row[table["columns"].index("output")] for row in table["data"]] == [f"{TEXT} ???"] * 3


def test_mlflow(tracked):
    from mlflow import MlflowClient

    client = MlflowClient(f"sqlite:///{tracked.folder}/mlflow.db")
    [run] = client.search_runs([client.get_experiment_by_name("proj").experiment_id])
    assert (run.info.run_name, run.info.status, run.data.tags["a"]) == ("exp", "FINISHED", "mine")
    assert run.data.params["data.train_batch_size"] == "5" and run.data.metrics["odd/name _1_"] == 7
    for name in (SCORE, VALIDATION):
        history = client.get_metric_history(run.info.run_id, name.replace("@", "_at_"))
        assert {point.step: point.value for point in history} == tracked.expected(name)
    with open(client.download_artifacts(run.info.run_id, "val/generations/step_4.json", str(tracked.folder))) as file:
        table = json.load(file)
    assert [row[table["columns"].index("output")] for row in table["data"]] == [f"{TEXT} ???"] * 3


def test_swanlab(tracked):
    from swanlab.proto.swanlab.record.v1.record_pb2 import Record
    from swanlab.sdk.internal.core_python.store import DataStoreReader

    files, records = sorted(tracked.path.glob("swanlog/run-*/*.swanlab")), []
    for file in files:
        (reader := DataStoreReader()).open(file)
        records += map(Record.FromString, reader)
        reader.close()

    def of(kind):
        return [getattr(record, kind) for record in records if record.HasField(kind)]

    assert [(run.id, run.project, run.name, *run.tags) for run in of("start")] == [
        (tracked.id, "proj", "exp", "mine")
    ] * 2
    for name in (SCORE, VALIDATION):
        assert {x.step: x.value.number for x in of("scalar") if x.key == name} == tracked.expected(name)
    assert [(media.key, media.step) for media in of("media")] == [("val/generations", 0), ("val/generations", 4)]
    table = json.loads(next(files[1].parent.rglob(of("media")[-1].value.items[0].filename)).read_text())
    assert [row["output"] for row in table["rowData"]] == [TEXT.replace("x_x", "x x") + " ???"] * 3
