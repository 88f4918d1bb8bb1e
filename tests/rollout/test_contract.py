from tests.rollout import families
from tests.rollout.contract import RolloutContract


class TestNative(RolloutContract):
    backend = "native"


class TestHybrid(families.VisionContract):
    kind = "qwen3_5"


class TestSinks(families.FamilyContract):
    kind = "gpt_oss"
