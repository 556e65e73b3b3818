"""What an editor shows, asked of the real pyright language server."""

import itertools
import json
import os
import subprocess
import sys
import threading

import pytest
from checkers import TIMEOUT_S

SOURCE = '''\
from torch import Tensor
from tensordict import TensorClass, TypedTensorDict, key_of

class Obs(TensorClass):
    """One observation."""

    pixels: Tensor
    """The camera image."""

class State(TypedTensorDict):
    obs: Obs
    reward: Tensor

def use(obs: Obs, state: State) -> None:
    obs.pixels
    obs.reshape(2)
    obs.batch_size
    state.reward
    state[0].to("cpu").obs.pixels
    key_of(State, lambda s: s.obs.pixels)
    Obs()
    State()
'''


class LanguageServer:
    def __init__(self, process, folder):
        self.process = process
        self.ids = itertools.count()
        path = folder / "program.py"
        path.write_text(SOURCE)
        self.uri = path.as_uri()
        capabilities = {"workspace": {"configuration": True}}
        self.request("initialize", rootUri=folder.as_uri(), capabilities=capabilities)
        self.send(method="initialized", params={})
        document = {"uri": self.uri, "languageId": "python", "version": 1, "text": SOURCE}
        self.send(method="textDocument/didOpen", params={"textDocument": document})

    def send(self, **message):
        body = json.dumps({"jsonrpc": "2.0", **message}).encode()
        self.process.stdin.write(b"Content-Length: %d\r\n\r\n%s" % (len(body), body))
        self.process.stdin.flush()

    def receive(self):
        lines = iter(lambda: self.process.stdout.readline().strip(), b"")
        headers = dict(line.split(b": ") for line in lines)
        assert headers, "the language server has stopped"
        return json.loads(self.process.stdout.read(int(headers[b"Content-Length"])))

    def request(self, method, **params):
        request_id = next(self.ids)
        self.send(id=request_id, method=method, params=params)
        while True:
            message = self.receive()
            if "method" not in message and message["id"] == request_id:
                return message["result"]
            if message.get("method") == "workspace/configuration":
                settings = {"python": {"pythonPath": sys.executable}}
                items = message["params"]["items"]
                self.send(id=message["id"], result=[settings.get(i["section"]) for i in items])

    def ask(self, method, before):
        """Send a request for the place where the text `before` last ends."""
        lines = SOURCE[: SOURCE.rindex(before) + len(before)].split("\n")
        position = {"line": len(lines) - 1, "character": len(lines[-1])}
        return self.request(
            f"textDocument/{method}", textDocument={"uri": self.uri}, position=position
        )

    def completions(self, before):
        items = self.ask("completion", before)["items"]
        return [item["label"] for item in sorted(items, key=lambda item: item["sortText"])]

    def hover(self, before):
        return self.ask("hover", before)["contents"]["value"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("editor")
    with subprocess.Popen(
        [sys.executable, "-m", "pyright.langserver", "--stdio"],
        cwd=folder,
        env={**os.environ, "PYRIGHT_PYTHON_IGNORE_WARNINGS": "1"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as process:
        # The server exits when its input closes, which also ends a read that hangs.
        watchdog = threading.Timer(TIMEOUT_S, process.stdin.close)
        watchdog.start()
        try:
            yield LanguageServer(process, folder)
        finally:
            watchdog.cancel()


@pytest.mark.parametrize(
    ("before", "field"),
    [
        ("    obs.", "pixels"),
        ("    state.", "reward"),
        ('to("cpu").obs.', "pixels"),
        ("lambda s: s.obs.", "pixels"),
    ],
)
def test_members_complete_with_pseudo_fields_last(server, before, field):
    labels = server.completions(before)
    assert {field, "batch_size", "reshape"} <= set(labels)
    assert "lock" not in labels
    public = [label for label in labels if not label.startswith("_")]
    assert labels[: len(public)] == public


@pytest.mark.parametrize(("before", "field"), [("Obs(", "pixels="), ("State(", "reward=")])
def test_constructor_keywords_complete(server, before, field):
    keywords = [label for label in server.completions(before) if label.endswith("=")]
    assert {field, "batch_size=", "device=", "names=", "lock="} <= set(keywords)
    assert not [label for label in keywords if label.startswith("_")]


def test_the_signature_starts_with_the_fields(server):
    (signature,) = server.ask("signatureHelp", "Obs(")["signatures"]
    assert signature["label"].startswith("(pixels: Tensor, *, batch_size:")


@pytest.mark.parametrize(
    ("before", "expected"),
    [
        ("    obs.pix", ["pixels: Tensor", "The camera image."]),
        ("    obs.batch_", ["batch_size: Size"]),
        ("    Ob", ["pixels: Tensor", "One observation."]),
        ("(TensorCl", ["A dataclass of tensors"]),
        ("(TypedTensorD", ["A tensordict with declared fields"]),
    ],
)
def test_hover(server, before, expected):
    text = server.hover(before)
    assert [part for part in expected if part not in text] == [], text
    assert "__keyword" not in text


def test_hover_shows_the_docstring_of_an_inherited_operation(server):
    from tensordict import TensorClass

    text = server.hover("obs.resh")
    assert "-> Obs" in text
    assert TensorClass.reshape.__doc__.splitlines()[0] in text
