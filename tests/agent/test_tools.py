import asyncio
import json
from typing import Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hybridrl.agent.tools.calculator import calculator
from hybridrl.agent.tools.functions import FunctionTool
from hybridrl.agent.tools.sandbox import SandboxTool
from hybridrl.agent.tools.search import SearchTool
from hybridrl.agent.tools.toolbox import schemas_of
from tests.http_server import serving


def execute(tool, **arguments):
    return asyncio.run(tool.execute("", arguments))


def test_a_functions_schema_comes_from_its_annotations_and_docstring():
    def weather(city: str, unit: Literal["c", "f"] = "c", days: list[int] | None = None):
        """Tell the weather.

        Args:
            city: Where.
        """
        return city, unit, days

    [schema] = schemas_of({"": (tool := FunctionTool(weather))})
    assert (schema["function"]["name"], schema["function"]["description"]) == ("weather", "Tell the weather.")
    parameters = schema["function"]["parameters"]
    assert parameters["properties"]["city"] == {"type": "string", "description": "Where."}
    assert parameters["required"] == ["city"] and parameters["properties"]["unit"]["enum"] == ["c", "f"]
    assert execute(tool, city="Oslo", days=["1"]) == ("Oslo", "c", [1])
    with pytest.raises(ValueError, match="unit: Input should be 'c' or 'f'"):
        execute(tool, city="Oslo", unit="k")


@given(st.integers(-999, 999), st.integers(1, 999), st.integers(0, 3))
def test_the_calculator_does_arithmetic(a, b, c):
    assert calculator(f"({a}) * {b} - {b} ^ {c}") == str(a * b - b**c)
    assert float(calculator(f"sqrt({b}) / {b} + abs({a})")) == pytest.approx(b**-0.5 + abs(a))


@pytest.mark.parametrize(
    "text", ["__import__('os')", "().__class__", "9**9**9", "'a' * 9", "-" * 490 + "x", "1 +", "1" * 501]
)
def test_the_calculator_refuses_all_else(text):
    with pytest.raises(ValueError):
        calculator(text)


def test_search_ranks_passages_and_takes_a_query_as_plain_words(tmp_path):
    passages = {"Oslo": "The capital of Norway.", "Bergen": "A rainy city of Norway.", "Rome": "The capital of Italy."}
    rows = [{"title": title, "Text": text} for title, text in passages.items()] + [
        {"contents": f"Filler {i}"} for i in range(5)
    ]
    (tmp_path / "corpus.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    tool = SearchTool({"corpus": str(tmp_path / "corpus.jsonl"), "top_k": 1}, None)
    assert execute(tool, query="Norway's capitals?") == "[1] Oslo: The capital of Norway."
    assert execute(tool, query='NOT "rainy NEAR(* passage:') == "[1] Bergen: A rainy city of Norway."
    assert execute(tool, query="?!") == execute(tool, query="Paris") == "Nothing was found."


def test_the_sandbox_client_sends_the_code_and_tells_a_fault_of_the_service_from_the_codes():
    asked = []
    answers = [
        (503, ""),
        (200, {"status": "Success", "run_result": {"status": "Finished", "stdout": "4\n", "stderr": ""}}),
        (200, {"status": "Failed", "run_result": {"status": "TimeLimitExceeded", "stdout": None}}),
        *[(200, {"status": "SandboxError", "message": "no room"})] * 3,
    ]
    with serving(lambda body, _: asked.append(body) or answers.pop(0)) as url:
        tool = SandboxTool({"sandbox_fusion_url": f"{url}/run_code"}, None)
        assert execute(tool, code="print(2 + 2)") == "4\n" and asked[1]["code"] == "print(2 + 2)"
        assert execute(tool, code="while 1: pass") == "The time limit was exceeded."
        with pytest.raises(ConnectionError, match="no room"):
            execute(tool, code="1")
