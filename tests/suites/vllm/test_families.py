from tests.rollout import families


class TestVision(families.VisionOnServer):
    backend = "vllm"


class TestSinks(families.SinksOnServer):
    backend = "vllm"


class TestHybrid(families.HybridOnServer):
    backend = "vllm"
