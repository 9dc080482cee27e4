"""The blocks. Each module has one block's options, its checks, and how it grows the graph."""

from flowgraph.blocks.each import Each
from flowgraph.blocks.loop import Loop
from flowgraph.blocks.plan import plan_block
from flowgraph.blocks.route import Route
from flowgraph.blocks.swarm import SwarmBlock
from flowgraph.blocks.try_else import Try
from flowgraph.compiler.lower import BlockBuilder

BLOCKS: dict[str, BlockBuilder] = {
    "each": Each,
    "route": Route,
    "loop": Loop,
    "try": Try,
    "swarm": SwarmBlock,
    "plan": plan_block,
}
