from tests.rollout import families


class TestVision(families.VisionOnServer):
    backend = "sglang"


class TestSinks(families.SinksOnServer):
    backend = "sglang"


class TestHybrid(families.HybridOnServer):
    backend = "sglang"
