"""Agents: loops that run episodes with the policy, and the tools that they call."""

from hybridrl.agent import environments as _environments  # noqa: F401  It registers their loops.
from hybridrl.agent.episode import Episode, EpisodeOver, Outcome, Sample
from hybridrl.agent.loops import AGENT_LOOPS, AgentLoop, Workflow, register_agent_loop, register_workflow
from hybridrl.agent.policy import Policy, Reply
from hybridrl.agent.replies.formats import register_tool_format
from hybridrl.agent.replies.reader import parse_reply
from hybridrl.agent.replies.reading import ParsedReply, ToolCall
from hybridrl.agent.tools.base import BaseTool, OpenAIFunctionToolSchema, ToolResponse, rollout_trace_op
from hybridrl.agent.tools.functions import function_tool

__all__ = [
    "AGENT_LOOPS",
    "AgentLoop",
    "BaseTool",
    "Episode",
    "EpisodeOver",
    "OpenAIFunctionToolSchema",
    "Outcome",
    "ParsedReply",
    "Policy",
    "Reply",
    "Sample",
    "ToolCall",
    "ToolResponse",
    "Workflow",
    "function_tool",
    "parse_reply",
    "register_agent_loop",
    "register_tool_format",
    "register_workflow",
    "rollout_trace_op",
]
