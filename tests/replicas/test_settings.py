import pytest

from llamasrv.cli.arguments import parse_arguments
from llamasrv.replicas import settings
from llamasrv.replicas.settings import Settings


@pytest.mark.parametrize(("flags", "replicas", "threads"), [("", "2", 4), ("", 9, 1), ("-t 3", 2, 3)])
def test_replicas_divide_the_cores_unless_told(monkeypatch, flags, replicas, threads):
    monkeypatch.setattr(settings, "usable_cores", lambda: 8)
    given = Settings(flags=f"-m 'my model.gguf' {flags}", replicas=replicas)
    config = parse_arguments(given.command_line(given.config()), {})
    assert (config.threads, config.model.name) == (threads, "my model.gguf")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({}, "name a model"),
        ({"flags": "-m a --nonsense"}, "--nonsense"),
        ({"flags": "-m 'a"}, "quotation"),
        ({"flags": "-m a --ssl-key-file k --ssl-cert-file c"}, "http_options"),
        ({"flags": "-m a", "replicas": 0}, "replicas"),
        ({"flags": "-m a", "replica": 3}, "replica"),
    ],
)
def test_bad_arguments_are_named(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        Settings(**arguments).config()
