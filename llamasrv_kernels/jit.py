"""The one way in which functions are compiled, and where the compiled code is kept."""

import hashlib
import inspect
import os
import tempfile
import warnings
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core.codegen import get_host_cpu_features


def cache_home() -> Path:
    """The folder for everything that can be rebuilt: compiled kernels and converted models."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "llamasrv"
    return Path(os.environ.get("LLAMASRV_CACHE") or default)


def source_digest(*packages: Path) -> str:
    """Numba notices an edit only to a function's own file, so the cache goes by all that it could depend on."""
    digest = hashlib.sha256()
    sources = {source for package in packages for source in set(package.rglob("*.py")) - set(package.glob("cuda/*"))}
    for source in sorted(sources):  # nothing outside the CUDA back end depends on it
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


@cache
def _is_writable(folder: Path) -> bool:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        warnings.warn(f"kernels are compiled at every start; LLAMASRV_CACHE can name a folder: {error}", stacklevel=1)
        return False
    return True


@cache
def _folder_for(package: Path) -> Path:
    """Each kind of processor has its own, since Numba's index is not safe for two that share a volume."""
    target = (numba.__version__, numba.config.CPU_NAME, numba.config.CPU_FEATURES, get_host_cpu_features())
    processor = hashlib.sha256(repr(target).encode()).hexdigest()[:8]
    return cache_home() / "kernels" / f"{package.name}-{source_digest(package, Path(__file__).parent)}-{processor}"


def _options(function: Callable[..., Any]) -> dict[str, Any]:
    """`fastmath` stays off: it would let sums reorder."""
    folder = _folder_for(Path(inspect.getfile(function)).parent)
    numba.config.CACHE_DIR = str(folder)
    return {"cache": _is_writable(folder.parent), "error_model": "numpy"}


def kept(package: Path, name: str, build: Callable[[], bytes]) -> bytes:
    """What `build` gives, kept under `name` for as long as the package's sources stay the same."""
    file = _folder_for(package) / name
    if file.exists():
        return file.read_bytes()
    built = build()
    if _is_writable(file.parent):
        with tempfile.NamedTemporaryFile(dir=file.parent, delete=False) as partial:
            partial.write(built)
        Path(partial.name).replace(file)
    return built


def kernel(function: Callable[..., Any]) -> Any:
    """Compile on first use, to run without the GIL."""
    return numba.njit(nogil=True, **_options(function))(function)


def callback(function: Callable[..., None], *argument_types: Any) -> Any:
    """Compile now, with the C calling convention, so that other kernels can call the result's `address`."""
    if constants := "_".join(str(int(cell.cell_contents)) for cell in function.__closure__ or ()):
        # Cached closures of one function would otherwise share a symbol, and the first loaded would answer for all.
        function.__qualname__ = f"{function.__name__}_{constants}"
    return numba.cfunc(numba.void(*argument_types), **_options(function))(function)
