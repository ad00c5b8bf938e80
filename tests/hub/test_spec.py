import pytest

from llamasrv.errors import ModelError
from llamasrv.hub.spec import Spec, parse_spec


@pytest.mark.parametrize(
    ("text", "quant", "file"),
    [
        ("acme/tiny-1.5B", None, None),
        ("acme/tiny-1.5B:latest", None, None),
        ("acme/tiny-1.5B:ud-q4_k_xl", "UD-Q4_K_XL", None),
        ("hf.co/acme/tiny-1.5B:Q8_0", "Q8_0", None),
        ("https://huggingface.co/acme/tiny-1.5B/", None, None),
        ("https://huggingface.co/acme/tiny-1.5B/tree/main", None, None),
        ("https://huggingface.co/acme/tiny-1.5B/blob/main/a.gguf", None, "a.gguf"),
        ("https://huggingface.co/acme/tiny-1.5B/resolve/main/Q8_0/a%20b.gguf?download=true", None, "Q8_0/a b.gguf"),
    ],
)
def test_names_and_links_are_understood(text, quant, file):
    assert parse_spec(text, None) == Spec("acme/tiny-1.5B", quant, file)


@pytest.mark.parametrize(
    "text",
    ["", "tiny", "a/b/c", "../b", "a/..", "/a/b", "a/b:", "a/b:../c", "a/b\nc", "hf.co/a/b/tree/old", "hf.co/../b"],
)
def test_a_malformed_spec_is_refused(text):
    with pytest.raises(ModelError, match=r"^-hf takes OWNER/NAME.*\Z"):
        parse_spec(text, None)


@pytest.mark.parametrize("file", ["../a.gguf", "/a.gguf", "a/../../b.gguf", "..\\a.gguf", "a\n.gguf"])
def test_a_file_stays_inside_its_repository(file):
    with pytest.raises(ModelError, match="inside the repository"):
        parse_spec("a/b", file)
