"""Start-up: one clear line for each failure."""

import json
import os
import shutil
import socket

import pytest
from harness import Server, failure


@pytest.fixture
def folder(checkpoint, tmp_path):
    return shutil.copytree(checkpoint("llama3"), tmp_path / "model")


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "unsupported architecture GPT2LMHeadModel"),
        ({"rope_scaling": {"type": "longrope"}}, "unsupported rope scaling longrope"),
        ({"quantization_config": {"bits": 4}}, "quantised safetensors are unsupported"),
        ({"num_attention_heads": 0}, "num_attention_heads (0) must be from 1"),
        ({"num_key_value_heads": 3}, "num_attention_heads (4) must be a multiple of num_key_value_heads (3)"),
        ({"head_dim": 15}, "head_dim (15) must be even"),
        ({"sliding_window": 0}, "sliding_window (0) must be from 1"),
        ({"num_hidden_layers": 1 << 30}, "num_hidden_layers (1073741824) must be at most"),
        ({"vocab_size": "many"}, 'vocab_size: invalid type: string "many"'),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor (0.5) must be 1"),
        ({"hidden_act": "gelu"}, "hidden_act is gelu"),
        ({"intermediate_size": 99}, "config.json implies [99, 64]"),
        ({"hidden_size": 1 << 30}, "not enough memory"),
    ],
)
def test_an_unusable_config_is_explained(folder, changes, cause):
    edit(folder / "config.json", **changes)
    assert cause in failure("--model", folder)


@pytest.mark.parametrize(
    ("name", "kept"),
    [("model.safetensors", 0.9), ("model.safetensors", 0.001), ("tokenizer.json", 0.5), ("config.json", 0.5)],
)
def test_a_cut_file_is_named(folder, name, kept):
    os.truncate(folder / name, int((folder / name).stat().st_size * kept))
    assert str(folder / name) in failure("--model", folder)


@pytest.mark.parametrize("template", ["{% if %}", "{{ no_such_function() }}"])
def test_a_template_that_cannot_render_fails_at_start_up(folder, template):
    (folder / "chat_template.jinja").write_text(template)
    assert "chat template" in failure("--model", folder)


def test_a_taken_port_is_explained(folder):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port}: Address already in use" in failure("--model", folder, "--port", port)


def test_unsafe_or_impossible_flags_are_explained(folder):
    assert "--allow-anonymous" in failure("--model", folder, "--host", "0.0.0.0", "--api-key", "")
    assert "not enough memory" in failure("--model", folder, "--cache-size", "900TiB")
    assert "--cache-size must be at least" in failure("--model", folder, "--cache-size", "1KiB")
    assert "--default-beta must be from 0 to 1" in failure("--model", folder, "--default-beta", 2)
    capped = ["sh", "-c", 'ulimit -v 2000000; exec "$@"', "sh"]
    assert "not enough memory" in failure("--model", folder, "--cache-size", "3GiB", "--threads", 1, prefix=capped)


def test_the_context_shrinks_to_fit_the_cache(folder):
    with Server(folder, "--cache-size", "2MiB") as server:
        context = server.call("/v1/models").json["data"][0]["max_model_len"]
        assert 64 <= context < 4096
        reply = server.post(
            "/v1/completions", {"prompt": [9] * (context - 70), "max_tokens": 999, "n": 3, "ignore_eos": True}
        )
    assert reply["usage"]["completion_tokens"] == 3 * 70
