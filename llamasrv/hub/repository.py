"""One commit of a repository on the hub. All use of the network is here."""

import errno
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import HfApi, constants, errors

from llamasrv.errors import ModelError
from llamasrv.hub.spec import is_plain_path

_STORAGE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES, errno.ENOTDIR)


class Repository:
    def __init__(self, name: str) -> None:
        logging.getLogger("huggingface_hub").setLevel(logging.ERROR)  # its warnings would stray into the logs
        self.name = name
        self._api = HfApi()
        with _explaining_failures():
            info = self._api.model_info(name, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        self._commit = info.sha
        self.files = [file.rfilename for file in info.siblings or [] if is_plain_path(file.rfilename)]

    def download(self, file: str, folder: Path | None = None) -> Path:
        """Into `folder`, or else into the cache that all Hugging Face programs share."""
        if file not in self.files:
            raise ModelError(f"the repository has no {file}")
        with _explaining_failures():
            return Path(self._api.hf_hub_download(self.name, file, revision=self._commit, local_dir=folder))

    def list_tensors(self, file: str) -> dict[str, tuple[str, tuple[int, ...]]]:
        """The type and shape of each tensor in a safetensors file. Only its header is downloaded."""
        if file not in self.files:
            raise ModelError(f"the repository has no {file}")
        with _explaining_failures():
            header = self._api.parse_safetensors_file_metadata(self.name, file, revision=self._commit)
            return {name: (info.dtype, tuple(info.shape)) for name, info in header.tensors.items()}


@contextmanager
def _explaining_failures() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the library lets through the errors of whichever transport it uses
        raise ModelError(_explain(error)) from error


def _explain(error: BaseException) -> str:
    match error:
        case errors.LocalEntryNotFoundError() if error.__cause__:
            return _explain(error.__cause__)
        case errors.GatedRepoError():
            return "the repository is gated: accept its terms on its page, and set HF_TOKEN"
        case errors.RepositoryNotFoundError():
            return "there is no such repository; if it is private, set HF_TOKEN"
        case errors.HfHubHTTPError():
            status = f"{error.response.status_code} {error.response.reason_phrase}"
            return f"the hub answered {status}" + (f": {error.server_message:.200}" if error.server_message else "")
        case errors.HFValidationError() | errors.SafetensorsParsingError():
            return str(error)
        case OSError() if error.errno in _STORAGE_ERRORS:
            return f"the download cannot be stored: {error}"
    return f"the model is not cached and cannot be downloaded ({error}); check the network, or give a file to -m"
