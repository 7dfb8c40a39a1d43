//! `dsas bench`. Machines drift, so the sides of a comparison take turns and only their ratio counts.

mod kernels;
mod sampling;
mod serving;
mod target;
mod workload;

use anyhow::Result;
use clap::ValueEnum;
use serde_json::json;

use crate::config::model::ModelArgs;

#[derive(clap::Args)]
pub struct Args {
    /// What to measure, separated by commas
    #[arg(long, value_delimiter = ',', default_value = "kernels,prefill,decode")]
    measure: Vec<Measure>,
    /// Prompt lengths, separated by commas
    #[arg(long, value_delimiter = ',', default_value = "1500", value_parser = clap::value_parser!(u32).range(100..))]
    prompt_tokens: Vec<u32>,
    /// The documents in a prompt, if that many fit
    #[arg(long, default_value_t = 10, value_parser = clap::value_parser!(u32).range(2..))]
    documents: u32,
    /// Concurrent clients in `batch` and `throughput`
    #[arg(long, default_value_t = 8, value_parser = clap::value_parser!(u32).range(1..))]
    clients: u32,
    /// Turns for each side; the median is reported
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// A peer: the URL of an OpenAI-compatible server, or a command that starts one when given --host and --port,
    /// such as "/usr/bin/llama-server -m model.gguf -t 2"; repeatable
    #[arg(long)]
    peer: Vec<String>,
    /// Print JSON Lines instead of a table
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelArgs,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Measure {
    /// The machine's ceilings and each kernel's share of them; needs only the model's config
    Kernels,
    /// The sampler's time for one row of 128,256 logits, by setting; needs no model
    Sampling,
    /// Peak memory over the weights and one prompt's keys and values; put it first
    Memory,
    /// Cold prompt tokens a second, up to the first token
    Prefill,
    /// Prefill in mode paper against mode off
    Steering,
    /// The first token of a new question over the same documents, against cold
    Warm,
    /// One stream's rate on free text
    Decode,
    /// One stream's rate on an answer that quotes a document
    Quote,
    /// The total rate of many streams against one
    Batch,
    /// The longest pause in a stream while a prompt is prefilled
    Pause,
    /// Requests a minute from many clients with distinct documents
    Throughput,
}

impl Args {
    /// Prints a figure as soon as it is known. `ratio` is a number and what it is of.
    fn report(&self, name: &str, tokens: usize, value: f64, unit: &str, ratio: Option<(f64, &str)>) {
        if self.json {
            let (ratio, of) = ratio.unzip();
            println!(
                "{}",
                json!({"name": name, "tokens": tokens, "value": value, "unit": unit, "ratio": ratio, "of": of})
            );
        } else {
            let tokens = if tokens == 0 { String::new() } else { format!("{tokens} tokens") };
            let ratio = ratio.map(|(ratio, of)| format!("{ratio:6.2}x {of}")).unwrap_or_default();
            println!("{}", format!("{name:36}{tokens:>13}{value:11.2} {unit:11}{ratio}").trim_end());
        }
    }
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    (values[(values.len() - 1) / 2] + values[values.len() / 2]) / 2.0
}

pub fn run(args: Args) -> Result<()> {
    if args.measure.contains(&Measure::Kernels) {
        let opened = args.model.open()?;
        opened.thread_pool.install(|| kernels::measure(&args, &opened.config, &*opened.backend))?;
    }
    if args.measure.contains(&Measure::Sampling) {
        sampling::measure(&args)?;
    }
    if args.measure.iter().any(|measure| !matches!(measure, Measure::Kernels | Measure::Sampling)) {
        crate::block_on(serving::measure(&args))?;
    }
    Ok(())
}
