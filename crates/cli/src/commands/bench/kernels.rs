//! The machine's ceilings, and the kernels alone on random values in the model's shapes.

use std::time::Instant;

use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use dsas_kernels::{Backend, Batch, Cpu, Element, Matrix, Norm, PAGE_TOKENS, Page, Segment};
use dsas_method::{Spans, SteeringParams};
use dsas_model_runner::Config;

use super::{Args, median};

const GIGA: f64 = 1e9;
/// Larger than any processor's caches.
const STREAMED_BYTES: usize = 1 << 30;

pub fn measure(args: &Args, config: &Config, backend: &dyn Backend) -> Result<()> {
    let bench = Bench { args, config, backend };
    let (mut arithmetic, mut attention, bandwidth) = (None, None, bench.bandwidth()?);
    args.report(&format!("ceiling: memory, {}", backend.name()), 0, bandwidth / GIGA, "GB/s", None);
    if backend.device().is_cpu() {
        let float = if backend.dtype() == DType::F32 { Element::F32 } else { Element::Bf16 };
        let weights = if backend.weight_size(None) < 2.0 { Element::Byte } else { float };
        for (name, element) in [("f32", Element::F32), ("bf16", Element::Bf16), ("int8", Element::Byte)] {
            let ceiling = (0..3).map(|_| Cpu::ceiling(args.model.isa(), element)).fold(0.0, f64::max);
            args.report(&format!("ceiling: {name}"), 0, ceiling / GIGA, "Gop/s", None);
            arithmetic = arithmetic.or((element == weights).then_some(ceiling));
            attention = attention.or((element == float).then_some(ceiling));
        }
    }
    bench.linear(arithmetic, bandwidth)?;
    args.prompt_tokens.iter().try_for_each(|&tokens| bench.attention(tokens as usize, attention))
}

struct Bench<'a> {
    args: &'a Args,
    config: &'a Config,
    backend: &'a dyn Backend,
}

impl Bench<'_> {
    /// The seconds that `work` takes, from runs of at least a fifth of a second.
    fn time<T>(&self, work: impl Fn() -> candle_core::Result<T>) -> Result<f64> {
        let run = |times: u32| -> Result<f64> {
            let start = Instant::now();
            (0..times).try_for_each(|_| work().map(|result| drop(std::hint::black_box(result))))?;
            self.backend.device().synchronize()?;
            Ok(start.elapsed().as_secs_f64() / f64::from(times))
        };
        let times = (0.2 / run(1).and_then(|_| run(1))?).ceil() as u32;
        Ok(median((0..self.args.rounds).map(|_| run(times)).collect::<Result<_>>()?))
    }

    /// Bytes a second: read by the CPU, or read and written in a copy on a GPU.
    fn bandwidth(&self) -> Result<f64> {
        if self.backend.device().is_cpu() {
            return Ok(STREAMED_BYTES as f64 / self.time(Cpu::streaming(self.args.model.isa(), STREAMED_BYTES)?)?);
        }
        let words = Tensor::zeros(STREAMED_BYTES / 4, DType::F32, self.backend.device())?;
        Ok(2.0 * STREAMED_BYTES as f64 / self.time(|| words.copy())?)
    }

    /// Activations of the backend's own type.
    fn activations(&self, rows: usize, width: usize) -> Result<Tensor> {
        let on_device = |tensor: Tensor| tensor.to_device(self.backend.device());
        let norm = Norm { weight: on_device(Tensor::ones(width, DType::F32, &Device::Cpu)?)?, epsilon: 1e-5 };
        Ok(self.backend.rms_norm(&on_device(Tensor::rand(-1f32, 1.0, (rows, width), &Device::Cpu)?)?, &norm)?)
    }

    fn report_rate(&self, name: &str, tokens: usize, rate: f64, unit: &str, ceiling: Option<f64>) {
        self.args.report(name, tokens, rate / GIGA, unit, ceiling.map(|ceiling| (rate / ceiling, "the ceiling")));
    }

    /// The largest linear layer, with enough copies that its weights come from memory.
    fn linear(&self, ceiling: Option<f64>, bandwidth: f64) -> Result<()> {
        let Config { hidden, intermediate, .. } = *self.config;
        let part =
            Matrix::Dense(Tensor::rand(-0.1f32, 0.1, (intermediate, hidden), &Device::Cpu)?.to_dtype(DType::BF16)?);
        let weights = (2 * hidden * intermediate) as f64;
        let bytes = weights * self.backend.weight_size(None);
        let copies = (0..(STREAMED_BYTES as f64 / 2.0 / bytes).ceil().min(256.0) as usize)
            .map(|_| self.backend.pack(&[part.clone(), part.clone()], true, None));
        let layers = copies.collect::<Result<Vec<_>, _>>()?;
        let seconds = |rows: usize| -> Result<f64> {
            let x = self.activations(rows, hidden)?;
            Ok(self.time(|| layers.iter().try_for_each(|layer| self.backend.project(&x, layer).map(drop)))?
                / layers.len() as f64)
        };
        let rows = dsas_model_runner::get_prefill_chunk_size(self.backend.device());
        self.report_rate(
            "kernel: linear, prefill",
            rows,
            2.0 * weights * rows as f64 / seconds(rows)?,
            "Gop/s",
            ceiling,
        );
        for rows in [1, 8] {
            self.report_rate("kernel: linear, decode", rows, bytes / seconds(rows)?, "GB/s", Some(bandwidth));
        }
        Ok(())
    }

    fn attention(&self, tokens: usize, ceiling: Option<f64>) -> Result<()> {
        let (backend, Config { heads, kv_heads, .. }) = (self.backend, self.config);
        let pages: Vec<Page> = (0..tokens.div_ceil(PAGE_TOKENS) as Page).collect();
        let (cache, batch) = (
            backend.allocate(*kv_heads, pages.len())?,
            Batch::new(vec![Segment { positions: 0..tokens, pages: &pages }], 1),
        );
        backend.store(&self.activations(tokens, 2 * kv_heads.width())?, &cache, 0, &batch)?;
        let queries = self.activations(tokens, heads.width())?;

        let (end, count) = (tokens - 30, (self.args.documents as usize).min(tokens - 30));
        let paragraphs = (0..count).map(|index| index * end / count..(index + 1) * end / count).collect();
        let spans = Spans { paragraphs, question: end..end + 20, length: tokens };
        let (asked, asking) = (queries.narrow(0, end, 21)?, Batch::for_question(&spans, &pages, 1));
        let gate = || backend.gate(&asked, &cache, 0, &asking, &spans, &SteeringParams::default());
        let gating = gate()?;
        // The causal half of two products.
        let operations = 2.0 * (tokens * tokens * heads.width()) as f64;
        for (name, gating) in [("kernel: attention, plain", None), ("kernel: attention, steered", Some(&gating))] {
            let seconds = self.time(|| backend.attend(&queries, &cache, 0, &batch, None, gating))?;
            self.report_rate(name, tokens, operations / seconds, "Gop/s", ceiling);
        }
        self.args.report("kernel: gates", tokens, 1e3 * self.time(gate)?, "ms", None);
        Ok(())
    }
}
