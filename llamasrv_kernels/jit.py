"""The one way in which functions are compiled, and where the compiled code is kept."""

import hashlib
import inspect
import os
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba


def cache_home() -> Path:
    """The folder for everything that can be rebuilt: compiled kernels and converted models."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "llamasrv"
    return Path(os.environ.get("LLAMASRV_CACHE") or default)


@cache
def _folder_for(package: Path) -> str:
    """Numba notices only an edit to a function's own file, so the folder is named by all of its neighbours."""
    digest = hashlib.sha256(Path(__file__).read_bytes())
    for source in sorted(package.glob("*.py")):
        digest.update(source.read_bytes())
    folder = cache_home() / "kernels" / f"{package.name}-{digest.hexdigest()[:16]}"
    folder.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=folder).close()
    return str(folder)


def kernel(function: Callable[..., Any]) -> Any:
    """Compile on first use, to run without the GIL. `fastmath` stays off: it would let sums reorder."""
    numba.config.CACHE_DIR = _folder_for(Path(inspect.getfile(function)).parent)
    return numba.njit(nogil=True, cache=True, error_model="numpy")(function)


def callback(function: Callable[..., None], *argument_types: Any) -> Any:
    """Compile now, with the C calling convention, so that other kernels can call the result's `address`."""
    numba.config.CACHE_DIR = _folder_for(Path(inspect.getfile(function)).parent)
    if constants := "_".join(str(int(cell.cell_contents)) for cell in function.__closure__ or ()):
        # Cached closures of one function would otherwise share a symbol, and the first loaded would answer for all.
        function.__qualname__ = f"{function.__name__}_{constants}"
    return numba.cfunc(numba.void(*argument_types), cache=True, error_model="numpy")(function)
