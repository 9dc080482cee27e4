import os
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest

from provider import Answer, Fail, Provider
from store.support import sql

EXAMPLES = Path(__file__).parents[2] / "examples"
pytestmark = pytest.mark.skipif(os.name != "posix", reason="hands the server its socket")


@contextmanager
def serving(folder, model):
    """A function that sends a request to a real server, which is killed at the end."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-m", "uvicorn", "--app-dir", EXAMPLES, "--fd", str(listener.fileno())]
        env = os.environ | {"FLOWGRAPH_MODEL": model, "DESK_STAFF_TOKEN": "staff"}
        server = subprocess.Popen([*command, "support_desk:app"], cwd=folder, env=env, pass_fds=[listener.fileno()])
        address = f"http://127.0.0.1:{listener.getsockname()[1]}"

    def send(token, path, **body):
        headers = {"Authorization": f"Bearer {token}"}
        method = "POST" if body else "GET"
        return httpx.request(method, address + path, json=body or None, headers=headers, timeout=120, trust_env=False)

    try:
        yield send
    finally:
        server.kill()
        server.wait()


def test_a_refund_waits_for_approval_across_a_restart(tmp_path):
    outages = []

    def clerk(seen):
        if outages:
            return outages.pop()
        if seen.body["messages"][-1]["role"] == "tool":
            return seen.prompt
        asked = seen.prompt.rpartition("<task>")[2].removesuffix("</task>").split()
        if asked[0] == "refund":
            return Answer(calls=[("refund", {"order_id": int(asked[1]), "amount": int(asked[2])})])
        return Answer(calls=[("list_orders", {})]) if asked[0] == "orders" else "You are welcome."

    def refunds():
        return sql(tmp_path / "shop.db", "SELECT order_id, amount FROM refunds ORDER BY 1")

    with Provider(clerk) as provider:
        with serving(tmp_path, provider.model) as send:
            mine, theirs = (send(token, "/chat", text="orders").json()["reply"] for token in ("demo-1", "demo-2"))
            assert ("kettle" in mine, "mug" in mine, "mug" in theirs) == (True, False, True)
            assert "no such order" in send("demo-2", "/chat", text="refund 1 5").json()["reply"]
            assert send("demo-2", "/chat", text="refund 2 9").json()["reply"] == "Refunded $9."
            assert send("demo-1", "/chat", text="refund 1 80").json() == {"status": "paused", "reply": None}
            assert "kettle" in provider.requests[-1].prompt  # from the turn before
            assert send("demo-1", "/chat", text="well?").status_code == 409
        assert refunds() == [(2, 9)]

        calls = len(provider.requests)
        with serving(tmp_path, provider.model) as send:
            (request,) = send("staff", "/approvals").json()
            assert (request["customer"], request["amount"]) == ("customer-1", 80)
            path = f"/approvals/{request['id']}"
            assert send("demo-1", path, approve=True).status_code == 403
            outages.append(Fail(400))
            assert send("staff", path, approve=True).status_code == 502  # the refund is made, and the model then fails
            assert send("staff", path, approve=True).json() == {"status": "completed", "reply": "Refunded $80."}
            assert send("staff", path, approve=True).status_code == 404
            assert len(provider.requests) == calls + 2

            send("demo-1", "/chat", text="refund 1 70")
            (request,) = send("staff", "/approvals").json()
            refused = send("staff", f"/approvals/{request['id']}", approve=False, reason="Paid before.")
            assert "Paid before." in refused.json()["reply"]
            assert [message["role"] for message in send("demo-1", "/chat").json()] == ["user", "assistant"] * 3

    assert refunds() == [(1, 80), (2, 9)]
    assert not any(b"customer-1" in file.read_bytes() for file in tmp_path.glob("runs.db*") if file.is_file())
    assert not any("customer-1" in str(seen.body) for seen in provider.requests)
