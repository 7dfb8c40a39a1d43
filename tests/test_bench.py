"""`dsas bench` runs every measure. What it measures is not judged here."""

import json
import subprocess

from harness import BINARY


def test_every_measure_reports_a_figure(checkpoint, tiny):
    measures = "memory,kernels,prefill,steering,warm,decode,quote,batch,pause,throughput"
    command = [BINARY, "bench", "--model", checkpoint("qwen3"), "--cache-size", "256MiB", "--measure", measures]
    command += ["--prompt-tokens", "400", "--rounds", "1", "--peer", tiny.url, "--json"]
    rows = {row["name"]: row for row in map(json.loads, subprocess.check_output(command, timeout=300).splitlines())}
    assert len(rows) >= 22
    assert all(row["value"] > 0 for row in rows.values())
    assert rows["prefill: peer 1"]["ratio"] == rows["prefill: dsas"]["value"] / rows["prefill: peer 1"]["value"]
    assert 300 < rows["peak memory"]["tokens"] <= 400
