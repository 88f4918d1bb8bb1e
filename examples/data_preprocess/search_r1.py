"""Write Search-R1's questions as train.parquet and test.parquet, from rows with a `question` and `golden_answers`."""

from common import Conversion, Problem, Raw

INSTRUCTION = (
    "Answer the question. If you have a search tool, look up what you do not know. End with the bare answer between "
    "<answer> and </answer>, as in <answer>Lisbon</answer>.\n\nQuestion: "
)


def convert(raw: Raw) -> Problem | None:
    question, answers = raw.text("question"), raw.get("golden_answers")
    answers = answers if isinstance(answers, list) else [raw.text("golden_answers")]
    answers = [str(answer) for answer in answers if answer is not None]
    if not any(map(str.strip, answers)):
        return None
    source = "searchR1_" + str(raw.get("data_source") or "nq").removeprefix("searchR1_")
    return Problem(source, INSTRUCTION + question, {"target": answers}, {"question": question})


if __name__ == "__main__":
    Conversion("search_r1", "PeterJinGo/nq_hotpotqa_train", "", "fact-reasoning", convert).main(__doc__)
