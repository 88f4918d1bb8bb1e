"""The policy behind the APIs that agents are written for: OpenAI's Chat Completions and Responses, and Anthropic's."""

from hybridrl.agent.endpoint.conversation import Conversation
from hybridrl.agent.endpoint.question import Question
from hybridrl.agent.endpoint.server import Endpoint

__all__ = ["Conversation", "Endpoint", "Question"]
