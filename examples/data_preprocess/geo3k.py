"""Write Geometry3K as train.parquet and test.parquet, from rows with a `problem`, its `images` and an `answer`."""

from common import Conversion, Problem, Raw

SOURCE = "hiyouga/geometry3k"
INSTRUCTION = r" Begin with your reasoning between <think> and </think>. Then give the final answer in \boxed{}."


def convert(raw: Raw) -> Problem:
    question, answer, images = raw.text("problem"), raw.text("answer"), raw.get("images")
    if not isinstance(images, list) or len(images) != question.count("<image>"):
        raise raw.error("images", "expected a list with an image for each <image> of the problem.")
    return Problem(SOURCE, question + INSTRUCTION, answer, {"answer": answer, "question": question}, {"images": images})


if __name__ == "__main__":
    Conversion("geo3k", SOURCE, "data", "math", convert).main(__doc__)
