"""Each family against transformers, plain and steered."""

import json
import shutil

import pytest
from checkpoints import FAMILIES
from harness import EXAMPLE, SMALL_MODEL, Server
from parity import compare, long_documents, steering_effect

TOLERANCE = 2e-3


def assert_matches(comparison):
    assert comparison.gate_error < 1e-3
    assert comparison.logprob_error < TOLERANCE
    assert comparison.answer_error == 0


@pytest.mark.parametrize("family", FAMILIES)
def test_family_matches_the_reference_past_position_2048(checkpoint, family):
    with Server(checkpoint(family)) as server:
        modes = [{"mode": "off"}, {"beta": 0.2, "alpha": 2, "top_k": 4, "layer_fraction": 0.75}]
        plain, steered = (compare(server, checkpoint(family), long_documents(5), dsas) for dsas in modes)
        effect = steering_effect(server, long_documents(5), steered)
    assert plain.tokens > 2048
    assert_matches(plain)
    assert_matches(steered)
    assert max(effect) > 10 * TOLERANCE


@pytest.mark.parametrize(
    "dsas", [{"beta": 0, "layer_fraction": 1}, {"cgw": False}, {"ras": False, "max_paragraph_tokens": 16}]
)
def test_other_knobs_match_the_reference(checkpoint, tiny, dsas):
    assert_matches(compare(tiny, checkpoint("qwen3"), EXAMPLE["documents"], dsas))


def test_real_weights_match_the_reference_through_http():
    with Server(SMALL_MODEL, "--dtype", "f32") as server:
        assert_matches(compare(server, SMALL_MODEL, EXAMPLE["documents"][2:7], {"beta": 0.5}))


def first_logprobs(folder, *flags):
    with Server(folder, *flags) as server:
        reply = server.chat(**EXAMPLE, logprobs=True, top_logprobs=5, ignore_eos=True, dsas={"mode": "off"})
    return [entry["logprob"] for entry in reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]]


def test_bf16_and_the_portable_path_agree_with_f32(checkpoint):
    exact = first_logprobs(checkpoint("llama3"))
    assert first_logprobs(checkpoint("llama3"), "--isa", "portable") == pytest.approx(exact, abs=TOLERANCE)
    rounded = first_logprobs(checkpoint("llama3"), "--dtype", "bf16")
    assert rounded == pytest.approx(exact, abs=0.3)
    assert rounded != exact


def test_a_config_from_transformers_4_reads_the_same(checkpoint, tmp_path):
    shutil.copytree(checkpoint("qwen2"), tmp_path, dirs_exist_ok=True)
    config = json.loads((tmp_path / "config.json").read_text())
    rope = config.pop("rope_parameters")
    config |= {"rope_theta": rope.pop("rope_theta"), "torch_dtype": config.pop("dtype")}
    config["rope_scaling"] = {"type": rope.pop("rope_type"), **rope}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert first_logprobs(tmp_path) == first_logprobs(checkpoint("qwen2"))
