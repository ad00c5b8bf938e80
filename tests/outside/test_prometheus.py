"""/metrics and the examples in examples/metrics, with the real Prometheus."""

import json
import math
import re
import socket
import subprocess
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from shutil import which
from urllib.parse import urlencode

import pytest

from tests.support.client import Client, eventually

EXAMPLES = Path(__file__).parents[2] / "examples" / "metrics"
DASHBOARD = json.loads((EXAMPLES / "dashboard.json").read_text())
pytestmark = pytest.mark.skipif(not (which("prometheus") and which("promtool")), reason="install prometheus")


class Prometheus(Client):
    def __init__(self):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]

    def is_ready(self):
        with suppress(ConnectionError):
            return self.request("/-/ready").status == 200

    def values(self, query):
        found = self.get(f"/api/v1/query?{urlencode({'query': query})}")["data"]["result"]
        return [float(series["value"][1]) for series in found]


@contextmanager
def scraping(server, folder):
    """The example as it is, but quicker and with the server's port."""
    text = (EXAMPLES / "prometheus.yml").read_text().replace(":8080", f":{server.port}").replace(": 5s", ": 200ms")
    (config := folder / "prometheus.yml").write_text(text)
    prometheus = Prometheus()
    flags = {"config.file": config, "storage.tsdb.path": folder, "web.listen-address": f"127.0.0.1:{prometheus.port}"}
    with subprocess.Popen(["prometheus", *(f"--{name}={value}" for name, value in flags.items())]) as process:
        try:
            eventually(lambda: process.poll() is not None or prometheus.is_ready())
            eventually(lambda: prometheus.values("up") == [1])
            yield prometheus
        finally:
            process.terminate()


def test_promtool_faults_only_the_colons_of_llama_cpps_names(serve):
    subprocess.run(["promtool", "check", "config", EXAMPLES / "prometheus.yml"], check=True)
    page = serve("--metrics").request("/metrics").body.decode()
    checked = subprocess.run(["promtool", "check", "metrics"], input=page, capture_output=True, text=True)
    names = re.findall(r"^llamacpp:\S+", page, re.MULTILINE)
    assert sorted(checked.stderr.splitlines()) == sorted(
        f"{name} metric names should not contain ':'" for name in names
    )


def test_prometheus_scrapes_it_and_answers_every_query_of_the_dashboard(launch, tiny_model_file, tmp_path):
    server = launch("-m", tiny_model_file, "--metrics").ready()
    queries = [
        target["expr"].replace("$instance", ".+").replace("$__rate_interval", "1m")
        for panel in DASHBOARD["panels"]
        for target in panel["targets"]
    ]

    with scraping(server, tmp_path) as prometheus:
        answers = [server.complete(f"the same start, and then {turn}", n_predict=8) for turn in range(5)]
        eventually(lambda: prometheus.values("llamacpp:tokens_predicted_total") == [40])
        for name, key in {
            "llamacpp:prompt_tokens_total": "prompt_n",
            "llamasrv_cache_hit_tokens_total": "cache_n",
        }.items():
            assert prometheus.values(name) == [sum(answer["timings"][key] for answer in answers)]
        with server.occupy(0), closing(server.send("/completion", {"prompt": "a", "id_slot": 0})):
            eventually(lambda: prometheus.values("llamacpp:requests_deferred") == [1])
            for query in queries:
                assert 0 < max(prometheus.values(query)) < math.inf, query
        metric, label = re.search(r"label_values\((\w+), (\w+)\)", json.dumps(DASHBOARD)).groups()
        assert prometheus.get(f"/api/v1/label/{label}/values?match[]={metric}")["data"] == [f"127.0.0.1:{server.port}"]
