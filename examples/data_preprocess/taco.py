"""Write TACO, or a local copy of APPS, as train.parquet and test.parquet, from a `question` and its `input_output`."""

import json

from common import Conversion, Problem, Raw

from hybridrl.reward.programs import read_cases

ANSWER = "Give the whole program in one ```python block."


def convert(raw: Raw) -> Problem | None:
    question, tests = raw.text("question"), raw.get("input_output")
    if tests is None:
        raise raw.error("input_output", "expected the problem's tests.")
    try:
        function = read_cases(tests)[0].function
    except ValueError:
        return None
    task = f"Write `{function}`." if function else "Read from standard input, and write to standard output."
    start = f"\n\nStart from this:\n```python\n{code}\n```" if (code := raw.get("starter_code")) else ""
    # As text, since the tests' types differ from problem to problem.
    return Problem(
        "taco", f"{question}{start}\n\n{task} {ANSWER}", tests if isinstance(tests, str) else json.dumps(tests)
    )


if __name__ == "__main__":
    Conversion("taco", "BAAI/TACO", "ALL", "code", convert).main(__doc__)
