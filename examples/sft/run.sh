#!/usr/bin/env bash
# SFT teaches SmolLM2-135M-Instruct to turn a sentence into a JSON record. Arguments are config overrides.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
source "$here/../../scripts/setup.sh"
use_venv lora
data=${DATA_DIR:-data/sft}
[ -f "$data/train.jsonl" ] || python "$here/task.py" "$data"

exec python -m hybridrl.trainer.main_sft \
    data.train_files="$data/train.jsonl" \
    data.val_files="$data/val.jsonl" \
    data.train_batch_size=8 \
    data.val_batch_size=128 \
    model.path=HuggingFaceTB/SmolLM2-135M-Instruct \
    optim.lr=1e-4 \
    optim.lr_scheduler_type=linear \
    trainer.total_training_steps=12 \
    trainer.project_name=sft \
    trainer.experiment_name="$(date +%Y%m%d-%H%M%S)" \
    "$@"
