"""Holds the meaning of schemas to the GBNF that llama-server makes of them, which also tries real GBNF."""

import os
import shlex
import shutil

import pytest

from benchmarks.server import launch
from tests.support.grammars import SCHEMAS, accepts, compiled


@pytest.fixture(scope="module")
def llama_server(tiny_model_file):
    if not (program := shutil.which(os.environ.get("LLAMA_SERVER", "llama-server"))):
        pytest.skip("install llama.cpp, with llama-server on PATH or in LLAMA_SERVER")
    with launch(shlex.quote(program), "-m", tiny_model_file, "-t", 1, "-c", 256, "--no-warmup") as server:
        yield server


@pytest.mark.parametrize("case", [case for case in SCHEMAS if case.as_llamacpp], ids=lambda case: str(case.schema)[:60])
def test_llamacpp_allows_the_same(llama_server, case):
    answer = llama_server.post("/completion", {"prompt": "a", "n_predict": 1, "json_schema": case.schema})
    grammar = compiled(grammar=answer["generation_settings"]["grammar"])
    assert [text for text in case.allowed + case.forbidden if accepts(grammar, text)] == case.allowed
