"""`vkinfer generate`."""

import io
import sys

import pytest

import vkinfer
from tests.support.language import TEMPLATE, write_merged
from vkinfer.cli.generate import _shown
from vkinfer.cli.main import main


def test_the_command_prints_what_the_function_yields(tmp_path, capsys, monkeypatch, device):
    folder = write_merged(tmp_path, chat_template_jinja=TEMPLATE)
    messages = [{"role": "system", "content": "b"}, {"role": "user", "content": "a"}]
    text = "".join(vkinfer.generate(folder, messages, max_tokens=9, top_k=4, temperature=3, seed=5))
    monkeypatch.setattr(sys, "stdin", io.StringIO("\ufeffa"))
    options = ["--system", "b", "--max-tokens", "9", "--top-k", "4", "--temperature", "3", "--seed", "5"]
    assert main(["generate", str(folder), "-", *options]) == 0
    assert capsys.readouterr() == (text + "\n", "vkinfer: stopped after 9 tokens by --max-tokens\n")


def test_a_prompt_past_the_context_is_an_error(tmp_path, capsys, device):
    assert main(["generate", str(write_merged(tmp_path)), "a " * 99]) == 1
    assert "context length is 64" in capsys.readouterr().err


@pytest.mark.parametrize(("terminal", "shown"), [(True, "é\\u8a9e\\x1b[2J\n"), (False, "é\\u8a9e\x1b[2J\n")])
def test_text_cannot_command_a_terminal_or_break_its_encoding(monkeypatch, terminal, shown):
    stream = io.TextIOWrapper(io.BytesIO(), "latin-1")
    stream.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stdout", stream)
    assert _shown("é語\x1b[2J\n") == shown
