from contextlib import ExitStack

import pytest
import structlog

from tests.support.models import TinyModel
from tests.support.server import Command, ThreadServer


@pytest.fixture(scope="session", autouse=True)
def _unprinted_logs():
    """A server in a thread logs between tests too, where nothing captures it."""
    structlog.configure(logger_factory=structlog.ReturnLoggerFactory())


@pytest.fixture(scope="session")
def tiny_model_file(tmp_path_factory):
    return TinyModel().write(tmp_path_factory.mktemp("tiny") / "tiny.gguf")


@pytest.fixture(scope="module")
def server(tiny_model_file):
    """Four slots, each with a window of 128."""
    with ThreadServer("-m", tiny_model_file, "-c", 128) as running:
        yield running


@pytest.fixture
def serve(tiny_model_file, tmp_path):
    """Starts a server with some flags, for one test."""
    with ExitStack() as stack:

        def start(*flags, model=None):
            file = model.write(tmp_path / "model.gguf") if model else tiny_model_file
            return stack.enter_context(ThreadServer("-m", file, *flags))

        yield start


@pytest.fixture
def launch(tmp_path_factory):
    """Runs the command, for one test."""
    with ExitStack() as stack:
        yield lambda *flags, **options: stack.enter_context(Command(tmp_path_factory.mktemp("run"), *flags, **options))
