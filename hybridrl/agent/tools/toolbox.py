"""A run's tools, from its tool config file and its file of functions."""

import copy
import functools
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from hybridrl.agent.tools.base import BaseTool, OpenAIFunctionToolSchema
from hybridrl.agent.tools.functions import functions_in, makers_of
from hybridrl.agent.tools.mcp import McpServer
from hybridrl.config.files import read_resolved
from hybridrl.config.sections.agent import MultiTurnConfig
from hybridrl.errors import ConfigError, did_you_mean
from hybridrl.runtime.user_code import load_named

_HERE = "hybridrl.agent.tools"
_BUILT_IN = {
    "calculator": f"{_HERE}.calculator.CalculatorTool",
    "search": f"{_HERE}.search.SearchTool",
    "sandbox": f"{_HERE}.sandbox.SandboxTool",
}
_ENTRY_KEYS = ("class_name", "config", "tool_schema", "mcp")


class Toolbox:
    def __init__(self, config: MultiTurnConfig, functions: Sequence[Callable[..., Any]] = ()) -> None:
        self._servers: list[McpServer] = []
        self._makers = makers_of(functions)
        try:
            if config.tool_config_path:
                self._read(Path(config.tool_config_path), config.tool_timeout)
            if config.function_tool_path:
                self._makers += functions_in(config.function_tool_path)
        except BaseException:
            self.close()
            raise

    def _read(self, file: Path, timeout: float) -> None:
        tree = read_resolved(file)
        if not isinstance(entries := tree.get("tools"), list) or not all(isinstance(e, dict) for e in entries):
            raise ConfigError(f"{file} must hold a list under `tools:`, whose entries have a class_name or an mcp.")
        for number, entry in enumerate(entries, 1):
            where = f"{file}, tool {number}"
            if unknown := [str(key) for key in entry if key not in _ENTRY_KEYS]:
                raise ConfigError(f"{where}: unknown key {unknown[0]}.{did_you_mean(unknown[0], _ENTRY_KEYS)}")
            if "mcp" in entry:
                self._servers.append(server := McpServer(entry["mcp"], file.parent, timeout, where))
                self._makers += server.makers()
            elif isinstance(name := entry.get("class_name"), str):
                if name.lower() not in _BUILT_IN and not {".", ":"} & set(name):
                    hint = did_you_mean(name, _BUILT_IN) or " Write module.Name or file.py:Name."
                    raise ConfigError(f"{where}: no built-in tool is named {name}.{hint}")
                cls = load_named(_BUILT_IN.get(name.lower(), name), where, file.parent)
                self._makers.append(functools.partial(_make, cls, entry, where))
            else:
                raise ConfigError(f"{where} needs a class_name or an mcp.")

    async def make(self) -> dict[str, BaseTool]:
        """New tool objects by name, made in the event loop that will use them."""
        tools = [make() for make in self._makers]
        if twice := [name for name, count in Counter(tool.name for tool in tools).items() if count > 1]:
            raise ConfigError(f"Two tools are named {twice[0]}.")
        return {tool.name: tool for tool in tools}

    def close(self) -> None:
        while self._servers:
            self._servers.pop().close()


def _make(cls: Any, entry: dict[str, Any], where: str) -> BaseTool:
    try:
        schema = OpenAIFunctionToolSchema.model_validate(entry["tool_schema"]) if entry.get("tool_schema") else None
        return cls(config=copy.deepcopy(entry.get("config") or {}), tool_schema=schema)
    except Exception as error:  # It is the user's class.
        raise ConfigError(f"{where}: cannot make {entry['class_name']}: {' '.join(str(error).split())}") from error


def schemas_of(tools: dict[str, BaseTool]) -> list[dict[str, Any]]:
    """As the chat template gets them."""
    dumps = (tool.tool_schema.model_dump(exclude_unset=True, exclude_none=True) for tool in tools.values())  # type: ignore[union-attr]
    return [{"type": "function"} | dump for dump in dumps]
