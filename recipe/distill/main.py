"""On-policy distillation: the student samples, and at each token it is pulled towards the teacher's distribution."""

from pathlib import Path

from hybridrl.trainer import run

if __name__ == "__main__":
    run(files=[Path(__file__).with_name("config.yaml")])
