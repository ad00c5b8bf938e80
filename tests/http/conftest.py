from contextlib import ExitStack
from functools import cache, partial

import pytest

from tests.support import chats
from tests.support.server import ThreadServer


@pytest.fixture(scope="module")
def chat_server(tmp_path_factory):
    """Gives the one server with a template and some flags."""
    file = chats.MODEL.write(tmp_path_factory.mktemp("chat") / "chat.gguf")
    with ExitStack() as stack:

        @cache
        def start(template=chats.HERMES, *flags):
            return stack.enter_context(ThreadServer("-m", file, "--chat-template", template, *flags))

        yield start


@pytest.fixture(autouse=True)
def _no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def say(monkeypatch):
    return partial(chats.script, monkeypatch)
