"""Models: what they are asked, the ways to reach them, and the one retry loop."""

from flowgraph.models.base import (
    Caller,
    InvalidReply,
    Message,
    Model,
    ModelError,
    OnToken,
    Reply,
    Request,
    ToolCall,
    ToolSpec,
)
from flowgraph.models.json_reply import read_json
from flowgraph.models.rate_limit import RateLimit
from flowgraph.models.resolve import resolve_model
from flowgraph.models.retry import call_model
from flowgraph.models.validation import check_schema, schema_errors

__all__ = [
    "Caller",
    "InvalidReply",
    "Message",
    "Model",
    "ModelError",
    "OnToken",
    "RateLimit",
    "Reply",
    "Request",
    "ToolCall",
    "ToolSpec",
    "call_model",
    "check_schema",
    "read_json",
    "resolve_model",
    "schema_errors",
]
