"""What `-hf` and `--hf-file` ask for."""

import re
from dataclasses import dataclass
from urllib.parse import unquote

from llamasrv.errors import ModelError

# A name starts with a letter, a digit or an underscore, so none can lead out of the cache folder.
_NAME = r"\w[\w.-]{0,95}"
_SPEC = re.compile(rf"(?P<repo>{_NAME}/{_NAME})(?::(?P<quant>{_NAME}))?", re.ASCII)
_LINK = re.compile(
    r"(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/(?P<spec>[^/?#]+/[^/?#]+)"
    r"(?:/tree/main|/(?:blob|resolve)/main/(?P<file>[^?#]+))?/?(?:[?#].*)?"
)


@dataclass(frozen=True)
class Spec:
    repo: str
    quant: str | None
    file: str | None


def parse_spec(text: str, file: str | None) -> Spec:
    link = _LINK.fullmatch(text.strip())
    parts = _SPEC.fullmatch(link["spec"] if link else text.strip())
    if not parts:
        raise ModelError(f"-hf takes OWNER/NAME[:QUANT] or a link to a repository's main branch, not {text!r}")
    if link and link["file"] and not file:
        file = unquote(link["file"])
    if file and not is_plain_path(file):
        raise ModelError(f"--hf-file takes a path inside the repository, not {file!r}")
    quant = (parts["quant"] or "LATEST").upper()
    return Spec(parts["repo"], None if quant == "LATEST" else quant, file or None)


def is_plain_path(name: str) -> bool:
    """Whether a repository's file can be stored under this name without leaving its folder."""
    return name.isprintable() and "\\" not in name and not {"", ".", ".."} & set(name.split("/"))
