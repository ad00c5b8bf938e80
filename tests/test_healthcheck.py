import socket
import subprocess
import sys
from pathlib import Path
from shutil import which

import pytest

from llamasrv import healthcheck


def check(server):
    done = subprocess.run([sys.executable, "-m", "llamasrv.healthcheck", str(server.process.pid)], capture_output=True)
    return done.returncode, done.stderr.decode()


def test_it_follows_a_server_from_ready_through_draining_to_gone(launch, tiny_model_file):
    server = launch("-m", tiny_model_file, "--drain-timeout", 1000).ready()
    assert check(server) == (0, "")
    with server.occupy():
        server.process.terminate()
        server.line("shutting down")
        status, reason = check(server)
        assert (status, "shutting down" in reason) == (1, True)
    assert server.exit_status() == 0
    assert check(server) == (1, "no llamasrv process is listening\n")


@pytest.mark.skipif(not which("openssl"), reason="openssl makes the certificate")
def test_it_follows_the_host_the_prefix_and_tls_and_needs_no_key(launch, tiny_model_file, tmp_path):
    pem = str(tmp_path / "both.pem")
    request = ["openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=public.example"]
    subprocess.run([*request, "-keyout", pem, "-out", pem], check=True, capture_output=True)
    variables = {"LLAMA_ARG_SSL_KEY_FILE": pem, "LLAMA_ARG_SSL_CERT_FILE": pem, "LLAMA_ARG_API_PREFIX": "/beaten"}
    flags = ("--host", "127.0.0.2", "--api-prefix", "llm/v2/", "--api-key", "secret")
    server = launch("-m", tiny_model_file, *flags, env=variables).ready()
    assert check(server) == (0, "")
    assert server.line("request")["path"] == "/llm/v2/health"


@pytest.mark.parametrize(
    ("words", "value"),
    [("-v", "/a=b"), ("--api_prefix=/c", "/c"), ("--api-prefix /c --api-prefix /d", "/d"), ("--api-prefix ", "")],
)
def test_flags_are_read_as_the_server_reads_them(tmp_path, words, value):
    (tmp_path / "environ").write_text("HOME=/\0LLAMA_ARG_API_PREFIX=/a=b\0")
    (tmp_path / "cmdline").write_text(f"llamasrv {words} ".replace(" ", "\0"))
    assert healthcheck._setting(tmp_path, "api_prefix") == value


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="needs IPv6")
def test_an_ipv6_socket_is_found():
    with socket.create_server(("::1", 0), family=socket.AF_INET6) as listener:
        assert listener.getsockname()[:2] in healthcheck._addresses(Path("/proc/self"))
