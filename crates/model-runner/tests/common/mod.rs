//! Drives a runner without a scheduler.

use std::sync::Arc;

use dsas_kernels::{Cpu, Isa, SamplingInput};
use dsas_model_runner::*;

pub fn load_runner(model: &str, dtype: DType) -> Runner {
    let checkpoint = Checkpoint::open(model, None).unwrap();
    let config = checkpoint.config().unwrap();
    let backend = Arc::new(Cpu::new(Isa::best(), dtype).unwrap());
    let budget = Budget::plan(&config, &*backend, Some(64 << 20), None, None).unwrap();
    Runner::new(Decoder::load(&checkpoint, config, backend).unwrap(), budget, 2).unwrap()
}

/// A greedy input that reports the whole distribution.
pub fn create_input(runner: &Runner) -> SamplingInput {
    SamplingInput { logprob_count: Some(runner.capacity.vocab_size), ..SamplingInput::GREEDY }
}

/// By token id.
pub fn get_logprobs(output: &ModelOutput) -> Vec<f32> {
    let mut top = output.token.clone().unwrap().logprobs.unwrap().top;
    top.sort_by_key(|&(id, _)| id);
    top.into_iter().map(|(_, logprob)| logprob).collect()
}

pub fn create_decode(tokens: &[u32], position: usize, pages: &[Page], input: &SamplingInput) -> ScheduledDecode {
    ScheduledDecode {
        tokens: tokens.to_vec(),
        position,
        block_table: Arc::new(pages.to_vec()),
        sentences: Arc::default(),
        sampling_inputs: vec![input.clone(); tokens.len()],
    }
}
