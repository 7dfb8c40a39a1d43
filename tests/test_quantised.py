"""GGUF files, int8, and drafting."""

import json
import os

import gguf
import numpy as np
import pytest
from checkpoints import ADDED, SPECIAL, VOCABULARY
from harness import EXAMPLE, SMALL_MODEL, Server, failure, user
from safetensors.numpy import load_file
from transformers import AutoConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

Type = gguf.GGMLQuantizationType


def write_vocabulary(writer, folder, sentencepiece):
    saved = json.loads((folder / "tokenizer.json").read_text())
    ids = saved["model"]["vocab"] | {token["content"]: token["id"] for token in saved["added_tokens"]}
    tokens = sorted(ids, key=ids.get) + [f"[PAD{index}]" for index in range(len(ids), VOCABULARY)]
    kinds = {"[PAD": gguf.TokenType.UNUSED, "<0x": gguf.TokenType.BYTE}
    kinds |= dict.fromkeys(SPECIAL, gguf.TokenType.CONTROL) | dict.fromkeys(ADDED, gguf.TokenType.USER_DEFINED)
    writer.add_token_list(tokens)
    writer.add_token_types([next((kinds[start] for start in kinds if token.startswith(start)), 1) for token in tokens])
    writer.add_tokenizer_model("llama" if sentencepiece else "gpt2")
    if sentencepiece:
        writer.add_token_scores([-float(index) for index in range(len(tokens))])
    else:
        writer.add_tokenizer_pre("qwen2")
        writer.add_token_merges([" ".join(pair) for pair in saved["model"]["merges"]])
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    writer.add_chat_template(json.loads((folder / "tokenizer_config.json").read_text())["chat_template"])


def to_gguf(folder, path, kind=Type.F32, split_max_tensors=0, metadata=None):
    config = AutoConfig.from_pretrained(folder)
    architecture = {"mistral": "llama"}.get(config.model_type, config.model_type)
    size, rope = getattr(config, "head_dim", 16), config.rope_parameters
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=split_max_tensors)
    for key, value in (metadata or {}).items():
        (writer.add_float32 if isinstance(value, float) else writer.add_int32)(key, value)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(size)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(rope["rope_theta"])
    if config.model_type == "mistral":
        writer.add_sliding_window(config.sliding_window)
    if rope["rope_type"] == "yarn":
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(rope["factor"])
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    if rope["rope_type"] == "llama3":
        plain = rope["rope_theta"] ** -(np.arange(0, size, 2) / size)
        writer.add_tensor("rope_freqs.weight", (plain / LlamaRotaryEmbedding(config).inv_freq.numpy()).astype("f4"))
    write_vocabulary(writer, folder, config.model_type == "mistral")

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], config.num_hidden_layers)
    for name, weight in (item for shard in folder.glob("*.safetensors") for item in load_file(shard).items()):
        if architecture == "llama" and ("q_proj" in name or "k_proj" in name):
            weight = weight.reshape(-1, 2, size // 2, *weight.shape[1:]).swapaxes(1, 2).reshape(weight.shape)
        stored = kind if weight.ndim == 2 and weight.shape[1] % 32 == 0 else Type.F32
        writer.add_tensor(names.get_name(name, (".weight", ".bias")), gguf.quantize(weight, stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def behaviour(model, *flags):
    """The prompt's tokens, the first token's log-probabilities, and the gates."""
    with Server(model, *flags) as server:
        fields = {"max_tokens": 1, "logprobs": True, "top_logprobs": 5, "ignore_eos": True}
        reply, rendered = server.chat(**EXAMPLE | fields), server.render(**EXAMPLE)
    top = [entry["logprob"] for entry in reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]]
    return rendered, top, [paragraph["gate"] for paragraph in reply["dsas"]["paragraphs"]]


@pytest.mark.parametrize("family", ["llama3", "mistral", "qwen2", "qwen3"])
def test_a_gguf_file_equals_its_checkpoint(checkpoint, tmp_path, family):
    expected, actual = behaviour(checkpoint(family)), behaviour(to_gguf(checkpoint(family), tmp_path / "model.gguf"))
    assert actual[0] == expected[0]
    assert actual[1] + actual[2] == pytest.approx(expected[1] + expected[2], abs=2e-3)


@pytest.mark.parametrize("kind", [Type.F16, Type.BF16, Type.Q8_0])
def test_narrower_gguf_types_stay_close(checkpoint, tmp_path, kind):
    exact = behaviour(checkpoint("llama3"))[1]
    assert behaviour(to_gguf(checkpoint("llama3"), tmp_path / "model.gguf", kind))[1] == pytest.approx(exact, abs=0.3)


def test_a_cut_or_foreign_gguf_file_is_named(checkpoint, tmp_path):
    path = to_gguf(checkpoint("llama3"), tmp_path / "model.gguf")
    for size in (path.stat().st_size - 100, 2000, 0):
        os.truncate(path, size)
        assert f"{path}: " in failure("--model", path)


def test_a_split_gguf_equals_its_checkpoint(checkpoint, tmp_path):
    to_gguf(checkpoint("qwen2"), tmp_path / "model.gguf", split_max_tensors=20)
    first, second, third = sorted(tmp_path.glob("model-*.gguf"))
    assert behaviour(first)[1] == pytest.approx(behaviour(checkpoint("qwen2"))[1], abs=2e-3)
    third.unlink()
    assert f"has no {third}" in failure("--model", second)
    assert "split.count is 3" in failure("--model", first.rename(tmp_path / "renamed.gguf"))


def test_yarn_attn_factor_is_ignored_as_in_llama_cpp(checkpoint, tmp_path):
    metadata = {"qwen2.rope.scaling.yarn_attn_factor": 0.878}
    path = to_gguf(checkpoint("qwen2"), tmp_path / "model.gguf", metadata=metadata)
    assert behaviour(path)[1] == pytest.approx(behaviour(checkpoint("qwen2"))[1], abs=2e-3)


@pytest.mark.parametrize("setting", [{"temp": 0.0}, {"top_k": 1}, {"top_p": 0.001}, {"min_p": 1.0}])
def test_a_gguf_file_sets_the_sampling_defaults(checkpoint, tmp_path, setting):
    metadata = {f"general.sampling.{key}": value for key, value in setting.items()}
    with Server(to_gguf(checkpoint("llama3"), tmp_path / "model.gguf", metadata=metadata)) as server:

        def count_distinct_texts(**fields):
            reply = server.post("/v1/completions", {"prompt": "Go", "n": 4, "seed": 1, **fields})
            return len({choice["text"] for choice in reply["choices"]})

        assert count_distinct_texts() == 1
        assert count_distinct_texts(temperature=1, top_k=0, top_p=1, min_p=0) == 4


def test_int8_answers_like_bf16(real):
    request = {"messages": user("What is the capital of France?"), "logprobs": True, "max_tokens": 7}
    with Server(SMALL_MODEL, "--quant", "int8") as server:
        answers = [each.chat(**request)["choices"][0]["logprobs"]["content"] for each in (server, real)]
    assert [token["token"] for token in answers[0]] == [token["token"] for token in answers[1]]
    logprobs = [[token["logprob"] for token in answer] for answer in answers]
    assert logprobs[0] == pytest.approx(logprobs[1], abs=0.2)
    assert logprobs[0] != logprobs[1]


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.7, "seed": 5, "n": 2}])
def test_drafting_changes_no_output(real, sampling):
    quote = [*user("Repeat passage 1."), {"role": "assistant", "content": "Appliances can be returned"}]
    request = {"messages": quote, "documents": EXAMPLE["documents"][:2], "max_tokens": 40, "logprobs": True} | sampling
    before = real.metric('dsas_draft_tokens_total{result="accepted"}')
    with Server(SMALL_MODEL, "--draft", "false") as server:
        assert real.chat(**request)["choices"] == server.chat(**request)["choices"]
        assert server.metric("dsas_draft_tokens_total") == 0
    real.await_idle()
    assert real.metric('dsas_draft_tokens_total{result="accepted"}') > before
