#!/usr/bin/env bash
# DPO teaches SmolLM2-135M-Instruct to prefer the second word of a list. Arguments are config overrides.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
source "$here/../../scripts/setup.sh"
use_venv lora
data=${DATA_DIR:-data/dpo}
[ -f "$data/train.jsonl" ] || python "$here/task.py" "$data"

exec python -m hybridrl.trainer.main_dpo \
    data.train_files="$data/train.jsonl" \
    data.val_files="$data/val.jsonl" \
    data.train_batch_size=12 \
    data.val_batch_size=128 \
    model.path=HuggingFaceTB/SmolLM2-135M-Instruct \
    optim.lr=5e-5 \
    optim.lr_scheduler_type=linear \
    trainer.total_training_steps=14 \
    trainer.project_name=dpo \
    trainer.experiment_name="$(date +%Y%m%d-%H%M%S)" \
    "$@"
