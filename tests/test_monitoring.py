"""Prometheus with the shipped configuration, the dashboards' queries, the alerts, and traces."""

import contextlib
import importlib
import json
import math
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import urlencode

import pytest
import yaml
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.cog.plugins import register_default_plugins
from grafana_foundation_sdk.models.dashboard import Dashboard
from harness import CHAT, EXAMPLE, ROOT, Client, Server, free_port, user, wait_until
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from test_focus import ASKED

CONFIG = ROOT / "deploy/prometheus/prometheus.yml"
DASHBOARDS = [json.loads(path.read_text()) for path in sorted((ROOT / "deploy/grafana/dashboards").glob("*.json"))]


def test_promtool_passes_the_configuration_and_the_alerts():
    subprocess.run(["promtool", "check", "config", CONFIG], check=True)
    subprocess.run(["promtool", "test", "rules", ROOT / "tests/deploy/alerts.yml"], check=True)


def survives(given, loaded):
    if isinstance(given, dict):
        return all(name in loaded and survives(value, loaded[name]) for name, value in given.items())
    if isinstance(given, list):
        return all(survives(a, b) for a, b in zip(given, loaded, strict=True))
    return given == loaded


@pytest.mark.parametrize("dashboard", DASHBOARDS, ids=[dashboard["uid"] for dashboard in DASHBOARDS])
def test_grafanas_models_keep_every_field_of_a_dashboard(dashboard):
    register_default_plugins()
    loaded = Dashboard.from_json(dashboard)
    assert survives(dashboard, json.loads(JSONEncoder().encode(loaded)))
    for panel in loaded.panels:
        models = importlib.import_module(f"grafana_foundation_sdk.models.{panel.type_val}")
        typed = panel.options if panel.type_val == "heatmap" else panel.field_config.defaults.custom
        assert isinstance(typed, models.Options | models.FieldConfig)


@pytest.fixture
def prometheus(focused, tmp_path):
    config = yaml.safe_load(CONFIG.read_text())
    # The one change: there is no compose network to find the server in.
    del config["scrape_configs"][0]["dns_sd_configs"]
    config["scrape_configs"][0]["static_configs"] = [{"targets": [f"127.0.0.1:{focused.port}"]}]
    config["rule_files"] = [str(CONFIG.parent / name) for name in config["rule_files"]]
    (tmp_path / "config.yml").write_text(yaml.dump(config))
    address = f"127.0.0.1:{free_port()}"
    flags = [
        f"--config.file={tmp_path}/config.yml",
        f"--storage.tsdb.path={tmp_path}",
        f"--web.listen-address={address}",
    ]
    with subprocess.Popen(["prometheus", *flags]) as process:
        yield Client(f"http://{address}")
        process.kill()


def test_every_dashboard_query_returns_data_from_a_loaded_server(focused, prometheus):
    def has_data(query):
        with contextlib.suppress(OSError, ValueError):
            results = (
                prometheus.call(f"/api/v1/query?{urlencode({'query': query})}").json.get("data", {}).get("result", [])
            )
            return any(math.isfinite(float(result["value"][1])) for result in results)

    def load():
        for mode in ("off", "paper", "focus"):
            focused.chat(**ASKED, max_tokens=12, dsas={"mode": mode})
        focused.chat(messages=user("Say: one two three, one two three, one two three."), max_tokens=20)

    queries = {target["expr"] for board in DASHBOARDS for panel in board["panels"] for target in panel["targets"]}
    for name, value in {"$__rate_interval": "1m", "$instance": ".*", "$mode": ".*"}.items():
        queries = {query.replace(name, value) for query in queries}
    assert len(queries) > 30
    wait_until(lambda: has_data('up{job="dsas"} == 1'))
    with contextlib.suppress(TimeoutError):
        wait_until(lambda: load() or all(map(has_data, queries)))
    assert [query for query in queries if not has_data(query)] == []
    assert not has_data("dsas_no_such_metric")
    assert len(prometheus.call("/api/v1/rules").json["data"]["groups"][0]["rules"]) == 6


@pytest.mark.parametrize("variable", ["DSAS_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT"])
def test_a_request_joins_its_callers_trace(checkpoint, variable):
    posts = []

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            posts.append((self.path, self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.end_headers()

    trace, caller = "ab" * 16, "cd" * 8
    with HTTPServer(("127.0.0.1", 0), Collector) as collector:
        threading.Thread(target=collector.serve_forever, daemon=True).start()
        with Server(checkpoint("qwen3"), env={variable: f"http://127.0.0.1:{collector.server_port}"}) as server:
            server.call(CHAT, EXAMPLE | {"max_tokens": 2}, {"traceparent": f"00-{trace}-{caller}-01"})
            server.process.terminate()
            assert server.process.wait(30) == 0
        collector.shutdown()
    assert {path for path, _ in posts} == {"/v1/traces"}
    batches = [batch for _, body in posts for batch in ExportTraceServiceRequest.FromString(body).resource_spans]
    spans = {span.name: span for batch in batches for span in batch.scope_spans[0].spans}
    request = spans.pop(CHAT)
    assert (request.trace_id.hex(), request.parent_span_id.hex()) == (trace, caller)
    assert {name: span.parent_span_id for name, span in spans.items()} == dict.fromkeys(
        ["queue", "prefill", "decode"], request.span_id
    )
    assert request.start_time_unix_nano < spans["prefill"].start_time_unix_nano < spans["prefill"].end_time_unix_nano
    assert not any(b"Porto" in body for _, body in posts)
