"""`vkinfer serve`."""

import os
import re
import signal
import socket
import subprocess
import sys
from unittest import mock

import pytest

from tests.support.seq2seq import write_whisper
from tests.support.serving import connect, send, write_chat_model, write_encoder
from vkinfer import OutOfMemoryError
from vkinfer.cli.main import main
from vkinfer.runtime.memory.weights import Weights


def test_another_address_is_refused_before_anything_is_bound_or_loaded(capsys, monkeypatch):
    monkeypatch.delenv("VKINFER_API_KEY", raising=False)
    with mock.patch("socket.create_server", side_effect=AssertionError):
        assert main(["serve", "missing", "--host", "0.0.0.0"]) == 1
    assert "needs an API key: set VKINFER_API_KEY" in capsys.readouterr().err


def test_a_taken_port_and_a_missing_extra_are_named(capsys, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", "missing", "--port", str(taken.getsockname()[1])]) == 1
    assert "cannot listen on port" in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    monkeypatch.delitem(sys.modules, "vkinfer.serving.server")
    assert main(["serve", "missing"]) == 1
    assert 'needs uvicorn: pip install "vkinfer[serve]"' in capsys.readouterr().err


@pytest.mark.parametrize("write", [write_chat_model, write_encoder, write_whisper])
def test_weights_that_do_not_fit_end_it_before_it_serves(tmp_path, capsys, device, write):
    full = mock.patch.object(Weights, "_upload", side_effect=OutOfMemoryError("the device is full"))
    with full, mock.patch("vkinfer.serving.server.make_server", side_effect=AssertionError):
        assert main(["serve", str(write(tmp_path)), "--port", "0"]) == 1
    out, err = capsys.readouterr()
    assert not out
    assert "the device is full" in err


@pytest.mark.slow
@pytest.mark.device
@pytest.mark.skipif(sys.platform == "win32", reason="it sends SIGINT")
def test_it_serves_with_the_key_from_the_environment_until_ctrl_c(tmp_path):
    # A shell's background jobs inherit SIGINT as ignored.
    start = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler); from vkinfer.cli.main import main"
    command = [
        sys.executable,
        "-c",
        f"{start}; raise SystemExit(main())",
        "serve",
        write_encoder(tmp_path / "a modèl"),
        "--port",
        "0",
    ]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"}
    with subprocess.Popen(command, env=os.environ | {"VKINFER_API_KEY": "secret"}, **pipes) as process:
        try:
            url, port = re.search(r"a modèl at (http://127.0.0.1:(\d+)/v1)", process.stdout.readline()).groups()
            head = b"POST /v1/embeddings HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n"
            with send(int(port), head + b"\r\n") as connection:
                assert connection.recv(12).endswith(b"401")
            with send(int(port), head + b"Authorization: Bearer secret\r\n\r\n"), connect(url, "secret") as client:
                assert len(client.embeddings.create(model="a modèl", input="a").data[0].embedding) == 8
                process.send_signal(signal.SIGINT)
                _, err = process.communicate(timeout=20)
        finally:
            process.kill()
    assert process.returncode == 130
    assert re.findall(r"^POST \S+ (\w+),", err, re.MULTILINE) == ["401", "200", "disconnected"]
    assert not re.search("Traceback|secret", err)
