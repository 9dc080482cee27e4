"""Pictures and PDFs, from the user's code to the provider."""

import base64
import dataclasses
from typing import Any

import pytest
from pydantic import BaseModel

from flowgraph import Agent, File, Flow, RunError
from flowgraph.testing import ScriptedModel
from provider import Provider

PNG, PDF = b"\x89PNG\r\n\x1a\n" + bytes(range(40)), b"%PDF-1.7\nsome pages"
PICTURE = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{base64.b64encode(PNG).decode()}"}}
PDF_URL = f"data:application/pdf;base64,{base64.b64encode(PDF).decode()}"


class Scan(BaseModel):
    page: File


class Raw(BaseModel):
    page: bytes


@dataclasses.dataclass
class Loose:
    page: Any


def text(words):
    return {"type": "text", "text": words}


def content_for(task, **settings):
    model = ScriptedModel()
    Agent(name="a", model=model, **settings).run(task)
    return model.requests[0].messages[0]["content"]


@pytest.mark.parametrize(
    "task", [{"page": File(PNG)}, {"page": PNG}, Scan(page=File(PNG)), Raw(page=PNG), Loose(bytearray(PNG))], ids=type
)
def test_a_picture_is_sent_where_it_stands(task):
    assert content_for(task) == [text('{"page": '), PICTURE, text("}")]
    assert content_for(task, prompt="Read {task.page} aloud.") == [text("Read "), PICTURE, text(" aloud.")]


def test_a_pdf_inside_a_model_is_not_taken_for_text():
    assert content_for(Raw(page=PDF))[1]["file"]["file_data"] == PDF_URL


def test_a_path_or_an_address_in_text_stays_text(tmp_path):
    (path := tmp_path / "a.png").write_bytes(PNG)
    assert content_for(str(path)) == str(path)
    assert content_for([path]) == f'["{path}"]'


def test_a_model_cannot_be_asked_for_a_file():
    def read(page: File) -> str:
        return "read"

    for settings in ({"output": Scan}, {"tools": [read]}):
        with pytest.raises(ValueError, match="cannot give a File"):
            Agent(name="a", **settings)


@pytest.mark.parametrize("fast_path", ["1", "0"])
def test_files_reach_the_provider_under_their_real_types(tmp_path, monkeypatch, fast_path):
    monkeypatch.setenv("FLOWGRAPH_FAST_PATH", fast_path)
    (tmp_path / "photo.jpg").write_bytes(PNG)
    with Provider() as server:
        url = f"{server.origin}/cat.png"
        Agent(name="a", model=server.model).run([File(PDF), File(url)], images=[tmp_path / "photo.jpg"])
    (request,) = server.requests
    _, pdf, _, linked, _, picture = request.body["messages"][0]["content"]
    assert (pdf["file"]["file_data"], linked["image_url"]["url"], picture) == (PDF_URL, url, PICTURE)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda folder: File(folder / "notes.png"), "notes.png is not a PNG"),
        (lambda folder: File(folder / "gone.png"), "cannot read the file"),
        (lambda folder: File(folder), "cannot read the file"),
        (lambda _: File(b"text"), "The data is not a PNG"),
        (lambda _: File(PNG, media_type="image/jpeg"), "is image/png, and not image/jpeg"),
        (lambda _: File(b"text", media_type="text/plain"), "a picture or a PDF"),
        (lambda _: File("http://127.0.0.1/a.pdf"), "Download it"),
    ],
)
def test_what_is_no_picture_or_pdf_is_refused(make, cause, tmp_path):
    (tmp_path / "notes.png").write_text("private notes")
    with pytest.raises(ValueError, match=cause):
        make(tmp_path)


def test_a_step_that_takes_only_text_refuses_a_file():
    with pytest.raises(RunError, match=r"takes only text.*File\(image/png, 48 bytes"):
        Flow("swarm(echo)", {"echo": lambda text: text}).run(File(PNG))
