"""The application's arguments."""

import io
import os
import shlex
from contextlib import redirect_stderr

from pydantic import BaseModel, Field, NonNegativeFloat, PositiveInt

from llamasrv.cli.arguments import parse_arguments
from llamasrv.config import Config
from llamasrv.machine import usable_cores


class Settings(BaseModel, extra="forbid", hide_input_in_errors=True):
    flags: str = Field("", repr=False)
    """The server's, as a shell would split them."""
    replicas: PositiveInt = 2
    gpus: NonNegativeFloat = 0
    """For each replica."""

    def config(self) -> Config:
        """Checks the flags before any replica starts. Without `-t`, the replicas divide this machine's cores."""
        share = {"LLAMA_ARG_THREADS": str(max(1, usable_cores() // self.replicas))}
        try:
            with redirect_stderr(io.StringIO()) as complaint:
                config = parse_arguments(shlex.split(self.flags), share | dict(os.environ))
        except SystemExit:
            raise ValueError(complaint.getvalue().strip()) from None
        if config.ssl_cert_file:
            raise ValueError("--ssl-cert-file: Ray holds the port, so set ssl_certfile and ssl_keyfile in http_options")
        return config

    def command_line(self, config: Config) -> list[str]:
        return [*shlex.split(self.flags), "-t", str(config.threads)]
