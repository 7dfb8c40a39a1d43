//! The sampler alone, on one thread.

use std::time::Instant;

use anyhow::Result;
use candle_core::{Device, Tensor};
use dsas_engine::{Sampler, SamplingParams};

use super::{Args, median};

/// Llama 3's.
const VOCAB_SIZE: usize = 128_256;
/// Enough rows that they are not in the processor's caches, as after a forward pass.
const ROW_COUNT: usize = 256;

pub fn measure(args: &Args) -> Result<()> {
    let sampled = || SamplingParams { temperature: 0.7, ..SamplingParams::GREEDY };
    let cases = [
        ("greedy", SamplingParams::GREEDY),
        ("temperature", sampled()),
        ("top_p 0.9", SamplingParams { top_p: 0.9, ..sampled() }),
        ("top_p 0.1", SamplingParams { top_p: 0.1, ..sampled() }),
        ("top_k 20", SamplingParams { top_k: 20, top_p: 0.8, ..sampled() }),
        ("logprobs", SamplingParams { logprobs: Some(20), ..SamplingParams::GREEDY }),
    ];
    for (shape, deviation) in [("flat", 0.1f32), ("peaked", 4.0)] {
        let rows: Vec<Vec<f32>> = Tensor::randn(0.0, deviation, (ROW_COUNT, VOCAB_SIZE), &Device::Cpu)?.to_vec2()?;
        for (name, settings) in &cases {
            let mut sampler = Sampler::new(settings.clone(), 0, None);
            let time_round = |_| {
                let start = Instant::now();
                rows.iter().try_for_each(|logits| {
                    sampler.prepare_inputs(&[], &[])?[0].sample_on_host(logits).map(drop).map_err(anyhow::Error::from)
                })?;
                Ok(1e3 * start.elapsed().as_secs_f64() / ROW_COUNT as f64)
            };
            let milliseconds = median((0..args.rounds).map(time_round).collect::<Result<_>>()?);
            args.report(&format!("sampling: {name}, {shape}"), 0, milliseconds, "ms a row", None);
        }
    }
    Ok(())
}
