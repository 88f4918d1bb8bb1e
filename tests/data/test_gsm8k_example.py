import json
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hybridrl.reward import default_compute_score

SCRIPT = Path(__file__).parents[2] / "examples/data_preprocess/gsm8k.py"
RAW = {"question": "How many?", "answer": "Add them.\n#### 1,200"}


def convert(source, target):
    command = [sys.executable, SCRIPT, "--local_dataset_path", source, "--local_save_dir", target]
    return subprocess.run(command, capture_output=True, text=True)


def test_layout(tmp_path):
    (tmp_path / "main").mkdir()
    pq.write_table(pa.Table.from_pylist([RAW, RAW]), tmp_path / "main/test-00000-of-00001.parquet")
    (tmp_path / "train.jsonl").write_text(json.dumps(RAW))
    assert convert(tmp_path, tmp_path / "out").returncode == 0
    assert pq.read_table(tmp_path / "out/test.parquet").to_pylist()[1] == {
        "data_source": "openai/gsm8k",
        "prompt": [{"role": "user", "content": 'How many? Think step by step and give the final answer after "####".'}],
        "ability": "math",
        "reward_model": {"style": "rule", "ground_truth": "1200"},
        "extra_info": {"split": "test", "index": 1, **RAW},
    }


def test_raw_files_are_not_overwritten(tmp_path):
    for split in ("train", "test"):
        pq.write_table(pa.Table.from_pylist([RAW]), tmp_path / f"{split}.parquet")
    assert convert(tmp_path, tmp_path).stderr.startswith("error: The output would overwrite")
    assert pq.read_table(tmp_path / "train.parquet").to_pylist() == [RAW]


@pytest.mark.slow
def test_every_real_solution_scores_as_right(shared, tmp_path, load):
    assert convert(shared / "data/gsm8k", tmp_path).returncode == 0
    assert len(load(str(tmp_path / "test.parquet"), max_prompt_length=2048)) == 1319
    rows = pq.read_table(tmp_path / "train.parquet").to_pylist()
    solved = [(row["data_source"], row["extra_info"]["answer"], row["reward_model"]["ground_truth"]) for row in rows]
    assert sum(default_compute_score(*arguments) for arguments in solved) == 7473
