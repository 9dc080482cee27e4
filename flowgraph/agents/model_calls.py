"""One agent's model calls within a run: counted, limited, streamed, stored and cached."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from flowgraph.common.usage import Usage
from flowgraph.durable.places import place_of
from flowgraph.integrations.otel.calls import traced_reply
from flowgraph.models import InvalidReply, Model, ModelError, OnToken, RateLimit, Reply, Request, call_model
from flowgraph.models.local.model import LocalModel
from flowgraph.runtime.executors import Host, WorkerLost
from flowgraph.runtime.job import Job
from flowgraph.values.digests import digest

T = TypeVar("T")
_UNANSWERED = Usage(calls=1)


async def _on_host(host: Any, model: Model, request: Request, on_token: OnToken | None) -> Reply:
    try:
        reply: Reply = await host.call_resident(model.name, model.complete, request, on_token)
    except WorkerLost as error:
        raise ModelError(str(error), retryable=True) from error
    return reply


class ModelCalls:
    def __init__(self, job: Job, model: Model, endpoint: str | None, retries: int, rate_limit: RateLimit | None):
        self._job = job
        self._model = model
        self._endpoint = endpoint
        self._retries = retries
        self._rate_limit = rate_limit
        self._sent_any = False
        self.key = b""  # of the last turn
        self._messages_in_key = 0

    async def ask(self, request: Request, accept: Callable[[Reply], T], repairs: int | None) -> tuple[Reply, T]:
        job = self._job
        journal, cache = job.run.journal, job.run.cache
        if journal or cache:
            self._extend_key(request)
            stored = journal.get(self.key) if journal else None
            record = stored or (cache.cached_reply(self._cache_key) if cache else None)
            if record and (replayed := await self._replay(record, accept, paid_here=bool(stored))):
                if journal and not stored:
                    journal.put_turn(self.key, job.node.name, record | {"usage": Usage().to_dict()})
                return replayed
        reply, value = await call_model(
            self._model, request, self, retries=self._retries, accept=accept, repairs=repairs,
            rate_limit=self._rate_limit,
        )  # fmt: skip
        if journal or cache:
            # Only a reply that was accepted is kept, so that a resume after bad replies asks again.
            record = {"message": reply.message, "usage": reply.usage.to_dict(), "finish_reason": reply.finish_reason}
            if journal:
                journal.put_turn(self.key, job.node.name, record)
            if cache:
                cache.cache_reply(self._cache_key, record)
        return reply, value

    def _extend_key(self, request: Request) -> None:
        """Each turn's key builds on the one before, so that a long conversation is hashed once."""
        if not self.key:
            tools = [(tool.name, tool.description, tool.parameters) for tool in request.tools]
            settings = (request.schema, request.temperature, request.max_tokens, dict(request.options))
            self.key = digest(place_of(self._job), self._model.name, tools, settings)
        self.key = digest(self.key.hex(), request.messages[self._messages_in_key :])
        if not self._messages_in_key and (journal := self._job.run.journal):
            journal.begin_step(self._job, self.key.hex(), None)
        self._messages_in_key = len(request.messages)

    @property
    def _cache_key(self) -> bytes:
        return digest(self.key.hex(), self._endpoint)

    async def _replay(
        self, record: dict[str, Any], accept: Callable[[Reply], T], paid_here: bool
    ) -> tuple[Reply, T] | None:
        reply = Reply(record["message"], Usage.from_dict(record["usage"]), record["finish_reason"])
        try:
            value = accept(reply)
        except InvalidReply:  # the checks on it have changed since
            return None
        job = self._job
        job.replayed = not self._sent_any
        if paid_here:
            job.usage += reply.usage  # the step shows what it cost, and the run only what it spends now
        self._note(reply)
        if reply.text and job.run.streams:
            await self._on_token(reply.text)
        return reply, value

    async def attempt(self, model: Model, request: Request) -> Reply:
        job = self._job
        if self._sent_any or job.replayed:  # a step that had its slot when the run was stopped still makes one call
            job.check_not_stopped()
        job.run.admit_call(job)
        self._sent_any, job.replayed = True, False
        usage, estimate = _UNANSWERED, None
        try:
            on_token, executor, spans = self._on_token if job.run.streams else None, job.run.executor, job.run.spans
            hosted = executor and isinstance(model, LocalModel) and isinstance(executor, Host)
            completing = _on_host(executor, model, request, on_token) if hosted else model.complete(request, on_token)
            reply = await (traced_reply(spans, model, request, completing) if spans else completing)
            usage = reply.usage
            if usage.cost is None and reply.finish_reason is None:
                estimate = model.estimated_cost(request, reply)
        finally:
            job.run.spend(job, usage, estimate)
        self._note(reply)
        return reply

    def _note(self, reply: Reply) -> None:
        calls = [{"name": call.name, "arguments": call.arguments} for call in reply.tool_calls]
        self._job.note("reply", text=reply.text, tool_calls=calls, finish_reason=reply.finish_reason)

    def _on_token(self, text: str) -> Awaitable[None]:
        return self._job.emit("token", text=text)

    async def retrying(self, error: Exception) -> None:
        await self._job.report("retry", error=str(error))

    def wait(self, waiting: Awaitable[T], *, queued: bool = False) -> Any:
        return self._job.wait(waiting, queued=queued)
