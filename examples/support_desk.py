"""A support desk: customers chat with an agent, and a large refund waits for staff, even across a restart.

    pip install fastapi uvicorn
    export FLOWGRAPH_MODEL=gpt-5.4-mini DESK_STAFF_TOKEN=choose-one
    uvicorn --app-dir examples support_desk:app

    curl localhost:8000/chat -H 'Authorization: Bearer demo-1' --json '{"text": "Please refund my kettle."}'
    curl localhost:8000/approvals -H 'Authorization: Bearer choose-one'
    curl localhost:8000/approvals/ID -H 'Authorization: Bearer choose-one' --json '{"approve": true}'

It keeps shop.db and runs.db in the working folder.
"""

import asyncio
import hashlib
import json
import os
import secrets
import sqlite3
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from typing import Annotated

from fastapi import Depends, FastAPI, HTTPException
from fastapi.responses import JSONResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from pydantic import BaseModel

from flowgraph import Agent, Context, Flow, Reject, RunError, ToolError, tool

STORE = "runs.db"
STAFF_TOKEN = os.environ["DESK_STAFF_TOKEN"]
CUSTOMERS = {"demo-1": "customer-1", "demo-2": "customer-2"}  # by token, in place of a real sign-in
SHOP = """
CREATE TABLE IF NOT EXISTS orders (id INTEGER PRIMARY KEY, customer TEXT, item TEXT, price INTEGER);
CREATE TABLE IF NOT EXISTS refunds (key TEXT PRIMARY KEY, order_id INTEGER, amount INTEGER);
CREATE TABLE IF NOT EXISTS chats (customer TEXT PRIMARY KEY, history TEXT, run_id TEXT, pending TEXT);
INSERT OR IGNORE INTO orders VALUES (1, 'customer-1', 'kettle', 80), (2, 'customer-2', 'mug', 9);
"""


@dataclass
class Visit:
    """One request's `deps`. The model never sees it, so it cannot ask for another customer's orders."""

    customer: str
    shop: sqlite3.Connection


async def list_orders(context: Context[Visit]) -> list[dict]:
    """The customer's orders, with their prices in dollars."""
    visit = context.deps
    rows = visit.shop.execute("SELECT id, item, price FROM orders WHERE customer = ?", [visit.customer])
    return [dict(row) for row in rows]


@tool(approval=lambda amount: amount > 20)
async def refund(order_id: int, amount: int, context: Context[Visit]) -> str:
    """Pay back some or all of an order's price, in dollars. An order can be refunded once."""
    visit = context.deps
    if not any(order["id"] == order_id and 0 < amount <= order["price"] for order in await list_orders(context)):
        raise ToolError("The customer has no such order, or the amount is not within its price.")
    # If the server dies between this write and the store's, the call is made again, with the same key.
    if visit.shop.execute("SELECT 1 FROM refunds WHERE order_id = ? AND key != ?", [order_id, context.key]).fetchone():
        raise ToolError("That order has already been refunded.")
    visit.shop.execute("INSERT OR IGNORE INTO refunds VALUES (?, ?, ?)", [context.key, order_id, amount])
    return f"Refunded ${amount}."


clerk = Agent(name="clerk", system_prompt="Help the shop's customer. Be brief.", tools=[list_orders, refund])
desk = Flow("clerk", [clerk])

shop = sqlite3.connect("shop.db", isolation_level=None, check_same_thread=False)
shop.row_factory = sqlite3.Row
shop.executescript(SHOP)
turn_locks = defaultdict(asyncio.Lock)  # a customer's turns go one at a time
one_decision_at_a_time = asyncio.Lock()
app = FastAPI()
Bearer = Annotated[HTTPAuthorizationCredentials, Depends(HTTPBearer())]


class Message(BaseModel):
    text: str


class Decision(BaseModel):
    approve: bool
    reason: str = ""


def signed_in(bearer: Bearer) -> str:
    if bearer.credentials not in CUSTOMERS:
        raise HTTPException(401, "Unknown customer.")
    return CUSTOMERS[bearer.credentials]


def staff_only(bearer: Bearer) -> None:
    if not secrets.compare_digest(bearer.credentials.encode(), STAFF_TOKEN.encode()):
        raise HTTPException(403, "For staff only.")


def chat_of(customer: str) -> dict:
    row = shop.execute("SELECT history, pending FROM chats WHERE customer = ?", [customer]).fetchone()
    return {name: json.loads(row[name]) if row else [] for name in ("history", "pending")}


def end_turn(customer: str, result) -> dict:
    pending = [{"id": request.id, "customer": customer, **request.input} for request in result.pending]
    row = [customer, json.dumps(result.history), result.run_id, json.dumps(pending)]
    shop.execute("INSERT OR REPLACE INTO chats VALUES (?, ?, ?, ?)", row)
    return {"status": result.status, "reply": result.output}


@app.exception_handler(RunError)
async def run_failed(request, error):
    return JSONResponse({"detail": "That did not go through. Send it again."}, 502)


@app.get("/chat")
async def read_chat(customer: Annotated[str, Depends(signed_in)]):
    return chat_of(customer)["history"]


@app.post("/chat")
async def chat(message: Message, customer: Annotated[str, Depends(signed_in)]):
    async with turn_locks[customer]:
        so_far = chat_of(customer)
        if so_far["pending"]:
            raise HTTPException(409, "A refund is waiting for our staff.")
        # A message that is sent again after a failure names the same run, and carries it on.
        run_id = hashlib.sha256(json.dumps([customer, so_far["history"], message.text]).encode()).hexdigest()[:16]
        options = {"history": so_far["history"], "deps": Visit(customer, shop), "store": STORE, "run_id": run_id}
        return end_turn(customer, await desk.arun(message.text, **options))


@app.get("/approvals", dependencies=[Depends(staff_only)])
async def approvals():
    return [request for row in shop.execute("SELECT pending FROM chats") for request in json.loads(row["pending"])]


@app.post("/approvals/{request_id}", dependencies=[Depends(staff_only)])
async def decide(request_id: str, decision: Decision):
    query = "SELECT customer, run_id FROM chats, json_each(pending) WHERE json_extract(value, '$.id') = ?"
    async with one_decision_at_a_time:
        if not (found := shop.execute(query, [request_id]).fetchone()):
            raise HTTPException(404, "No such request is waiting.")
        customer, run_id = found
        resume = partial(desk.aresume, run_id, STORE, deps=Visit(customer, shop))
        try:
            return end_turn(customer, await resume({request_id: decision.approve or Reject(decision.reason)}))
        except ValueError:  # an earlier attempt stored its answer and then failed, and that answer stands
            end_turn(customer, await resume())
            raise HTTPException(409, "That request was already answered.") from None
