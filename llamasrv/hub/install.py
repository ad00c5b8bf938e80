"""Puts a model in its cache folder, by download or by conversion."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from llamasrv.errors import ModelError
from llamasrv.hub.choice import choose_gguf
from llamasrv.hub.convert import FILE_TYPES, convert
from llamasrv.hub.repository import Repository
from llamasrv.hub.spec import Spec


def install(spec: Spec, folder: Path, receipt: Path) -> list[str]:
    """Returns the names of the model's files in `folder`, and records them in `receipt`."""
    try:
        repository = Repository(spec.repo)
        names = choose_gguf(repository.files, spec.quant, spec.file)
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".lock"):
            for name in names:
                repository.download(name, folder)
            names = names or [_convert_once(repository, spec.quant or "Q8_0", folder)]
            with _atomically(receipt) as partial:
                partial.write_text("\n".join(names), "utf-8")
    except ModelError as error:  # its text may quote a server or a repository's files
        raise ModelError(f"{spec.repo}: {' '.join(str(error).split())}") from error
    return names


def _convert_once(repository: Repository, quant: str, folder: Path) -> str:
    if not any(name.endswith(".safetensors") for name in repository.files):
        raise ModelError("the repository has neither a GGUF model nor safetensors weights")
    if quant not in FILE_TYPES:
        raise ModelError(f"safetensors convert to Q8_0 or F16, not {quant}: use a repository of GGUF files for that")
    target = folder / f"{folder.name}-{quant}.gguf"
    if not target.is_file():
        with _atomically(target) as partial:
            convert(repository, quant, partial)
    return target.name


@contextmanager
def _atomically(target: Path) -> Iterator[Path]:
    """Under the folder's lock one fixed name is safe, and the next run overwrites what a killed one left."""
    partial = target.with_name(f"{target.name}.partial")
    try:
        yield partial
        with partial.open("ab") as file:
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
