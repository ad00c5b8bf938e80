"""The examples in examples/logs, with the real rsyslog, jq and Compose."""

import json
import os
import socket
import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from shutil import which
from socketserver import StreamRequestHandler, ThreadingTCPServer
from urllib.parse import quote

import pytest

from llamasrv.cli.arguments import parse_arguments
from tests.logs.schema import faults_in
from tests.support.client import eventually

EXAMPLES = Path(__file__).parents[2] / "examples" / "logs"
FORGED = '"}\r\n{"timestamp":1,"level":"ERROR","message":"forged"}\n<13>\\\u2028é%$!%'
AWKWARD = [
    f"/{quote(FORGED)}?{quote(FORGED)}={quote(FORGED)}".encode(),
    b"/%ff%c3%7f?%fe=%80",
    b"/nul%00after?q=nul%00after",
    b"/?message=forged&status=teapot&host=forged",
    b'/raw"\xff\xc3?\xfe="\\',
    b"/" + b"\xff" * 8000,
    b"/" + b"%01" * 2600,
    b'/split\n{"message":"forged"}',
]
needs_rsyslog = pytest.mark.skipif(not which("rsyslogd"), reason="install rsyslog")


@contextmanager
def rsyslog(folder, **variables):
    """The example as it is, but with its paths under `folder`."""
    text = (EXAMPLES / "rsyslog.conf").read_text()
    for path in ("/logs", "/var/spool/rsyslog", "/var/log/llamasrv"):
        text = text.replace(f'"{path}', f'"{folder}')
    (folder / "rsyslog.conf").write_text(text)
    command = ["rsyslogd", "-n", "-iNONE", "-f", folder / "rsyslog.conf"]
    environment = {"PATH": os.environ["PATH"]} | variables
    subprocess.run([*command, "-N1"], env=environment, check=True)
    with subprocess.Popen(command, env=environment) as process:
        try:
            yield
        finally:
            process.terminate()


def shipped(folder):
    files = [folder / "requests.json", folder / "events.json"]
    return [line for file in files if file.exists() for line in file.read_bytes().split(b"\n")[:-1]]


def canonical(lines):
    """Without the host that rsyslog adds. Text tells 1 from 1.0 and from "1"."""
    return sorted(json.dumps(json.loads(line) | {"host": None}, sort_keys=True) for line in lines)


def load(server, numbers):
    def ask(number):
        if number % 4:
            return server.request(f"/completion?n={number}", {"prompt": "a", "n_predict": 2, "stream": number % 2})
        with server.connect() as client:
            client.sendall(b"GET %b HTTP/1.0\r\n\r\n" % AWKWARD[number // 4 % len(AWKWARD)])
            return client.makefile("rb").read()

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(ask, numbers))


@needs_rsyslog
def test_every_line_arrives_once_and_unchanged_under_load_and_across_a_restart(launch, tiny_model_file, tmp_path):
    server = launch("-m", tiny_model_file, "--log-file", tmp_path / "llamasrv.log").ready()
    with ThreadPoolExecutor(1) as pool:
        with rsyslog(tmp_path):
            loading = pool.submit(load, server, range(4000))
            eventually(lambda: len(shipped(tmp_path)) > 500)
        assert not loading.done()
        with rsyslog(tmp_path):
            loading.result()
            server.process.terminate()
            assert server.exit_status() == 0
            eventually(lambda: b"shutting down" in (tmp_path / "events.json").read_bytes())

    assert canonical(shipped(tmp_path)) == canonical(server.stdout.read_bytes().splitlines())
    assert not (tmp_path / "unparsed.log").exists()
    requests = [json.loads(line) for line in (tmp_path / "requests.json").read_text().splitlines()]
    assert len(requests) == 4000
    answered = sorted(int(line["params"]["n"]) for line in requests if line["status"] == 200 and "n" in line["params"])
    assert answered == [number for number in range(4000) if number % 4]
    assert {FORGED: FORGED} in [line["params"] for line in requests]
    for event in map(json.loads, shipped(tmp_path)):
        assert event.pop("host") == socket.gethostname().partition(".")[0]
        assert faults_in(json.dumps(event)) == []


@needs_rsyslog
def test_a_collector_that_starts_late_gets_every_line(launch, tiny_model_file, tmp_path):
    server = launch("-m", tiny_model_file, "--log-file", tmp_path / "llamasrv.log").ready()
    received = []

    class Collect(StreamRequestHandler):
        def handle(self):
            for line in self.rfile:
                received.extend(canonical([line]))

    with ThreadingTCPServer(("127.0.0.1", 0), Collect, bind_and_activate=False) as collector:
        collector.server_bind()
        collector.timeout = 0.1
        with rsyslog(tmp_path, FORWARD="on", FORWARD_HOST="127.0.0.1", FORWARD_PORT=str(collector.server_address[1])):
            load(server, range(400))
            server.process.terminate()
            assert server.exit_status() == 0
            written = Counter(canonical(server.stdout.read_bytes().splitlines()))
            eventually(lambda: len(shipped(tmp_path)) == written.total())
            collector.server_activate()
            eventually(lambda: collector.handle_request() or Counter(received[:]) >= written)
    assert set(received) == set(written)


@needs_rsyslog
def test_it_follows_a_truncated_file_and_sets_aside_what_it_cannot_parse(tmp_path):
    log, too_long = tmp_path / "llamasrv.log", json.dumps({"message": "completion", "prompt": "x" * 2**21})
    log.write_text(f'{too_long}\n{{"message":"before"}}\n')
    with rsyslog(tmp_path):
        eventually(lambda: shipped(tmp_path))
        log.write_text('{"message":"after"}\n')
        eventually(lambda: len(shipped(tmp_path)) > 1)
    assert [json.loads(line)["message"] for line in shipped(tmp_path)] == ["before", "after"]
    assert (tmp_path / "unparsed.log").read_text().startswith(too_long[:1000])


@pytest.mark.skipif(not which("jq"), reason="install jq")
def test_the_recipes_agree_with_the_answers(launch, tiny_model_file):
    def recipe(name):
        return json.loads(subprocess.check_output(["jq", "-n", "-f", EXAMPLES / name, server.stdout]))

    server = launch("-m", tiny_model_file).ready()
    assert (recipe("cache-hits.jq")["hit_rate"], recipe("latency.jq")["total_ms"]["p95"]) == (None, None)

    answers = [server.complete([5] * (10 + count), n_predict=count)["timings"] for count in range(22)]
    eventually(lambda: len(server.lines("request")) == 22)
    cached, prompts = sum(answer["cache_n"] for answer in answers), sum(range(10, 32))
    assert cached > 0
    hits = {"tasks": 22, "cached": cached, "evaluated": prompts - cached, "hit_rate": cached / prompts}
    assert recipe("cache-hits.jq") == hits

    latency, queued = recipe("latency.jq"), [line["queue_ms"] for line in server.lines("timings")]
    gaps = sorted(answer["predicted_ms"] / (answer["predicted_n"] - 1) for answer in answers[2:])
    firsts = [wait + answer["prompt_ms"] for wait, answer in zip(queued, answers, strict=True)]
    assert latency["between_tokens_ms"] == {"p50": gaps[9], "p95": gaps[18], "max": gaps[19]}
    assert latency["first_token_ms"]["p50"] == sorted(firsts[1:])[10]
    assert latency["total_ms"]["max"] == max(a + b["predicted_ms"] for a, b in zip(firsts, answers, strict=True))
    assert (latency["tasks"], latency["queue_ms"]["max"]) == (22, max(queued))


@pytest.mark.skipif(not which("docker-compose"), reason="install docker-compose")
def test_the_compose_file_is_valid_and_joins_the_server_to_the_shipper():
    resolved = subprocess.check_output(["docker-compose", "config", "--format", "json"], cwd=EXAMPLES)
    server, shipper = (json.loads(resolved)["services"][name] for name in ("llamasrv", "rsyslog"))
    assert Path(server["build"]["context"], server["build"]["dockerfile"]).is_file()
    variables = dict(server["environment"])
    log = Path(variables.pop("LLAMA_LOG_FILE"))
    assert parse_arguments([], variables).hf_repo
    sources = [{volume["target"]: volume["source"] for volume in service["volumes"]} for service in (server, shipper)]
    assert sources[0][str(log.parent)] == sources[1][str(log.parent)]
    assert f'file="{log}"' in Path(sources[1]["/etc/rsyslog.conf"]).read_text()
