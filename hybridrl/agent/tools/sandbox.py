"""A client of a code sandbox with SandboxFusion's API. The model's code runs there, and never in our processes."""

import asyncio
import json
from typing import Any, NamedTuple

import aiohttp

from hybridrl.agent.tools.functions import FunctionTool
from hybridrl.reward.chat_client import read_text

_ATTEMPTS = 3


class CodeResult(NamedTuple):
    passed: bool
    stdout: str
    stderr: str


async def run_code(url: str, code: str, language: str = "python", timeout: float = 10, stdin: str = "") -> CodeResult:
    """`url` is that of the `run_code` route. A fault of the service is raised, and never taken for the code's."""
    body = {"code": code, "language": language, "stdin": stdin, "run_timeout": timeout, "compile_timeout": timeout}
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=2 * timeout + 30)) as http:
        for attempt in range(_ATTEMPTS):
            await asyncio.sleep(attempt)
            try:
                async with http.post(url, json=body, raise_for_status=True) as answer:
                    result = json.loads(await read_text(answer))
                if result["status"] in ("Success", "Failed"):
                    stage = result.get("run_result") or result.get("compile_result") or {}
                    late = "The time limit was exceeded." if stage.get("status") == "TimeLimitExceeded" else ""
                    stdout, stderr = stage.get("stdout") or "", stage.get("stderr") or late
                    return CodeResult(result["status"] == "Success", stdout, stderr)
                problem = str(result.get("message"))
            except (aiohttp.ClientError, TimeoutError, ValueError, LookupError, TypeError) as error:
                problem = f"{type(error).__name__}: {error}"
    raise ConnectionError(f"The sandbox failed ({problem[:200]}).")


class SandboxTool(FunctionTool):
    """`config` has `sandbox_fusion_url`, `default_language`, `default_timeout` and `num_workers`, as in verl."""

    def __init__(self, config: dict[str, Any], tool_schema: Any) -> None:
        if not (url := config.get("sandbox_fusion_url")):
            raise ValueError("its config needs a sandbox_fusion_url")
        language, timeout = config.get("default_language", "python"), config.get("default_timeout", 10)
        self.room = asyncio.Semaphore(config.get("num_workers", 16))

        async def code_interpreter(code: str) -> str:
            """Run a program, and return what it prints."""
            result = await run_code(url, code, language, timeout)
            return result.stdout + result.stderr

        super().__init__(code_interpreter, schema=tool_schema)
