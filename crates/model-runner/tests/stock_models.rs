//! The decoder against candle-transformers' own Llama and Qwen2, on small models with seeded random weights.

mod common;

use std::collections::HashMap;

use candle_core::{DType, Device, Tensor};
use candle_nn::VarBuilder;
use candle_transformers::models::{llama, qwen2};
use common::{create_decode, create_input, get_logprobs, load_runner};
use dsas_model_runner::{Page, SchedulerOutput};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use serde_json::{Value, json};

const HIDDEN: usize = 256;
const KV_WIDTH: usize = 128;
const INTERMEDIATE: usize = 320;
const VOCAB_SIZE: usize = 96;
const TOLERANCE: f32 = 1e-3;

fn create_config(model_type: &str) -> Value {
    json!({
        "model_type": model_type, "hidden_size": HIDDEN, "intermediate_size": INTERMEDIATE, "vocab_size": VOCAB_SIZE,
        "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256,
        "rms_norm_eps": 1e-5, "rope_theta": 10000.0, "hidden_act": "silu", "tie_word_embeddings": false,
        "sliding_window": 256, "max_window_layers": 2, "use_sliding_window": false,
    })
}

fn create_weights(has_qkv_bias: bool) -> HashMap<String, Tensor> {
    let mut shapes = vec![
        ("model.embed_tokens.weight".to_owned(), vec![VOCAB_SIZE, HIDDEN]),
        ("lm_head.weight".to_owned(), vec![VOCAB_SIZE, HIDDEN]),
        ("model.norm.weight".to_owned(), vec![HIDDEN]),
    ];
    for layer in 0..2 {
        let mut add =
            |name: &str, shape: &[usize]| shapes.push((format!("model.layers.{layer}.{name}"), shape.to_vec()));
        for (name, width) in [("q", HIDDEN), ("k", KV_WIDTH), ("v", KV_WIDTH), ("o", HIDDEN)] {
            add(&format!("self_attn.{name}_proj.weight"), &[width, HIDDEN]);
            if has_qkv_bias && name != "o" {
                add(&format!("self_attn.{name}_proj.bias"), &[width]);
            }
        }
        add("mlp.gate_proj.weight", &[INTERMEDIATE, HIDDEN]);
        add("mlp.up_proj.weight", &[INTERMEDIATE, HIDDEN]);
        add("mlp.down_proj.weight", &[HIDDEN, INTERMEDIATE]);
        add("input_layernorm.weight", &[HIDDEN]);
        add("post_attention_layernorm.weight", &[HIDDEN]);
    }
    let mut rng = StdRng::seed_from_u64(0);
    let create_tensor = |(name, shape): (String, Vec<usize>)| {
        let mean = if name.contains("norm") { 1.0 } else { 0.0 };
        let values = (0..shape.iter().product()).map(|_| mean + rng.random_range(-0.15..0.15)).collect();
        (name, Tensor::from_vec::<_, f32>(values, shape, &Device::Cpu).unwrap())
    };
    shapes.into_iter().map(create_tensor).collect()
}

/// `compute_logits` gives the stock model's logits after the last token.
fn assert_equal_logprobs(
    config: &Value,
    weights: HashMap<String, Tensor>,
    compute_logits: impl Fn(VarBuilder, &Tensor) -> Tensor,
) {
    let directory = tempfile::tempdir().unwrap();
    std::fs::write(directory.path().join("config.json"), config.to_string()).unwrap();
    candle_core::safetensors::save(&weights, directory.path().join("model.safetensors")).unwrap();
    let mut runner = load_runner(directory.path().to_str().unwrap(), DType::F32);
    let tokens: Vec<u32> = (0..100).map(|index| index * index % VOCAB_SIZE as u32).collect();
    let pages: Vec<Page> = (0..runner.capacity.page_count as Page).collect();
    let decodes = vec![create_decode(&tokens, 0, &pages, &create_input(&runner))];
    let outputs = runner.execute(&SchedulerOutput { decodes, ..SchedulerOutput::default() }).unwrap().decodes.remove(0);

    let weights = VarBuilder::from_tensors(weights, DType::F32, &Device::Cpu);
    let logits = compute_logits(weights, &Tensor::from_slice(&tokens, (1, tokens.len()), &Device::Cpu).unwrap());
    let expected: Vec<f32> = candle_nn::ops::log_softmax(&logits.flatten_all().unwrap(), 0).unwrap().to_vec1().unwrap();
    let compute_error =
        |row: usize| get_logprobs(&outputs[row]).iter().zip(&expected).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max);
    assert!(compute_error(99) < TOLERANCE, "{}", compute_error(99));
    assert!(compute_error(98) > 10.0 * TOLERANCE, "another row must not pass");
}

#[test]
fn llama_equals_the_stock_model_with_and_without_rope_scaling() {
    let scaling = json!({
        "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
        "original_max_position_embeddings": 64,
    });
    for rope_scaling in [Value::Null, scaling] {
        let mut config = create_config("llama");
        config["rope_scaling"] = rope_scaling;
        assert_equal_logprobs(&config, create_weights(false), |weights, tokens| {
            let config = serde_json::from_value::<llama::LlamaConfig>(config.clone()).unwrap().into_config(false);
            let mut cache = llama::Cache::new(false, DType::F32, &config, &Device::Cpu).unwrap();
            llama::Llama::load(weights, &config).unwrap().forward(tokens, 0, &mut cache).unwrap()
        });
    }
}

#[test]
fn qwen2_equals_the_stock_model() {
    let config = create_config("qwen2");
    assert_equal_logprobs(&config, create_weights(true), |weights, tokens| {
        let config = serde_json::from_value(config.clone()).unwrap();
        qwen2::ModelForCausalLM::new(&config, weights).unwrap().forward(tokens, 0).unwrap()
    });
}
