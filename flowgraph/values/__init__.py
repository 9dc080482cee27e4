"""What may pass between steps: how a value is copied, stored, compared and shown."""

from flowgraph.values.codec import decode, encode
from flowgraph.values.errors import Unreadable, Unstorable

__all__ = ["Unreadable", "Unstorable", "decode", "encode"]
