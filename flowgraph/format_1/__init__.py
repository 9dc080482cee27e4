"""Finds the records that flowgraph 0.1 wrote, by making their keys as that release did.

A key of format 1 is one digest of a step's place, its definition and its input, with prompts as they were sent. So this
package keeps that release's wording and rules, and none of them may ever change. The rest of flowgraph is free to.
"""

from flowgraph.format_1.cache import cached_reply
from flowgraph.format_1.records import OldRecords

__all__ = ["OldRecords", "cached_reply"]
