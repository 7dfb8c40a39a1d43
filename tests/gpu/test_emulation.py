"""The CUDA build on the emulator: its results, its kernel coverage, and the faults that the emulator must detect."""

import contextlib
import functools
import os
import re
import shutil
import statistics
import subprocess
import uuid
from concurrent.futures import ThreadPoolExecutor

import checkpoints
import pytest
from emulation import CUDA_LIBRARIES, KERNEL_SOURCES, TOOLCHAIN, build_emulator, compile_ptx
from harness import BINARY, CHAT, EXAMPLE, ROOT, Server, dsas, wait_until
from parity import compare, long_documents, steering_effect

STEERED = {"beta": 0.2, "alpha": 0, "layer_fraction": 0.75}
# About 1,000 tokens: the three-stage rings of the wgmma kernel wrap around twice.
DOCUMENTS = long_documents(2)


@pytest.fixture(scope="module")
def cuda_binary():
    subprocess.run([TOOLCHAIN, "cargo", "build", "--locked", "--release", "--features", "cuda"], check=True, cwd=ROOT)
    return str(ROOT / "target/cuda/release/dsas")


@pytest.fixture(scope="module")
def get_ptx(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ptx")
    return functools.cache(lambda target: compile_ptx(KERNEL_SOURCES, target, directory / f"{target}.ptx"))


@pytest.fixture(scope="module")
def get_model(tmp_path_factory):
    @functools.cache
    def create_model(head_size):
        # Between them: biases, head norms, a sliding window, and a group size that does not divide a tile.
        family, head_count = ("qwen3", 2) if head_size == 64 else ("llama2", 3)
        shape = {"num_attention_heads": head_count, "num_key_value_heads": 1, "hidden_size": 96}
        directory = tmp_path_factory.mktemp(family)
        return checkpoints.make(directory, family, head_dim=head_size, intermediate_size=104, **shape)

    return create_model


@pytest.fixture(scope="module")
def start_server(cuda_binary):
    emulator_variables = build_emulator()

    def start(model, ptx, **variables):
        # With few multiprocessors, a block walks all of its keys and short contexts are still split.
        variables = emulator_variables | {"EMULATOR_PTX": ptx, "EMULATOR_MULTIPROCESSORS": 12} | variables
        env = {name: str(value) for name, value in variables.items()}
        return Server(model, "--device", "cuda", "--cache-size", "32MiB", env=env, binary=cuda_binary)

    return start


def get_forced_logprobs(server, **fields):
    """The token is forced, so that rounding cannot make two runs diverge."""
    reply = server.chat(**EXAMPLE | {"max_tokens": 4} | fields, logprobs=True, logit_bias={300: 100})
    return [token["logprob"] for token in reply["choices"][0]["logprobs"]["content"]]


@pytest.mark.parametrize("head_size", [64, 128])
@pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
def test_steered_prefill_matches_the_reference(start_server, get_model, get_ptx, target, head_size):
    model = get_model(head_size)
    with start_server(model, get_ptx(target)) as server:
        assert ("wgmma" if target == "sm_90a" else "mma.sync") in server.log
        result = compare(server, model, DOCUMENTS, STEERED, 1, fixed_decisions=True, compared_token_count=3)
        effect = statistics.mean(steering_effect(server, DOCUMENTS, result))
    assert result.mean_logprob_error < min(0.1, effect / 5)
    assert result.gate_error < 0.25


def test_start_up_launches_every_kernel(start_server, get_model, get_ptx, tmp_path):
    for target in ("sm_80", "sm_90a"):
        for head_size in (64, 128):
            with start_server(get_model(head_size), get_ptx(target), EMULATOR_TRACE=tmp_path / "trace"):
                pass
    kernels = set(re.findall(r"\.entry (\w+)", get_ptx("sm_90a").read_text()))
    assert kernels and kernels <= set((tmp_path / "trace").read_text().split())


def test_a_ragged_batch_matches_the_cpu(start_server, get_model, get_ptx):
    def run_batch(server):
        def run_request(count):
            return get_forced_logprobs(server, documents=DOCUMENTS[:count], dsas={"mode": "off"}, n=2)

        with server, ThreadPoolExecutor(3) as pool:
            return sum(pool.map(run_request, (1, 2, 4)), [])

    actual = run_batch(start_server(get_model(64), get_ptx("sm_90a")))
    assert actual == pytest.approx(run_batch(Server(get_model(64), "--device", "cpu")), abs=0.1)


def test_a_shared_pass_matches_separate_passes(start_server, get_model, get_ptx):
    options = [{"mode": "off"}, STEERED, STEERED | {"ras": False}]
    with start_server(get_model(64), get_ptx("sm_90a")) as server, ThreadPoolExecutor(4) as pool:

        def run_request(dsas):
            return get_forced_logprobs(server, dsas=dsas | {"citations": True}, cache_salt=str(uuid.uuid4()))

        expected = [run_request(dsas) for dsas in options]
        # The requests queue while another one runs, and so start as one group.
        blocker = pool.submit(get_forced_logprobs, server, max_tokens=8)
        wait_until(lambda: blocker.done() or server.metric("vllm:num_requests_running"))
        actual = list(pool.map(run_request, options))
        assert server.metric('dsas_batch_size_sum{kind="prefill"}') > server.metric(
            'dsas_batch_size_count{kind="prefill"}'
        )
    assert sum(actual, []) == pytest.approx(sum(expected, []), abs=0.01)
    assert expected[0] != pytest.approx(expected[1], abs=0.1)


def test_eval_does_not_reuse_another_backends_results(cuda_binary, get_model, get_ptx, tmp_path):
    (tmp_path / "set.jsonl").write_text('{"question": "Where?", "answer": "Leeds", "documents": ["In Leeds.", "No."]}')
    flags = ["eval", "set.jsonl", "--modes", "off", "--model", get_model(64), "--cache-size", "32MiB"]
    variables = build_emulator() | {"EMULATOR_PTX": get_ptx("sm_80")}
    for binary in (BINARY, cuda_binary):
        subprocess.run([binary, *flags], check=True, cwd=tmp_path, env=os.environ | variables)
    assert len((tmp_path / "eval.jsonl").read_text().splitlines()) == 2


def test_scores_and_attention_match_the_cpu(start_server, get_model, get_ptx):
    def read_attention(server):
        with server:
            dsas = {"mode": "off", "citations": True, "attention": True}
            report = server.chat(**EXAMPLE | {"max_tokens": 2}, dsas=dsas)["dsas"]
        return sum(report["attention"]["paragraphs"], [paragraph["score"] for paragraph in report["paragraphs"]])

    actual = read_attention(start_server(get_model(64), get_ptx("sm_90a")))
    assert actual == pytest.approx(read_attention(Server(get_model(64), "--device", "cpu")), abs=0.02)


def test_a_scorer_beside_the_model_matches_the_cpu(start_server, get_model, get_ptx, tmp_path):
    model, profile = get_model(64), tmp_path / "scorer.json"
    dsas("calibrate", "--as-scorer", "--model", model, "--generated", 9, "--output", profile)
    variables = {"DSAS_SCORER": str(model), "DSAS_SCORER_PROFILE": str(profile)}

    def read_scores(server):
        with server:
            report = server.chat(**EXAMPLE | {"max_tokens": 1}, dsas={"mode": "focus"})["dsas"]
        return [paragraph["score"] for paragraph in report["paragraphs"]]

    expected = read_scores(Server(model, "--device", "cpu", env=variables))
    assert read_scores(start_server(model, get_ptx("sm_90a"), **variables)) == pytest.approx(expected, abs=0.005)
    assert max(expected) - min(expected) > 0.05


def test_a_full_gpu_is_a_503_until_memory_is_free(start_server, get_model, get_ptx, tmp_path):
    marker = tmp_path / "full"
    request = EXAMPLE | {"max_tokens": 1}
    with start_server(get_model(64), get_ptx("sm_90a"), EMULATOR_OUT_OF_MEMORY=marker) as server:
        marker.touch()
        reply = server.call(CHAT, request)
        marker.unlink()
        assert server.call(CHAT, request).status == 200
    assert (reply.status, reply.json["error"]["code"], reply.headers["Retry-After"]) == (503, "out_of_memory", "5")
    assert "GPU is out of memory" in reply.text and "CUDA_ERROR" not in reply.text


def test_without_a_driver_the_cuda_build_serves_from_the_cpu(cuda_binary, get_model, tmp_path):
    # An empty file fails to load, and hides a driver that the host may have.
    (tmp_path / "libcuda.so.1").touch()
    env = {"LD_LIBRARY_PATH": f"{tmp_path}:{CUDA_LIBRARIES}"}
    with Server(get_model(64), env=env, binary=cuda_binary) as server:
        assert server.call(CHAT, EXAMPLE).status == 200
        assert "no NVIDIA driver or GPU was found" in server.log
    with pytest.raises(RuntimeError, match=r"error: cannot use cuda:0 .* no NVIDIA driver is installed.* CUDA 13.0\n$"):
        Server(get_model(64), "--device", "cuda", env=env, binary=cuda_binary)


def test_an_old_driver_is_named(start_server, get_model, get_ptx):
    with pytest.raises(RuntimeError, match="driver supports CUDA 12.4, and this build needs CUDA 13.0"):
        start_server(get_model(64), get_ptx("sm_80"), EMULATOR_DRIVER_VERSION=12040)


# The target, the file, the correct text, its replacement, and what must be reported.
FAULTS = {
    "out-of-bounds read": (
        "sm_80",
        "rowwise.cuh",
        "+= bias[i]",
        "+= bias[i + 1]",
        r"out-of-bounds access of 4 bytes.*\n.*kernel add_bias",
    ),
    "missing __syncthreads": (
        "sm_80",
        "attention_ampere.cuh",
        "__syncthreads();\n        if (first",
        "if (first",
        r"data race.*\n.*kernel prefill_attention_64",
    ),
    "wrong mma fragment index": (
        "sm_80",
        "attention_ampere.cuh",
        "key[2], key[3]",
        "key[3], key[2]",
        "failed their start-up check.*attention",
    ),
    "wrong wgmma fragment index": (
        "sm_90a",
        "attention_hopper.cuh",
        "[chunk % 2 * 2 + own]",
        "[chunk % 2 + own * 2]",
        "failed their start-up check.*attention",
    ),
    "missing wait for a full stage": (
        "sm_90a",
        "attention_hopper.cuh",
        "shared.value_ring.await(step);",
        "",
        r"data race.*\n.*kernel attend_hopper_64",
    ),
    "stage released during wgmma": (
        "sm_90a",
        "attention_hopper.cuh",
        "await_product<0>(band.sums.parts);\n            shared.value_ring.release(step - 1);",
        "shared.value_ring.release(step - 1);\n            await_product<0>(band.sums.parts);",
        r"write after an unsynchronised read.*\n.*kernel attend_hopper_64",
    ),
    "missing barrier arrival": (
        "sm_90a",
        "attention_hopper.cuh",
        "if (group == 1 && steps > 1) pass<WORKERS>(other_turn);",
        "",
        r"deadlock.*\n.*kernel attend_hopper_64",
    ),
    "missing wait for the previous grid": (
        "sm_90a",
        "attention.cuh",
        "wait_for_grid_dependency();",
        "",
        r"before griddepcontrol.wait\n.*kernel merge_splits",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_detected(start_server, get_model, tmp_path, fault):
    target, file_name, correct, replacement, expected = FAULTS[fault]
    source = shutil.copytree(KERNEL_SOURCES, tmp_path / "kernels") / file_name
    assert source.read_text().count(correct) == 1
    source.write_text(source.read_text().replace(correct, replacement))
    ptx = compile_ptx(source.parent, target, tmp_path / "faulty.ptx")
    try:
        server = start_server(get_model(64), ptx)
    except RuntimeError as start_up_failure:
        log = str(start_up_failure)
    else:
        # A device fault ends the process, possibly before it replies.
        with server:
            with contextlib.suppress(ConnectionError):
                server.call(CHAT, EXAMPLE | {"documents": DOCUMENTS, "max_tokens": 1})
            log = server.log
    assert re.search(expected, log), log
