"""Environments on OpenEnv's own base classes and server."""

import os

from fastmcp import FastMCP
from openenv.core.env_server.http_server import create_app
from openenv.core.env_server.interfaces import Environment
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation
from openenv.core.env_server.types import Action, Observation, State


class Doubling(MCPEnvironment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def __init__(self):
        server = FastMCP("doubling")

        @server.tool
        def double(x: int) -> int:
            """Twice a number."""
            return 2 * x

        super().__init__(server)

    def reset(self, seed=None, last=False, dies=False, **kwargs):
        self.last, self.dies = last, dies
        return Observation(metadata={"task": "Say ab"})

    async def step_async(self, action, **kwargs):
        observation = await super().step_async(action, **kwargs)
        if isinstance(action, CallToolAction):
            if self.dies:
                os._exit(1)
            observation.reward, observation.done = action.arguments["x"] / 10, self.last
        return observation

    def _step_impl(self, action, **kwargs):
        raise NotImplementedError


class Move(Action):
    row: int
    column: int


class Board(Observation):
    board: str


class Grid(Environment):
    state = State()

    def reset(self, seed=None, **kwargs):
        return Board(board=f"board {seed}", metadata={"solution": "hidden"})

    def step(self, action, **kwargs):
        return Board(board="over", reward=action.row * action.column, done=True)


tools = create_app(Doubling, CallToolAction, CallToolObservation, max_concurrent_envs=8)
grid = create_app(Grid, Move, Board)
