"""A model file's settings and weights, checked as they are taken, so that no kernel meets a bad one."""

import math

from llamasrv.errors import ModelError
from llamasrv.model.families import FAMILIES
from llamasrv.model.gguf_file import GgufFile, Tensor
from llamasrv_kernels.formats import SUPPORTED


class Parts:
    def __init__(self, file: GgufFile) -> None:
        self._file = file
        self._unused = set(file.tensors)
        self._architecture = architecture = file.metadata.get("general.architecture")
        if not isinstance(architecture, str):
            raise ModelError("the file names no architecture: general.architecture is missing")
        if architecture not in FAMILIES:
            raise ModelError(f"architecture {architecture!r:.80} is not supported, only {', '.join(FAMILIES)}")
        if not file.tensors:
            raise ModelError("the file holds no tensors: it is a vocabulary, not a model")
        self.family = FAMILIES[architecture]

    def count(self, name: str, default: int | None = None, *, least: int = 1) -> int:
        key, value = self._setting(name, default)
        if not isinstance(value, int) or not least <= value < 2**31:
            raise ModelError(f"{key} must be a whole number of at least {least}, not {_show(value)}")
        return value

    def number(self, name: str, default: float | None = None) -> float:
        key, value = self._setting(name, default)
        if not isinstance(value, int | float) or not 0 <= value < math.inf:
            raise ModelError(f"{key} must be a finite number and not negative, not {_show(value)}")
        return float(value)

    def text(self, name: str, default: str) -> str:
        key, value = self._setting(name, default)
        if not isinstance(value, str):
            raise ModelError(f"{key} must be text, not {_show(value)}")
        return value

    def tensor(self, name: str, *shape: int) -> Tensor:
        if tensor := self.optional_tensor(name, *shape):
            return tensor
        raise ModelError(f"tensor {name} is missing")

    def optional_tensor(self, name: str, *shape: int) -> Tensor | None:
        if tensor := self._file.tensors.get(name):
            if tensor.shape != shape:
                raise ModelError(f"tensor {name} has the shape {tensor.shape}, but the model's settings need {shape}")
            if tensor.type not in SUPPORTED:
                supported = ", ".join(kind.name for kind in SUPPORTED)
                raise ModelError(f"tensor {name} has the unsupported type {tensor.type.name}; supported: {supported}")
            self._unused.discard(name)
        return tensor

    def require_all_used(self) -> None:
        """A tensor left over belongs to a feature that would be skipped in silence."""
        if self._unused:
            raise ModelError(f"tensor {min(self._unused)!r:.80} is not part of the {self._architecture} architecture")

    def _setting(self, name: str, default: object) -> tuple[str, object]:
        key = f"{self._architecture}.{name}"
        if (value := self._file.metadata.get(key, default)) is None:
            raise ModelError(f"{key} is missing")
        return key, value


def _show(value: object) -> str:
    return " ".join(repr(value).split())[:40]
