from tests.rollout.contract import RolloutContract


class TestNative(RolloutContract):
    backend = "native"
