"""Tiny random-weight checkpoints of each family, made on the spot."""

import json

import torch
from harness import EXAMPLE, ROOT
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

SPECIAL = (
    "<unk> <s> </s> <|im_start|> <|im_end|> <|start_header_id|> <|end_header_id|> <|eot_id|> "
    "[INST] [/INST] [TOOL_CALLS] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] [/TOOL_RESULTS]"
).split()
ADDED = "<think> </think> <tool_call> </tool_call> <tool_response> </tool_response> <｜User｜> <｜Assistant｜>".split()
VOCABULARY = 640

LLAMA3_ROPE = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 512}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024, "rope_theta": 1e6}
# For each: the model type, its template, and what sets it apart.
FAMILIES = {
    "llama2": ("llama", "llama2", {"num_key_value_heads": 4, "attention_bias": True, "mlp_bias": True}),
    "llama3": ("llama", "llama3", {"rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, **LLAMA3_ROPE}}),
    "mistral": ("mistral", "mistral", {"sliding_window": 300}),
    "qwen2": ("qwen2", "qwen", {"rope_parameters": YARN}),
    "qwen3": (
        "qwen3",
        "qwen",
        {"head_dim": 48, "use_sliding_window": True, "sliding_window": 900, "max_window_layers": 3},
    ),
    "smollm3": ("smollm3", "smollm3", {"no_rope_layer_interval": 2, "tie_word_embeddings": True}),
    "deepseek": ("llama", "deepseek", {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}}),
}


def make_tokenizer(sentencepiece):
    tokenizer = Tokenizer(models.BPE(byte_fallback=sentencepiece, unk_token="<unk>" if sentencepiece else None))
    if sentencepiece:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
        reserved, alphabet = SPECIAL + [f"<0x{byte:02X}>" for byte in range(256)], []
    else:
        tokenizer.normalizer = normalizers.NFC()
        words = pre_tokenizers.Split(Regex(PRETOKENIZE_REGEX), "isolated")
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(False, use_regex=False)])
        tokenizer.decoder = decoders.ByteLevel()
        reserved, alphabet = SPECIAL, pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=600, special_tokens=reserved, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([document["text"] for document in EXAMPLE["documents"]], trainer)
    saved = json.loads(tokenizer.to_str())
    saved["added_tokens"] = saved["added_tokens"][: len(SPECIAL)]
    tokenizer = Tokenizer.from_str(json.dumps(saved))
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ADDED])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer


def save_tokenizer(folder, template):
    sentencepiece = template in ("llama2", "mistral")
    tokenizer = make_tokenizer(sentencepiece)
    if template == "llama2":
        # Llama 2's file has this older form.
        tokenizer.pre_tokenizer = None
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {
        "tokenizer_class": "LlamaTokenizer" if sentencepiece else "PreTrainedTokenizerFast",
        "bos_token": "<s>",
        "eos_token": "</s>",
        "chat_template": (ROOT / f"tests/templates/{template}.jinja").read_text(),
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def make(folder, family, **overrides):
    model_type, template, particular = FAMILIES[family]
    shape = {"hidden_size": 64, "intermediate_size": 100, "num_hidden_layers": 4, "num_attention_heads": 4}
    shape |= {"num_key_value_heads": 2, "vocab_size": VOCABULARY, "max_position_embeddings": 4096}
    ids = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **shape | ids | particular | overrides))
    with torch.no_grad():
        for name, weight in model.named_parameters():
            # Queries and keys of deviation 1.8 give scores of deviation 3.2, which steering can move.
            gain = 1.8 if any(part in name for part in ("q_proj", "k_proj", "q_norm", "k_norm")) else 1
            if "norm" in name:
                weight.normal_(gain, 0.1)
            else:
                weight.normal_(0, 0.3 if name.endswith("bias") else gain / weight.shape[1] ** 0.5)
    model.save_pretrained(folder, max_shard_size="200KB" if family == "qwen2" else "5GB")
    save_tokenizer(folder, template)
    return folder
