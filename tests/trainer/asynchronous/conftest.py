from tests.trainer.checkpoints.conftest import quick_rewards  # noqa: F401
