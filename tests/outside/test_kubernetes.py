"""examples/kubernetes, against Kubernetes' schema, the image, and the server's own start and drain."""

import re
import shutil
import subprocess
from contextlib import closing
from pathlib import Path

import pytest

from llamasrv.cli.arguments import parse_arguments
from tests.support.client import ENDLESS, events_in, eventually

CHECKOUT = Path(__file__).parents[2]
DOCKERFILE = CHECKOUT / "docker/Dockerfile"


@pytest.fixture(scope="module", params=["cpu", "gpu"])
def objects(request):
    yaml = pytest.importorskip("yaml", reason="pip install pyyaml")
    if not shutil.which("kustomize"):
        pytest.skip("install kustomize")
    built = subprocess.check_output(["kustomize", "build", CHECKOUT / "examples/kubernetes" / request.param])
    return {item["kind"]: item for item in yaml.safe_load_all(built)}


@pytest.fixture
def pod(objects):
    return objects["Deployment"]["spec"]["template"]["spec"]


@pytest.fixture
def container(pod):
    [only] = pod["containers"]
    return only


@pytest.fixture
def variables(container):
    """The image's and the pod's."""
    lines = re.findall(r"^ENV (.*)", DOCKERFILE.read_text(), re.MULTILINE)
    of_image = dict(re.findall(r"(LLAMA\w+)=(\S+)", " ".join(lines)))
    return of_image | {variable["name"]: variable.get("value", "a secret") for variable in container["env"]}


@pytest.mark.parametrize("version", ["1.30", "1.37"])
def test_objects_fit_the_schema(objects, version):
    schemas = pytest.importorskip("kubernetes_validate", reason="pip install kubernetes-validate")
    assert objects.keys() == {"Deployment", "Service", "PodDisruptionBudget"}
    for item in objects.values():
        assert schemas.validate(item, version, strict=True) == version
    with pytest.raises(schemas.ValidationError):
        schemas.validate(objects["Service"] | {"spec": {"sessionAfinity": "ClientIP"}}, version, strict=True)


def test_the_service_reaches_the_server(objects, container, variables):
    config, service = parse_arguments([], variables), objects["Service"]["spec"]
    labels = objects["Deployment"]["spec"]["template"]["metadata"]["labels"]
    assert service["selector"] == objects["PodDisruptionBudget"]["spec"]["selector"]["matchLabels"] == labels
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    assert (config.host, config.port) == ("0.0.0.0", ports[service["ports"][0]["targetPort"]])


def test_the_pod_fits_the_image(pod, container, variables):
    user = "USER {runAsUser}:{runAsGroup}".format(**pod["securityContext"])
    assert user in DOCKERFILE.read_text().splitlines()
    assert container["securityContext"]["readOnlyRootFilesystem"]
    assert variables["LLAMASRV_CACHE"] in [mount["mountPath"] for mount in container["volumeMounts"]]


def test_kubernetes_outwaits_the_start_and_the_drain(objects, pod, container, variables):
    stopping = container["lifecycle"]["preStop"]["sleep"]["seconds"] + parse_arguments([], variables).drain_timeout
    assert pod["terminationGracePeriodSeconds"] >= stopping + 3  # the last errors, and the log's flush
    starting = container["startupProbe"]["periodSeconds"] * container["startupProbe"]["failureThreshold"]
    assert objects["Deployment"]["spec"]["progressDeadlineSeconds"] > starting


def test_probes_pass_without_the_key_until_a_drain(container, variables, launch, tiny_model_file):
    def probes():
        paths = [container[f"{kind}Probe"]["httpGet"]["path"] for kind in ("startup", "readiness", "liveness")]
        return {server.request(path).status for path in paths}

    variables.pop("LLAMASRV_CACHE")
    server = launch("-m", tiny_model_file, "-c", 1024, "-ngl", 0, "--host", "127.0.0.1", env=variables).ready()
    assert server.request("/props").status == 401
    key = {"x-api-key": variables["LLAMA_API_KEY"]}
    with closing(server.send("/completion", ENDLESS | {"stream": True}, key)) as connection:
        events = events_in(connection.getresponse())
        assert probes() == {200}
        server.process.terminate()
        eventually(lambda: probes() == {503})
        assert next(events)["stop"] is False
    assert server.exit_status() == 0
