"""The real trackers, offline or against a local store, and a real browser."""

import os

# Nothing may leave the machine, nor go to an account of whoever runs the tests.
for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_", "SWANLAB_", "TENSORBOARD_"))]:
    del os.environ[name]
os.environ.update(
    WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", SWANLAB_MODE="offline", MLFLOW_DISABLE_TELEMETRY="true"
)
