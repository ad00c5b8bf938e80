import ssl
import subprocess
from http.client import HTTPSConnection
from shutil import which

import pytest

from tests.support.client import PATIENCE, reply_to
from tests.support.server import ThreadServer

ORIGIN = {"Origin": "http://localhost:3000"}
KEY = {"Authorization": "Bearer first"}


@pytest.fixture(scope="module")
def locked(tiny_model_file):
    with ThreadServer("-m", tiny_model_file, "--api-key", "first,second") as server:
        yield server


@pytest.mark.parametrize("headers", [KEY, {"authorization": "bearer  second"}, {"X-Api-Key": "second"}], ids=str)
def test_any_key_opens_it(locked, headers):
    assert locked.request("/props", headers=headers).status == 200


@pytest.mark.parametrize("offer", ["", "Bearer", "Bearer firs", "Bearer first1", "Bearer first,second", "Bearer \xff"])
def test_nothing_else_does(locked, offer):
    locked.request("/props?api_key=first", headers={"Authorization": offer}).refusal(401, "authentication_error")


def test_only_health_is_public(locked):
    for path in ("/completion", "/completions", "/infill", "/tokenize", "/detokenize", "/embedding", "/props"):
        assert locked.request(path, {}).status == 401
    for path in ("/slots", "/model.json", "/metrics"):
        assert locked.request(path).status == 401
    assert locked.get("/health") == locked.get("/v1/health") == {"status": "ok"}


@pytest.mark.parametrize("path", ["/completion", "/infill", "/props", "/missing", "*"])
def test_a_preflight_needs_no_key_and_allows_authorization_by_name(locked, path):
    reply = locked.request(path, headers=ORIGIN | {"Access-Control-Request-Headers": "x-api-key"}, method="OPTIONS")
    assert (reply.status, reply.headers["Access-Control-Allow-Origin"]) == (200, ORIGIN["Origin"])
    assert reply.headers["Access-Control-Allow-Headers"] == "Authorization, Content-Type, x-api-key"
    assert "POST" in reply.headers["Access-Control-Allow-Methods"]


@pytest.mark.parametrize(
    ("status", "path", "body", "key"),
    [
        (200, "/completion", {"prompt": "a", "n_predict": 1}, KEY),
        (200, "/completion", {"prompt": "a", "n_predict": 1, "stream": True}, KEY),
        (400, "/completion", b"{", KEY),
        (401, "/completion", {}, {}),
        (404, "/missing", {}, KEY),
        (501, "/embedding", {}, KEY),
    ],
)
def test_a_page_can_read_every_kind_of_response(locked, status, path, body, key):
    reply = locked.request(path, body, ORIGIN | key)
    assert (reply.status, reply.headers["Access-Control-Allow-Origin"]) == (status, ORIGIN["Origin"])


@pytest.mark.skipif(not which("openssl"), reason="openssl makes the certificate")
def test_tls(serve, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    server = serve("--ssl-key-file", key, "--ssl-cert-file", certificate)
    with pytest.raises(ConnectionError):
        server.request("/health")
    trust = ssl.create_default_context(cafile=certificate)
    connection = HTTPSConnection("127.0.0.1", server.port, timeout=PATIENCE, context=trust)
    connection.request("POST", "/completion", '{"prompt": "a", "n_predict": 2, "ignore_eos": true, "stream": true}')
    assert [event["stop"] for event in reply_to(connection).events] == [False, False, True]
