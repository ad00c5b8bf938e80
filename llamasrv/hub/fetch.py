"""From `-hf` to a GGUF file in the cache."""

import hashlib
from pathlib import Path

from llamasrv.config import Config
from llamasrv.errors import ModelError
from llamasrv.hub.spec import parse_spec
from llamasrv_kernels.jit import cache_home


def model_file(config: Config) -> Path:
    return config.model or fetch_model(config.hf_repo or "", config.hf_file)


def fetch_model(spec: str, file: str | None = None) -> Path:
    """The GGUF file (its first part, if it is split) for `-hf spec --hf-file file`. A cached one needs no network."""
    wanted = parse_spec(spec, file)
    folder = cache_home() / "models" / wanted.repo
    # A receipt lists the files that answer one request, and is written only once all of them are whole.
    receipt = folder / f".receipt-{hashlib.sha256(repr((wanted.quant, wanted.file)).encode()).hexdigest()[:16]}"
    try:
        names = receipt.read_text("utf-8", "replace").splitlines() if receipt.exists() else []
        if not names or not all((folder / name).is_file() for name in names):
            from llamasrv.hub.install import install  # its imports take most of a second

            names = install(wanted, folder, receipt)
    except OSError as error:
        raise ModelError(
            f"{wanted.repo} cannot be stored in {folder}: {error.strerror or error}; LLAMASRV_CACHE moves the cache"
        ) from error
    return folder / names[0]
