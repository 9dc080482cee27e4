import asyncio

from flowgraph import Agent


def agents(names, **settings):
    return [Agent(name=name, **settings) for name in names.split()]


def schema(**properties):
    """`schema(files=list, ok=bool)`"""
    kinds = {list: "array", bool: "boolean", str: "string", int: "integer"}
    fields = {name: {"type": kinds[kind]} for name, kind in properties.items()}
    return {"type": "object", "properties": fields, "required": list(fields)}


class Gauge:
    """Counts how many calls are under way at once."""

    def __init__(self, seconds=0.01):
        self.seconds = seconds
        self.now = self.peak = self.calls = 0

    async def __call__(self, value):
        self.now += 1
        self.calls += 1
        self.peak = max(self.peak, self.now)
        try:
            await asyncio.sleep(self.seconds)
        finally:
            self.now -= 1
        return value

    async def reply(self, request):
        return await self(f"{request.agent} on {request.prompt}")
