"""Write MATH as train.parquet and test.parquet, from rows with a `problem` and a `solution`."""

from common import Conversion, Problem, Raw

from hybridrl.reward.maths import last_boxed

SOURCE = "DigitalLearningGmbH/MATH-lighteval"
INSTRUCTION = r" Think step by step and give the final answer in \boxed{}."


def convert(raw: Raw) -> Problem | None:
    question, answer = raw.text("problem"), (last_boxed(raw.text("solution")) or "").strip()
    extra_info = {name: raw.get(name) for name in ("solution", "level", "type")}
    return Problem(SOURCE, question + INSTRUCTION, answer, extra_info) if answer else None


if __name__ == "__main__":
    Conversion("math", SOURCE, "data", "math", convert).main(__doc__)
