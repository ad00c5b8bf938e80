"""Holds every pre-tokenizer to llama.cpp's, on a vocabulary in which any two bytes merge, so that each cut shows."""

import json
import os
import random
import shutil
import subprocess
from itertools import product

import gguf
import pytest
from gguf.vocab import bytes_to_unicode

from llamasrv.model.gguf_file import GgufFile
from llamasrv.text.pretokenizers import PRE_TOKENIZERS
from llamasrv.text.tokenizer import Tokenizer

# llama.cpp takes any letter outside ASCII for both a capital and a small one, so these have no case.
PARTS = [*"   \n\n\r\tabsTAB1234'./$(_中文א²", "'re", "'LL", "'s", "  ", "—"]
TEXT = "".join(random.Random(0).choices(PARTS, k=6000))


def write_vocabulary(path, name):
    letters = bytes_to_unicode()
    pairs = list(product([letters[byte] for byte in sorted(set(TEXT.encode()))], repeat=2))
    random.Random(0).shuffle(pairs)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(name)
    writer.add_token_list([*letters.values(), *map("".join, pairs)])
    writer.add_token_merges(list(map(" ".join, pairs)))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()


@pytest.mark.parametrize("name", [name for name in PRE_TOKENIZERS if name != "pixtral"])  # builds differ on it
def test_llamacpp_gives_the_same_tokens(name, tmp_path):
    if not (server := shutil.which(os.environ.get("LLAMA_SERVER", "llama-server"))):
        pytest.skip("install llama.cpp, with llama-server on PATH or in LLAMA_SERVER")
    write_vocabulary(path := tmp_path / "vocabulary.gguf", name)
    command = [server.removesuffix("server") + "tokenize", "-m", path, "--stdin", "--ids", "--no-escape"]
    expected = json.loads(subprocess.run(command, input=TEXT.encode(), capture_output=True, check=True).stdout)
    assert Tokenizer(GgufFile(path).metadata).encode(TEXT, add_special=True) == expected
