"""Typed functions as tools."""

import functools
import inspect
import re
import typing
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, Field, PydanticUserError, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema

from hybridrl.agent import threads
from hybridrl.agent.tools.base import BaseTool, OpenAIFunctionToolSchema, tool_schema
from hybridrl.errors import ConfigError
from hybridrl.runtime.registry import named_parameters
from hybridrl.runtime.user_code import import_file

_KEY = "actor_rollout_ref.rollout.multi_turn.function_tool_path"


def function_tool(name: Any = None, *, schema: Any = None) -> Any:
    """Mark a function as a tool. If any in a file is marked, only those are."""
    if callable(name):
        return function_tool()(name)

    def mark(function: Any) -> Any:
        function.tool_options = {"name": name, "schema": schema}
        return function

    return mark


class _Untitled(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False  # A title repeats the name, and the model would read it in every prompt.


class FunctionTool(BaseTool):
    """The schema comes from the annotations and the docstring. A plain function runs on a thread."""

    def __init__(self, function: Callable[..., Any], name: str | None = None, schema: Any = None) -> None:
        self._function, text = function, inspect.getdoc(function) or ""
        summary, *sections = re.split(r"^(?:Args|Returns|Raises):", text, flags=re.MULTILINE)
        notes = dict(re.findall(r"^\s+(\w+)(?: \(.*?\))?: (.+)$", "".join(sections), flags=re.MULTILINE))
        try:
            hints = typing.get_type_hints(function, include_extras=True)
            fields: dict[str, Any] = {
                key: (
                    hints.get(key, Any),
                    Field(... if p.default is p.empty else p.default, description=notes.get(key)),
                )
                for key, p in named_parameters(function).items()
            }
            rules = ConfigDict(extra="forbid", coerce_numbers_to_str=True)
            self._arguments = create_model("arguments", __config__=rules, **fields)
            parameters = self._arguments.model_json_schema(schema_generator=_Untitled)
        except (PydanticUserError, NameError) as error:
            reason = str(error).splitlines()[0]
            raise ConfigError(f"The arguments of the tool {function.__name__} cannot be JSON: {reason}") from None
        parameters = {key: parameters[key] for key in ("type", "properties", "required", "$defs") if key in parameters}
        found = tool_schema(name or function.__name__, summary.strip(), parameters)
        super().__init__({}, OpenAIFunctionToolSchema.model_validate(schema) if schema else found)

    async def execute(self, instance_id: str, parameters: dict[str, Any], **kwargs: Any) -> Any:
        try:
            arguments = dict(self._arguments.model_validate(parameters))
        except ValidationError as error:
            raise ValueError("; ".join(f"{e['loc'][0]}: {e['msg']}" for e in error.errors())) from None
        return await threads.call(self._function, **arguments)


def functions_in(path: str) -> list[Callable[[], BaseTool]]:
    module = import_file(Path(path), _KEY)
    functions = {name: value for name, value in vars(module).items() if inspect.isfunction(value)}
    marked = [function for function in functions.values() if hasattr(function, "tool_options")]
    public = [f for name, f in functions.items() if f.__module__ == module.__name__ and not name.startswith("_")]
    if not (marked or public):
        raise ConfigError(f"{_KEY}: {path} defines no function.")
    return makers_of(marked or public)


def makers_of(functions: Iterable[Callable[..., Any]]) -> list[Callable[[], BaseTool]]:
    return [functools.partial(FunctionTool, f, **getattr(f, "tool_options", {})) for f in functions]
