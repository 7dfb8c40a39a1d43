"""The images, the compose files and the Helm chart, as far as they can be checked without a container engine."""

import json
import os
import re
import subprocess

import kubernetes_validate
import pytest
import yaml
from harness import EXAMPLE, ROOT, SMALL_MODEL, Server

CHART = ROOT / "deploy/helm/dsas"
EVERYTHING = (
    "gpu.enabled=true,gpu.runtimeClassName=nvidia,autoscaling.enabled=true,serviceMonitor.enabled=true,"
    "inferencePool.enabled=true,modelsClaim=models,hubToken.secret=hub,profileConfigMap=profile"
)


def run(*command, **variables):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("DSAS_")} | variables
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT / "deploy", env=environment)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def compose(*files, **variables):
    flags = [word for name in files for word in ("-f", name)]
    return json.loads(
        run("docker-compose", *flags, "--profile", "replicas", "config", "--format", "json", **variables)
    )["services"]


def helm(*flags):
    return {item["kind"]: item for item in yaml.safe_load_all(run("helm", "template", "qa", CHART, *flags))}


def start(model, command, environment):
    """Serves with a container's settings, but on loopback."""
    assert command == ["serve"]
    flags = set(re.findall(r"DSAS_\w+", run(ROOT / "target/release/dsas", "serve", "--help")))
    assert {name for name in environment if name.startswith("DSAS_")} <= flags
    return Server(model, env=environment)


def test_the_dockerfiles_pass_hadolint():
    assert run("hadolint", *(ROOT / "docker").glob("*.Dockerfile")) == ""


@pytest.mark.parametrize("files", [["compose.yaml"], ["compose.yaml", "compose.gpu.yaml"]], ids=["cpu", "gpu"])
def test_compose_is_safe_by_default_and_its_settings_serve(checkpoint, files):
    services = compose(*files)
    for service in services.values():
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", []))
        assert re.search(r":v?\d+\.\d+\.\d+", service["image"])
        assert all(os.path.exists(mount["source"]) for mount in service["volumes"] if mount["type"] == "bind")
    build = services["dsas"]["build"]
    assert os.path.exists(f"{build['context']}/{build['dockerfile']}")
    assert services["replica"]["image"] == services["dsas"]["image"]
    for name in ("dsas", "replica"):
        assert services[name]["environment"]["DSAS_MODEL"] == ("Qwen/Qwen2.5-7B-Instruct" if files[1:] else "")
        with start(checkpoint("qwen3"), services[name]["command"], services[name]["environment"]) as server:
            server.headers["Host"] = "dsas:8000"
            assert server.chat(**EXAMPLE | {"max_tokens": 1})["dsas"]["applied"]


def test_the_upstream_compose_file_needs_an_engine_and_serves_through_it(tiny):
    files = ["compose.yaml", "compose.upstream.yaml"]
    with pytest.raises(AssertionError, match="DSAS_UPSTREAM"):
        compose(*files, DSAS_MODEL="acme/tiny")
    services = compose(*files, DSAS_UPSTREAM=tiny.url, DSAS_MODEL="acme/tiny", DSAS_SCORER=SMALL_MODEL)
    assert services["replica"]["environment"]["DSAS_UPSTREAM"] == tiny.url
    with start("acme/tiny", services["dsas"]["command"], services["dsas"]["environment"]) as server:
        assert server.chat(**EXAMPLE | {"model": "default", "max_tokens": 1})["dsas"]["mode"] == "focus"


@pytest.mark.parametrize("flags", [[], ["--set", EVERYTHING]], ids=["default", "everything"])
def test_the_chart_lints_and_renders_valid_objects(flags):
    run("helm", "lint", "--strict", CHART, *flags)
    objects = helm(*flags)
    pod = objects["Deployment"]["spec"]["template"]
    assert pod["spec"]["enableServiceLinks"] is False
    assert objects["Service"]["spec"]["selector"] == pod["metadata"]["labels"]
    assert ("nvidia.com/gpu" in pod["spec"]["containers"][0]["resources"]["limits"]) == bool(flags)
    for kind in ("ServiceMonitor", "InferencePool") if flags else ():
        assert objects.pop(kind)["spec"]["selector"]["matchLabels"] == pod["metadata"]["labels"]
    assert len(objects) == 3 + bool(flags)
    for item in objects.values():
        kubernetes_validate.validate(item, "1.34", strict=True)


def test_the_charts_settings_serve_behind_its_secret(checkpoint):
    (container,) = helm("--set", "env.DSAS_MAX_BODY_SIZE=10000000")["Deployment"]["spec"]["template"]["spec"][
        "containers"
    ]
    environment = {entry["name"]: entry.get("value", "from-the-secret") for entry in container["env"]}
    with start(checkpoint("qwen3"), container["args"], environment) as server:
        probes = [container[probe]["httpGet"]["path"] for probe in ("livenessProbe", "readinessProbe")]
        assert [server.call(path).status for path in [*probes, "/v1/models"]] == [200, 200, 401]
        assert server.call("/v1/models", None, {"Authorization": "Bearer from-the-secret"}).status == 200
    with pytest.raises(AssertionError, match="allowAnonymous"):
        helm("--set", "apiKey.secret=")
