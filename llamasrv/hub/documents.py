"""Reads a repository's JSON files into checked records."""

from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from llamasrv.errors import ModelError

Record = TypeVar("Record", bound=BaseModel)


def read_document(path: Path, record: type[Record]) -> Record:
    try:
        return record.model_validate_json(path.read_bytes())
    except ValidationError as error:
        fault = error.errors()[0]
        field = ".".join(map(str, fault["loc"]))
        raise ModelError(f"{path.name} is malformed: {field} {fault['msg'].lower()}") from error
