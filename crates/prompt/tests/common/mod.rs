use std::sync::{Arc, LazyLock};

use dsas_prompt::{ModelFiles, PromptFormat};
use serde_json::{Map, Value, json};

/// Control tokens, after the 256 bytes and a few merges. Only the first five are marked special.
pub const CONTROLS: [&str; 9] = [
    "<|im_start|>",
    "<|im_end|>",
    "[TOOL_CALLS]",
    "[CALL_ID]",
    "[ARGS]",
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
];
const MERGES: [(&str, &str); 6] = [("Ġ", "a"), (".", "Ċ"), ("Ċ", "Ċ"), (">", "a"), (".", "<"), ("a", "Ã")];
pub const FIRST_CONTROL: u32 = 256 + MERGES.len() as u32;

/// A byte-level tokenizer whose merges cross the edges of spans and characters, under the given template.
pub fn format(template: &str) -> Arc<PromptFormat> {
    let mut shifted = '\u{100}'..;
    let bytes = (0..=255u8)
        .map(|byte| if matches!(byte, 33..=126 | 161..=172 | 174..) { byte.into() } else { shifted.next().unwrap() });
    let words = bytes.map(String::from).chain(MERGES.map(|(a, b)| format!("{a}{b}")));
    let vocabulary: Map<String, Value> = words.zip((0..).map(Value::from)).collect();
    let added = (FIRST_CONTROL..).zip(CONTROLS).map(|(id, content)| {
        json!({"id": id, "content": content, "special": id < FIRST_CONTROL + 5,
               "single_word": false, "lstrip": false, "rstrip": false, "normalized": false})
    });
    let tokenizer = json!({
        "added_tokens": added.collect::<Vec<_>>(),
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false},
        "model": {"type": "BPE", "vocab": vocabulary, "merges": MERGES},
    });
    let files = ModelFiles {
        tokenizer: (tokenizer.to_string(), "tokenizer.json".into()),
        tokenizer_config: json!({"chat_template": template, "bos_token": "<|im_start|>", "eos_token": "<|im_end|>"}),
        config: Value::Null,
        generation_config: Value::Null,
        chat_template: None,
        tool_template: None,
    };
    let format = PromptFormat::load(&files, FIRST_CONTROL as usize + CONTROLS.len());

    Arc::new(format.unwrap())
}

pub static CHATML: LazyLock<Arc<PromptFormat>> =
    LazyLock::new(|| format(include_str!("../../../../tests/templates/smollm3.jinja")));

pub fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { rng_seed, failure_persistence: None, ..Default::default() }
}
