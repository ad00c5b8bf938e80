import json
import subprocess
import sys
from pathlib import Path
from shutil import which

import pytest

from tests.support.client import PATIENCE

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def output_of(serve, monkeypatch):
    """Against a model that says nothing but A."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    url = f"http://127.0.0.1:{serve('--logit-bias', '68+100').port}"
    return lambda *command: subprocess.check_output([*command, url], text=True, timeout=PATIENCE)


def test_the_python_client(output_of):
    printed = output_of(sys.executable, EXAMPLES / "stream.py", "Hello")
    assert printed == "A" * 64 + "\n[64 tokens, stopped by limit]\n"


def test_the_openai_client(output_of):
    assert output_of(sys.executable, EXAMPLES / "chat.py", "Hello") == "A" * 64 + "\n"


@pytest.mark.skipif(not which("curl"), reason="curl is not installed")
def test_the_curl_client(output_of):
    completion, tokenized = map(json.loads, output_of("sh", EXAMPLES / "curl.sh").splitlines())
    assert completion == {"content": "A" * 8}
    assert "".join(token["piece"] for token in tokenized["tokens"]) == " Hello, world"
