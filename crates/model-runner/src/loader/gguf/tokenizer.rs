//! `tokenizer.json` and its config, from a GGUF file's vocabulary.

use std::collections::HashSet;

use serde_json::{Map, Value, json};

// GGUF's token types.
const UNKNOWN: i64 = 2;
const CONTROL: i64 = 3;
const USER_DEFINED: i64 = 4;
const UNUSED: i64 = 5;

/// A file names one end token, but these end a turn in whichever model has them.
const TURN_ENDS: [&str; 5] = ["<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|endoftext|>"];

fn field<'a>(metadata: &'a Value, key: &str) -> &'a Value {
    &metadata[format!("tokenizer.ggml.{key}")]
}

fn list<'a>(metadata: &'a Value, key: &str) -> &'a [Value] {
    field(metadata, key).as_array().map_or(&[], Vec::as_slice)
}

/// Each token's id, text and type.
fn tokens(metadata: &Value) -> impl Iterator<Item = (usize, &str, i64)> {
    let types = list(metadata, "token_type");
    list(metadata, "tokens").iter().enumerate().map(move |(id, text)| {
        (id, text.as_str().unwrap_or_default(), types.get(id).and_then(Value::as_i64).unwrap_or(1))
    })
}

fn named_token<'a>(metadata: &'a Value, name: &str) -> Option<&'a str> {
    list(metadata, "tokens").get(field(metadata, &format!("{name}_token_id")).as_u64()? as usize)?.as_str()
}

pub fn end_tokens(metadata: &Value) -> Vec<u64> {
    let named =
        ["eos", "eot", "eom"].into_iter().filter_map(|name| field(metadata, &format!("{name}_token_id")).as_u64());
    named.chain(tokens(metadata).filter(|(_, text, _)| TURN_ENDS.contains(text)).map(|(id, ..)| id as u64)).collect()
}

pub fn config(metadata: &Value) -> Value {
    json!({
        "chat_template": [
            {"name": "default", "template": metadata["tokenizer.chat_template"]},
            {"name": "tool_use", "template": metadata["tokenizer.chat_template.tool_use"]},
        ],
        "bos_token": named_token(metadata, "bos"),
        "eos_token": named_token(metadata, "eos"),
        "add_prefix_space": field(metadata, "add_space_prefix"),
    })
}

pub fn tokenizer(metadata: &Value) -> Result<Value, String> {
    let used = || tokens(metadata).filter(|&(.., kind)| kind != UNUSED);
    let added =
        used().filter(|(.., kind)| matches!(*kind, UNKNOWN | CONTROL | USER_DEFINED)).map(|(id, text, kind)| {
            json!({"id": id, "content": text, "special": kind != USER_DEFINED,
               "single_word": false, "lstrip": false, "rstrip": false, "normalized": false})
        });
    let pre = field(metadata, "pre").as_str().unwrap_or("(none)");
    let (mut tokenizer, adds_bos) = match field(metadata, "model").as_str().unwrap_or("(none)") {
        "gpt2" => (byte_level(metadata, pre)?, matches!(pre, "llama-bpe" | "tekken")),
        "llama" => (sentencepiece(metadata), true),
        other => return Err(format!("tokenizer.ggml.model is {other}; the supported ones are gpt2 and llama")),
    };
    tokenizer["added_tokens"] = added.collect();
    tokenizer["model"]["vocab"] =
        used().map(|(id, text, _)| (text.to_owned(), id.into())).collect::<Map<_, _>>().into();
    if let Some(bos) =
        named_token(metadata, "bos").filter(|_| field(metadata, "add_bos_token").as_bool().unwrap_or(adds_bos))
    {
        let steps = json!([{"SpecialToken": {"id": "bos", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]);
        let special = json!({"bos": {"id": "bos", "ids": [field(metadata, "bos_token_id")], "tokens": [bos]}});
        tokenizer["post_processor"] =
            json!({"type": "TemplateProcessing", "single": steps, "pair": steps, "special_tokens": special});
    }
    Ok(tokenizer)
}

/// GGUF holds only the name of the rule that splits text into words.
fn byte_level(metadata: &Value, pre: &str) -> Result<Value, String> {
    const LEAD: &str = r"[^\r\n\p{L}\p{N}]?";
    const UPPER: &str = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]";
    const LOWER: &str = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]";
    let split = |words: &str, digits: &str, after_signs: &str| {
        let pattern =
            format!(r"{words}|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n{after_signs}]*|\s*[\r\n]+|\s+(?!\S)|\s+");
        json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false})
    };
    let words = format!(r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|{LEAD}\p{{L}}+");
    let qwen = matches!(pre, "qwen2" | "deepseek-r1-qwen");
    let first = match pre {
        "smollm" => json!({"type": "Digits", "individual_digits": true}),
        "llama-bpe" | "smaug-bpe" => split(&words, "{1,3}", ""),
        "tekken" => split(&format!("{LEAD}{UPPER}*{LOWER}+|{LEAD}{UPPER}+{LOWER}*"), "", "/"),
        _ if qwen => split(&words, "", ""),
        _ => return Err(format!("unsupported pre-tokenizer {pre}; a newer conversion of the model may name it")),
    };
    let bytes =
        json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": pre == "smollm"});
    Ok(json!({
        "normalizer": qwen.then(|| json!({"type": "NFC"})),
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [first, bytes]},
        "model": {"type": "BPE", "merges": field(metadata, "merges"), "ignore_merges": !qwen && pre != "smollm"},
    }))
}

/// SentencePiece stores no merges: any two pieces that spell a third merge, the best-scoring first.
fn sentencepiece(metadata: &Value) -> Value {
    let mut pieces: Vec<_> = tokens(metadata).filter(|&(.., kind)| kind == 1).collect();
    let (known, scores): (HashSet<&str>, _) = (pieces.iter().map(|piece| piece.1).collect(), list(metadata, "scores"));
    let score = |id: usize| scores.get(id).and_then(Value::as_f64).unwrap_or(0.0);
    pieces.sort_by(|a, b| score(b.0).total_cmp(&score(a.0)));
    let splits = pieces.iter().flat_map(|(_, text, _)| text.char_indices().skip(1).map(|(at, _)| text.split_at(at)));
    let merges: Vec<_> = splits.filter(|(left, right)| known.contains(left) && known.contains(right)).collect();
    let scheme = if field(metadata, "add_space_prefix") == false { "never" } else { "first" };
    json!({
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": false},
        "model": {"type": "BPE", "merges": merges, "byte_fallback": true},
    })
}
