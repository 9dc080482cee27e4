"""One agent's model calls within a run: counted, limited, streamed, stored and cached."""

import json
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Generic, TypeVar

from flowgraph.common import plugins
from flowgraph.durable.cache import Cache
from flowgraph.durable.work import Work
from flowgraph.models import InvalidReply, Model, ModelError, OnToken, RateLimit, Reply, Request, call_model
from flowgraph.models.local.model import LocalModel
from flowgraph.runs.tracer import Tracer
from flowgraph.runtime.executors import Host, WorkerLost
from flowgraph.runtime.scheduler import Job
from flowgraph.runtime.usage import Usage
from flowgraph.values.digests import Digests, digest
from flowgraph.values.errors import Unreadable

T = TypeVar("T")

_UNANSWERED = Usage(calls=1)


class ModelCalls:
    """The retry loop's `Caller` for one job."""

    def __init__(self, job: Job, model: Model, retries: int, rate_limit: RateLimit | None) -> None:
        self.job = job
        self.model = model
        self._retries = retries
        self._rate_limit = rate_limit
        self._sent_any = False

    async def ask(self, request: Request, accept: Callable[[Reply], T], repairs: int | None) -> tuple[Reply, T]:
        return await call_model(
            self.model, request, self, retries=self._retries, accept=accept, repairs=repairs,
            rate_limit=self._rate_limit,
        )  # fmt: skip

    async def attempt(self, model: Model, request: Request) -> Reply:
        job, run = self.job, self.job.run
        if self._sent_any or job.replayed:  # a step that had its slot when the run was stopped still makes one call
            await job.keep_pace()
            job.check_not_stopped()
        job.admit_call()
        self._sent_any, job.replayed = True, False
        usage, estimate = _UNANSWERED, None
        try:
            on_token, tracer = self._on_token if run.readers else None, run.attached.get(Tracer)
            if run.executor and isinstance(model, LocalModel) and isinstance(run.executor, Host):
                completing = _on_host(run.executor, model, request, on_token)
            else:
                completing = model.complete(request, on_token)
            reply: Reply = await (tracer.around_model_call(model, request, completing) if tracer else completing)
            usage = reply.usage
            if usage.cost is None and reply.finish_reason is None:
                estimate = model.estimated_cost(request, reply)
        finally:
            job.spend(usage, estimate)
        self._note(reply)
        return reply

    def show_replayed(self, reply: Reply) -> None:
        self.job.replayed = not self._sent_any
        self._note(reply)
        if reply.text and self.job.run.readers:
            self.job.tell("token", text=reply.text)

    def _note(self, reply: Reply) -> None:
        calls = [{"name": call.name, "arguments": call.arguments} for call in reply.tool_calls]
        self.job.note("reply", text=reply.text, tool_calls=calls, finish_reason=reply.finish_reason)

    def _on_token(self, text: str) -> Awaitable[None]:
        self.job.tell("token", text=text)
        return self.job.keep_pace(starting=False)

    async def retrying(self, error: Exception) -> None:
        self.job.note("retry", error=str(error))

    def wait(self, waiting: Awaitable[T], *, queued: bool = False) -> Any:
        return self.job.wait(waiting, queued=queued)


async def _on_host(host: Host, model: Model, request: Request, on_token: OnToken | None) -> Reply:
    try:
        reply: Reply = await host.call_resident(model.name, model.complete, request, on_token)
    except WorkerLost as error:
        raise ModelError(str(error), retryable=True) from error
    return reply


class ModelTurn(Work[tuple[Reply, T]], Generic[T]):
    """One reply, and what `accept` made of it. Only an accepted one is kept, so a resume after bad ones asks again."""

    kind = "turn"
    request: Request

    def __init__(
        self,
        calls: ModelCalls,
        definition: Callable[[], str],
        heard: Callable[[], Sequence[Any]],
        before: "ModelTurn[Any] | None",
        accept: Callable[[Reply], T],
        repairs: int | None,
    ) -> None:
        """`heard` gives the user's data that has joined the conversation since the turn `before`."""
        super().__init__(calls.job)
        self.calls = calls
        self.before = before
        self.number: int = before.number + 1 if before else 0
        self.suffix = f"/turn:{self.number}"
        self._definition, self.heard, self._accept, self._repairs = definition, heard, accept, repairs
        self._given = ""

    def definition(self) -> str:
        return self._definition()

    def given(self, digests: Digests) -> str:
        """Each turn's builds on the one before, so that a long conversation is hashed once."""
        if not self._given:
            self._given = digest(self.before and self.before._given, *map(digests.of, self.heard())).hex()
        return self._given

    async def perform(self) -> tuple[Reply, T]:
        cache: Cache | None = self.job.run.attached.get(Cache)
        if cache is None:
            return await self.calls.ask(self.request, self._accept, self._repairs)
        key = self._key_in_cache()
        if cached := await self._from_cache(cache, key):
            self.calls.show_replayed(cached[0])
            return cached
        reply, value = await self.calls.ask(self.request, self._accept, self._repairs)
        await cache.keep(key, _described(reply))
        return reply, value

    async def _from_cache(self, cache: Cache, key: bytes) -> tuple[Reply, T] | None:
        described = await cache.reply(key)
        if not described and cache.store.has_old_replies:
            described = await plugins.format_1().cached_reply(self, cache)
        try:
            return self._read(described | {"usage": Usage().to_dict()}) if described else None  # this run paid nothing
        except Unreadable:
            return None

    def _key_in_cache(self) -> bytes:
        """Unlike a record, a cached reply serves other runs and other releases, so it goes by the exact request."""
        request, model = self.request, self.calls.model
        tools = [(tool.name, tool.description, tool.parameters) for tool in request.tools]
        settings = (request.schema, request.temperature, request.max_tokens, dict(request.options))
        return digest(self.place, model.name, model.server, tools, settings, request.messages)

    def encode(self, value: tuple[Reply, T]) -> str:
        return json.dumps(_described(value[0]))

    def decode(self, text: str) -> tuple[Reply, T]:
        return self._read(json.loads(text))

    def _read(self, described: dict[str, Any]) -> tuple[Reply, T]:
        reply = Reply(described["message"], Usage.from_dict(described["usage"]), described["finish_reason"])
        try:
            return reply, self._accept(reply)
        except InvalidReply as error:
            raise Unreadable("The checks on the reply have changed since it was stored.") from error

    def replayed(self, value: tuple[Reply, T]) -> None:
        self.job.usage += value[0].usage  # the step shows what it cost, and the run only what it spends now
        self.calls.show_replayed(value[0])


def _described(reply: Reply) -> dict[str, Any]:
    return {"message": reply.message, "usage": reply.usage.to_dict(), "finish_reason": reply.finish_reason}
