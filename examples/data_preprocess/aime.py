"""Write AIME 2024 as test.parquet; or, from a local copy, any rows with a `problem` and an `answer`."""

from common import Conversion, Problem, Raw
from math_dataset import INSTRUCTION


def convert(raw: Raw) -> Problem:
    return Problem(f"aime{raw.get('year') or ''}", raw.text("problem") + INSTRUCTION, raw.text("answer"))


if __name__ == "__main__":  # The hub's copy calls its one split "train".
    Conversion("aime", "HuggingFaceH4/aime_2024", "data", "math", convert, {"test": ("test", "train")}).main(__doc__)
