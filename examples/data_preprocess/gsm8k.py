"""Write GSM8K as train.parquet and test.parquet, in the row layout of docs/data.md."""

from common import Conversion, Problem, Raw

SOURCE = "openai/gsm8k"
INSTRUCTION = ' Think step by step and give the final answer after "####".'


def convert(raw: Raw) -> Problem:
    question, answer = raw.text("question"), raw.text("answer")
    if "####" not in answer:
        raise raw.error("answer", "it has no final answer after '####'.")
    number = answer.rpartition("####")[2].strip().replace(",", "")
    return Problem(SOURCE, question + INSTRUCTION, number, {"answer": answer, "question": question})


if __name__ == "__main__":
    Conversion("gsm8k", SOURCE, "main", "math", convert).main(__doc__)
