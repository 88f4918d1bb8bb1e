"""A verifiers taskset with a tool server, two weighted rewards and a metric."""

import itertools

import verifiers.v1 as vf

__all__ = ["Doubling"]


class Tools(vf.Toolset[vf.SharedToolsetConfig]):
    TOOL_PREFIX = None

    @vf.tool
    def double(self, x: int) -> int:
        """Twice a number."""
        return 2 * x


class Data(vf.TaskData):
    number: int


class Task(vf.Task[Data]):
    @vf.reward(weight=0.1)
    async def result(self, trace: vf.Trace) -> float:
        return sum(float(message.content) for message in trace.tool_messages)

    @vf.reward(weight=10)
    async def number(self) -> float:
        return self.data.number

    @vf.metric
    async def calls(self, trace: vf.Trace) -> float:
        return len(trace.tool_messages)


class Config(vf.TasksetConfig):
    first: int = 0
    endless: bool = False


class Doubling(vf.Taskset[Task, Config]):
    @property
    def bounded(self):
        return not self.config.endless

    def load(self):
        numbers = itertools.islice(itertools.count(self.config.first), 20 if self.bounded else None)
        return (Task(Data(prompt="Say " + "ab" * (n % 4), number=n), self.config.task) for n in numbers)

    @classmethod
    def toolsets(cls, config):
        return [Tools(vf.SharedToolsetConfig())]


if __name__ == "__main__":
    Tools.run()
