"""`python -m llamasrv.healthcheck [PID]` exits with 0 if the server in this container is ready, and otherwise with 1.

An engine gives its health check none of the server's flags, so this reads them, and the socket, from /proc.
It runs every few seconds, and so imports only the standard library.
"""

import ipaddress
import os
import ssl
import struct
import sys
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from itertools import pairwise
from pathlib import Path

_SECONDS = 8
_LISTENING = "0A"


def _strings(file: Path) -> list[str]:
    return os.fsdecode(file.read_bytes()).split("\0")


def _setting(process: Path, name: str) -> str:
    """A flag beats its variable."""
    variables = dict(entry.partition("=")[::2] for entry in _strings(process / "environ"))
    value = variables.get(f"LLAMA_ARG_{name.upper()}", "")
    for word, following in pairwise(_strings(process / "cmdline")):
        flag, equals, attached = word.partition("=")
        if flag.replace("-", "_") == f"__{name}":
            value = attached if equals else following
    return value


def _open_files(process: Path) -> Iterator[str]:
    for descriptor in (process / "fd").iterdir():
        with suppress(FileNotFoundError):  # connections come and go
            yield str(descriptor.readlink())


def _addresses(process: Path) -> Iterator[tuple[str, int]]:
    """Where the process's listening sockets can be reached."""
    files = set(_open_files(process))
    for table in process.glob("net/tcp*"):
        for row in map(str.split, table.read_text().splitlines()):
            if row[3] == _LISTENING and f"socket:[{row[9]}]" in files:
                host, port = row[1].split(":")
                words = struct.iter_unpack("=I", bytes.fromhex(host))  # each is printed in the machine's byte order
                address = ipaddress.ip_address(b"".join(word.to_bytes(4) for (word,) in words))
                yield "127.0.0.1" if address.is_unspecified else str(address), int(port, 16)


def _find_server(processes: Iterable[Path]) -> tuple[Path, str, int]:
    """It is not process 1 under --init or a shell, and under --pid=host other containers have servers too."""
    for process in processes:
        with suppress(OSError):
            is_llamasrv = any(Path(word).name == "llamasrv" for word in _strings(process / "cmdline"))
            if is_llamasrv and (process / "root").samefile("/") and (address := next(_addresses(process), None)):
                return process, *address
    raise ConnectionError("no llamasrv process is listening")


def _connection(process: Path, host: str, port: int) -> HTTPConnection:
    if not _setting(process, "ssl_cert_file"):
        return HTTPConnection(host, port, timeout=_SECONDS)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE  # the certificate is for the public name
    return HTTPSConnection(host, port, timeout=_SECONDS, context=context)


def main(pid: str = "[0-9]*") -> str | None:
    """What is wrong, if anything."""
    try:
        process, host, port = _find_server(Path("/proc").glob(pid))
        prefix = f"/{_setting(process, 'api_prefix').strip('/')}".rstrip("/")
        with closing(_connection(process, host, port)) as connection:
            connection.request("GET", f"{prefix}/health")
            response = connection.getresponse()
            body = response.read().decode(errors="replace")
    except (OSError, HTTPException) as error:
        return str(error)
    return None if response.status == 200 else body


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:2]))
