//! What a scheduler needs to know of a runner.

use std::ops::Range;

use candle_core::Device;

use crate::models::Config;

/// The CPU's prefill work in a step, in multiply-adds for each thread: a few tens of milliseconds.
const CPU_STEP_OPERATIONS: usize = 600_000_000;
const GPU_STEP_TOKENS: usize = 2048;

#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    pub layer_count: usize,
    pub page_count: usize,
    /// The pages that hold one block of the residual stream.
    pub residual_pages_per_block: usize,
    /// The most tokens in one sequence.
    pub max_model_len: usize,
    pub vocab_size: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct StepLimits {
    /// The most prompt rows in one matrix product.
    pub prefill_chunk_size: usize,
    /// The most rows in a group of prompts that are prefilled together.
    pub max_group_rows: usize,
    /// A step's prefill work, in tokens times layers.
    pub token_budget: usize,
    /// About how many rows a decode step can take before arithmetic costs more than reading the weights.
    pub max_speculative_tokens: usize,
}

/// Enough rows to use each weight many times, yet few enough that running streams barely pause.
pub fn get_prefill_chunk_size(device: &Device) -> usize {
    if device.is_cpu() { 144 } else { 8192 }
}

impl StepLimits {
    pub(crate) fn new(config: &Config, device: &Device, thread_count: usize) -> Self {
        let prefill_chunk_size = get_prefill_chunk_size(device);
        if device.is_cpu() {
            let token_budget = CPU_STEP_OPERATIONS * thread_count / config.count_layer_parameters();
            Self {
                prefill_chunk_size,
                max_group_rows: prefill_chunk_size,
                token_budget: token_budget.max(prefill_chunk_size / 2),
                max_speculative_tokens: 6,
            }
        } else {
            Self {
                prefill_chunk_size,
                max_group_rows: GPU_STEP_TOKENS,
                token_budget: GPU_STEP_TOKENS * config.layers.len(),
                max_speculative_tokens: 32,
            }
        }
    }
}

/// The fewest chunks of at most `max_size`, of about equal sizes.
pub fn split_evenly(range: Range<usize>, max_size: usize) -> impl Iterator<Item = Range<usize>> {
    let size = range.len().div_ceil(range.len().div_ceil(max_size).max(1)).max(1);
    range.clone().step_by(size).map(move |start| start..range.end.min(start + size))
}
