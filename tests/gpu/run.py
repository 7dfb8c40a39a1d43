"""Every GPU check and benchmark, for a machine with PyTorch but no Rust and no network. Prints one table.

    python3 tests/gpu/run.py PATH/TO/dsas [parity] [portable] [focus] [scorer] [memory] [attention] [serving] [sanitizer]

The binary is one built with `--features cuda`. Checkpoints have random weights and are made in a temporary folder.
"""

import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from pathlib import Path

TESTS = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(TESTS), str(TESTS / "reference")]
os.environ["TEST_BINARY"] = str(Path(sys.argv[1]).resolve())

import checkpoints  # noqa: E402
import dsas_reference  # noqa: E402
import torch  # noqa: E402
from harness import BINARY, CHAT, EXAMPLE, Server, failure  # noqa: E402
from parity import compare, long_documents, steering_effect  # noqa: E402
from transformers import AutoModelForCausalLM, LlamaConfig  # noqa: E402

# Where the system has no cuBLAS or cuRAND, the binary finds PyTorch's.
LIBRARIES = [os.environ.get("LD_LIBRARY_PATH"), *Path(torch.__file__).parent.parent.glob("nvidia/*/lib")]
os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(map(str, filter(None, LIBRARIES)))

SCRATCH = tempfile.TemporaryDirectory()
CUDA = ["--device", "cuda"]
LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32}
LLAMA_8B |= {"num_key_value_heads": 8, "vocab_size": 128256, "max_position_embeddings": 131072}
DOCUMENTS = long_documents(5)
LENGTHS = [2048, 8192, 32768]
rows = []


def record(name, figure, goal, met):
    rows.append((name, figure, goal, {True: "ok", False: "MISSED", None: ""}[met]))
    print(*rows[-1], sep=" | ", file=sys.stderr, flush=True)


@contextmanager
def attempt(name):
    """A failure becomes a row, and the checks after it still run."""
    try:
        yield
    except Exception as error:
        traceback.print_exc()
        record(name, f"failed: {error!r:.60}", "", False)


def folder(name):
    path = Path(SCRATCH.name) / name
    path.mkdir(exist_ok=True)
    return path


def small_model(name, family, head_size):
    # Qwen2.5-7B has seven query heads for each key head, which does not divide a tile.
    heads = {"hidden_size": 112, "num_attention_heads": 14} if family == "qwen2" else {}
    return checkpoints.make(folder(name), family, head_dim=head_size, intermediate_size=104, **heads)


def parity(*flags):
    """With no position weight, a rank that rounding flips moves no gate far."""
    decision_count = 3 * len(DOCUMENTS)
    for family, size in [("llama3", 128), ("mistral", 64), ("qwen2", 128), ("qwen3", 64), ("smollm3", 64)]:
        model, label = small_model(family, family, size), " ".join([family, *flags[1:]])
        modes = {"plain": {"mode": "off"}, "steered": {"beta": 0.2, "alpha": 0, "layer_fraction": 0.75}}
        with Server(model, *CUDA, *flags) as server:
            for name, dsas in modes.items():
                result = compare(server, model, DOCUMENTS, dsas, 1, fixed_decisions=True)
                error = result.mean_logprob_error
                figure = f"mean log-probability error {error:.3f}, gates {result.gate_error:.3f}"
                met = error < 0.1 and result.gate_error < 0.25
                record(f"{label}, {name}, {result.tokens} tokens", figure, "0.1, 0.25", met)
            record(f"{label}, RAS decisions changed", f"{result.changed_decisions} of {decision_count}", "", None)
            effect = statistics.mean(steering_effect(server, DOCUMENTS, result))
            record(f"{label}, steering's own effect", f"{effect:.3f}", "5x the error", effect > 5 * error)
            ragged(server, label)


def portable():
    """What cards before Hopper run."""
    parity("--isa", "portable")


def ragged(server, label):
    def logprobs(count):
        fields = {"documents": long_documents(2)[:count], "max_tokens": 20, "cache_salt": str(time.time_ns())}
        # The token is forced, so that rounding cannot send two runs down different paths.
        reply = server.chat(**EXAMPLE | fields, logprobs=True, logit_bias={300: 100}, dsas={"alpha": 0})
        return [token["logprob"] for token in reply["choices"][0]["logprobs"]["content"]]

    with ThreadPoolExecutor(8) as pool:
        together = sum(pool.map(logprobs, range(2, 17, 2)), [])
    error = max(abs(a - b) for a, b in zip(together, sum(map(logprobs, range(2, 17, 2)), []), strict=True))
    record(f"{label}, ragged batch against alone", f"log-probabilities {error:.3f}", "0.1", error < 0.1)


def focus():
    """What is read from the attention, on the card and on the CPU. The profile's chosen biases set most aside."""
    model, path = small_model("focus", "llama3", 128), folder("focus") / "profile.json"
    subprocess.run([BINARY, "calibrate", "--model", model, *CUDA, "--generated", "9", "-o", path], check=True)
    profile = json.loads(path.read_text())
    weights = profile["weights"]
    weights["breadth"] = {"bias": -9, "weights": [0] * len(weights["breadth"]["weights"])}
    # Only single paragraphs count, and the heads' favourite by far the most.
    weights["sets"] = {"bias": 0, "weights": [1000, 0, 0, 50] + [0] * (len(weights["sets"]["weights"]) - 4)}
    path.write_text(json.dumps(profile))

    def read(*device):
        with Server(model, "--profile", path, *device) as server:
            options = [{"mode": "focus", "beta": beta, "citations": True, "attention": True} for beta in (0, 0.3)]
            fields = {"max_tokens": 4, "logprobs": True, "logit_bias": {300: 100}}
            replies = [server.chat(**EXAMPLE | fields, dsas=dsas) for dsas in options]
        logprobs = [token["logprob"] for reply in replies for token in reply["choices"][0]["logprobs"]["content"]]
        aside = [paragraph["set_aside"] for reply in replies for paragraph in reply["dsas"]["paragraphs"]]
        return torch.tensor(logprobs), torch.tensor(replies[1]["dsas"]["attention"]["paragraphs"]), aside

    card, host = read(*CUDA), read("--device", "cpu")
    record(
        "focus, set aside as on the CPU",
        f"{sum(card[2])} of {len(card[2])}",
        "same",
        any(card[2]) and card[2] == host[2],
    )
    for name, ours, theirs, goal in zip(("log-probabilities", "attention"), card, host, (0.3, 0.02), strict=False):
        error = float((ours - theirs).abs().max())
        record(f"focus, {name}", f"{error:.3f}", str(goal), error < goal)


def scorer():
    """A scorer's features on the GPU and on the CPU, and its scores while a second model decodes on the same GPU."""
    model = small_model("scorer", "llama3", 64)

    def calibrate(device):
        path = folder("scorer") / f"{device}.json"
        flags = ["--as-scorer", "--model", model, "--device", device, "--cache-size", "256MiB", "--generated", "9"]
        subprocess.run([BINARY, "calibrate", *flags, "-o", path], check=True)
        readings = path.with_suffix(".readings.jsonl").read_text().splitlines()
        return path, torch.tensor([share for line in readings for share in json.loads(line)["result"]["shares"]])

    (profile, actual), (_, expected) = calibrate("cuda"), calibrate("cpu")
    error = float((actual - expected).abs().mean() / expected.mean())
    record("scorer, relative error of the features", f"{error:.3f}", "0.05", error < 0.05)

    with Server(model, "--scorer", model, "--scorer-profile", profile, *CUDA) as server, ThreadPoolExecutor(8) as pool:

        def read_scores(index):
            fields = {"max_tokens": 32, "ignore_eos": True, "cache_salt": str(index), "dsas": {"mode": "focus"}}
            return [paragraph["score"] for paragraph in server.chat(**EXAMPLE | fields)["dsas"]["paragraphs"]]

        alone = torch.tensor(read_scores(-1))
        error = float((torch.tensor(list(pool.map(read_scores, range(32)))) - alone).abs().max())
    record("scorer, beside other requests", f"{error:.3f}", "0.02", error < 0.02)


def memory():
    """Another program takes the card's free memory while the server runs, and then gives it back."""
    model = checkpoints.make(folder("wide"), "llama3", head_dim=128, intermediate_size=65536)
    refusal = failure("--model", model, *CUDA, "--cache-size", "1TiB")
    record("a cache larger than the card", refusal[:50], "refused", "not enough memory" in refusal)
    with Server(model, *CUDA) as server:
        request = EXAMPLE | {"documents": DOCUMENTS, "max_tokens": 1}
        taken = torch.empty(torch.cuda.mem_get_info()[0] - (64 << 20), dtype=torch.uint8, device="cuda")
        starved = server.call(CHAT, request)
        print(starved.text, file=sys.stderr)
        del taken
        torch.cuda.empty_cache()
        statuses = starved.status, server.call(CHAT, request).status
        met = statuses == (503, 200) and "out of memory" in starved.text
        record("a full GPU, then a free one", f"statuses {statuses}", "503, then 200", met)


def bench(model, *flags, prefix=()):
    command = [*prefix, BINARY, "bench", "--json", "--model", str(model), *CUDA, *map(str, flags)]
    result = subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout=300)
    print(result.stdout, end="", file=sys.stderr, flush=True)
    result.check_returncode()
    lines = result.stdout.splitlines()
    return {(row["name"], row["tokens"]): row for row in (json.loads(line) for line in lines if line.startswith("{"))}


def sanitizer():
    """The start-up check launches every kernel, and the measures add long prompts and batches."""
    for tool, size in [("memcheck", 128), ("memcheck", 64), ("racecheck", 128), ("synccheck", 64)]:
        model = small_model(f"sanitized-{size}", "qwen3", size)
        measures = "warm,batch" if tool == "memcheck" else "prefill"
        flags = ["--measure", measures, "--prompt-tokens", 700, "--rounds", 1, "--cache-size", "256MiB"]
        # Drafts could end one stream before the last has begun.
        flags += ["--draft", "false"]
        # It reports on stdout, which `bench` copies to stderr. `--log-file /dev/stderr` would truncate a redirected log.
        prefix = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
        name = f"compute-sanitizer {tool}, heads of {size}"
        with attempt(name):
            bench(model, *flags, prefix=prefix)
            record(name, "clean", "clean", True)


def seconds(work, rounds=5):
    def once():
        torch.cuda.synchronize()
        start = time.perf_counter()
        work()
        torch.cuda.synchronize()
        return time.perf_counter() - start

    once()
    return statistics.median(once() for _ in range(rounds))


def flex_rate(length):
    """Compiled FlexAttention's TFLOP/s, with the reference's factors for ten paragraphs."""
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    gates = torch.linspace(0.7, 1, 10).tolist()
    small = dsas_reference.factors(gates, [(m, m + 1) for m in range(10)], (10, 11), 11, dsas_reference.Knobs()).cuda()
    segment = (torch.arange(length, device="cuda") * 10 // (length - 30)).clamp(max=10).int()
    mask = create_block_mask(lambda _b, _h, row, column: row >= column, None, None, length, length)
    query, key, value = (torch.randn(1, heads, length, 128, device="cuda").bfloat16() for heads in (32, 8, 8))

    def steer(score, _batch, _head, row, column):
        return score * small[segment[row], segment[column]]

    attend = torch.compile(flex_attention, dynamic=False)
    elapsed = seconds(lambda: [attend(query, key, value, steer, mask, enable_gqa=True) for _ in range(10)]) / 10
    return 2 * length**2 * 4096 / elapsed / 1e12


@cache
def kernel_figures():
    LlamaConfig(**LLAMA_8B).save_pretrained(folder("shape"))
    return bench(folder("shape"), "--measure", "kernels", "--prompt-tokens", ",".join(map(str, LENGTHS)))


def attention():
    for length in LENGTHS:
        ours, flex = kernel_figures()["kernel: attention, steered", length]["value"] / 1e3, flex_rate(length)
        record(
            f"steered attention, {length} tokens", f"{ours:.0f} TFLOP/s", f"FlexAttention's {flex:.0f}", ours >= flex
        )


@torch.no_grad()
def save_and_time_transformers(path):
    """Stock transformers' milliseconds to the first token at 8k, and the bytes that a decode step reads."""
    with torch.device("cuda"):
        config = LlamaConfig(**LLAMA_8B)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, attn_implementation="sdpa")
    model.save_pretrained(path)
    stock = 1e3 * seconds(lambda: model(torch.randint(600, (1, 8192), device="cuda"), logits_to_keep=1))
    return stock, 2 * (model.num_parameters() - model.get_input_embeddings().weight.numel())


def serving():
    (bandwidth,) = (row["value"] for (name, _), row in kernel_figures().items() if name.startswith("ceiling: memory"))
    stock, streamed = save_and_time_transformers(folder("8b"))
    torch.cuda.empty_cache()
    checkpoints.save_tokenizer(folder("8b"), "llama3")
    # A token with no text sends no chunk to time, so every one gets some.
    tokenizer = json.loads((folder("8b") / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary |= {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    vocabulary |= {f"word{index}": index for index in range(len(vocabulary), LLAMA_8B["vocab_size"])}
    (folder("8b") / "tokenizer.json").write_text(json.dumps(tokenizer))

    with Server(folder("8b"), *CUDA) as server:
        check = int(re.search(r'"check_ms":(\d+)', server.log)[1])
        record("start-up check", f"{check} ms", "1000", check < 1000)
    flags = ["--prompt-tokens", 8192, "--rounds", 5, "--clients", 32, "--draft", "false"]
    figures = bench(folder("8b"), "--measure", "steering,decode,batch", *flags)
    first, decode = figures["first token: paper", 8192], figures["decode: dsas", 0]["value"]
    record("first token, 8k", f"{first['value']:.0f} ms", f"transformers' {stock:.0f}", first["value"] <= stock)
    record("paper over off", f"{first['ratio']:.3f}", "1.03", first["ratio"] <= 1.03)
    share = decode * streamed / 1e9 / bandwidth
    record("decode, one stream", f"{decode:.0f} tokens/s, {share:.0%} of the bound", "70%", share >= 0.7)
    record("decode, 32 streams", f"{figures['batch: 32 streams', 0]['value']:.0f} tokens/s", "", None)
    short = bench(folder("8b"), "--measure", "throughput", "--prompt-tokens", 330, "--clients", 64, "--draft", "false")
    record(
        "64 clients, 330 tokens in, 16 out", f"{short['throughput: dsas', 330]['value'] / 60:.0f} requests/s", "", None
    )
    long = bench(folder("8b"), "--measure", "prefill", "--prompt-tokens", 32768, "--documents", 200, "--rounds", 1)
    record("32k tokens, 200 paragraphs", f"{long['prefill: dsas', 32768]['value']:.0f} tokens/s", "fits", True)


if __name__ == "__main__":
    stages = {
        stage.__name__: stage for stage in (parity, portable, focus, scorer, memory, attention, serving, sanitizer)
    }
    for name in sys.argv[2:] or stages:
        with attempt(name):
            stages[name]()
    widths = [max(len(row[column]) for row in rows) for column in range(4)]
    for row in [("check", "figure", "goal", ""), *rows]:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
    sys.exit(any(row[3] == "MISSED" for row in rows))
