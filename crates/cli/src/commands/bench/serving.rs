//! Measurements through HTTP, of a server in this process and of its peers.

use std::cell::Cell;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use dsas_model_runner::Budget;
use dsas_prompt::{Chat, PromptFormat};
use futures_util::future::try_join_all;
use serde_json::{Value, json};

use super::target::{Target, Timing};
use super::workload::{chat, sized};
use super::{Args, Measure, median};
use crate::client::local::LocalServer;

const QUESTION: &str = "Which plant repairs steel valves, and for whom?";
const STORY: &str = "Write a long story about a lighthouse keeper.";
const DECODED: usize = 64;
const PLAIN: &Value = &Value::Null;

struct Bench<'a> {
    args: &'a Args,
    format: Arc<PromptFormat>,
    budget: Budget,
    /// Ours first.
    targets: Vec<Target>,
    /// Documents are never sent twice by chance, even to a peer that outlives this run.
    seed: Cell<u64>,
}

pub async fn measure(args: &Args) -> Result<()> {
    let start = Instant::now();
    let LocalServer { url, model } = LocalServer::start(args.model.clone(), None).await?;
    args.report("start to ready", 0, start.elapsed().as_secs_f64(), "s", None);

    let mut targets = vec![Target::ours(url).await?];
    for (number, peer) in (1..).zip(&args.peer) {
        targets.push(Target::peer(number, peer).await?);
    }
    let bench = Bench {
        args,
        format: model.format.clone(),
        budget: model.budget,
        targets,
        seed: Cell::new(rand::random::<u32>().into()),
    };
    for &measure in &args.measure {
        match measure {
            Measure::Kernels | Measure::Sampling => {}
            Measure::Decode => bench.decode().await?,
            Measure::Batch => bench.batch().await?,
            _ => {
                for &tokens in &args.prompt_tokens {
                    bench.with_prompt(measure, tokens as usize).await?;
                }
            }
        }
    }
    Ok(())
}

impl Bench<'_> {
    fn fresh(&self, question: &str, tokens: usize) -> Result<Chat> {
        sized(&self.format, question, tokens, self.args.documents as usize, self.seed.replace(self.seed.get() + 1))
    }

    /// Each side's median, over rounds in which the sides take turns on one input.
    async fn in_turns<T, I>(
        &self,
        sides: &[T],
        input: impl Fn() -> Result<I>,
        run: impl AsyncFn(&T, &I) -> Result<f64>,
    ) -> Result<Vec<f64>> {
        let mut figures = vec![Vec::new(); sides.len()];
        for _ in 0..self.args.rounds {
            let input = input()?;
            for (side, figures) in sides.iter().zip(&mut figures) {
                figures.push(run(side, &input).await?);
            }
        }
        Ok(figures.into_iter().map(median).collect())
    }

    /// Reports a rate for us and for each peer.
    async fn against_peers<I>(
        &self,
        (name, tokens, unit): (&str, usize, &str),
        input: impl Fn() -> Result<I>,
        run: impl AsyncFn(&Target, &I) -> Result<f64>,
    ) -> Result<()> {
        let rates = self.in_turns(&self.targets, input, run).await?;
        for (index, (target, &rate)) in self.targets.iter().zip(&rates).enumerate() {
            let ratio = (index > 0).then(|| (rates[0] / rate, "is dsas over it"));
            self.args.report(&format!("{name}: {}", target.name), tokens, rate, unit, ratio);
        }
        Ok(())
    }

    async fn decode(&self) -> Result<()> {
        let run = async |target: &Target, chat: &Chat| Ok(target.ask(chat, DECODED, PLAIN).await?.decode_rate());
        self.against_peers(("decode", 0, "tokens/s"), || Ok(chat(STORY, Vec::new())), run).await
    }

    async fn batch(&self) -> Result<()> {
        let story = chat(STORY, Vec::new());
        let run = async |&streams: &u32, (): &()| {
            let timings = try_join_all((0..streams).map(|_| self.targets[0].ask(&story, DECODED, PLAIN))).await?;
            // Counted from when every stream is running until the first ends.
            let from = timings.iter().map(|timing| timing.chunks[0]).max().context("no stream")?;
            let to = timings.iter().map(Timing::end).min().context("no stream")?;
            anyhow::ensure!(from < to, "a stream ended before the last began");
            let tokens = |timing: &Timing| {
                let inside = timing.chunks.iter().filter(|&&at| from < at && at <= to).count();
                inside as f64 * (DECODED - 1) as f64 / (timing.chunks.len() - 1) as f64
            };
            Ok(timings.iter().map(tokens).sum::<f64>() / (to - from).as_secs_f64())
        };
        let rates = self.in_turns(&[1, self.args.clients], || Ok(()), run).await?;
        self.args.report(
            &format!("batch: {} streams", self.args.clients),
            0,
            rates[1],
            "tokens/s",
            Some((rates[1] / rates[0], "one stream")),
        );
        Ok(())
    }

    async fn with_prompt(&self, measure: Measure, tokens: usize) -> Result<()> {
        let (args, ours, fresh) = (self.args, &self.targets[0], || self.fresh(QUESTION, tokens));
        match measure {
            Measure::Memory => {
                let timing = ours.ask(&fresh()?, 1, PLAIN).await?;
                let status = std::fs::read_to_string("/proc/self/status").context("the memory measure needs Linux")?;
                let peak =
                    status.split("VmHWM:").nth(1).and_then(|rest| rest.split_whitespace().next()?.parse::<f64>().ok());
                let peak = 1024.0 * peak.context("the kernel reports no peak memory")?;
                let needed = self.budget.weight_bytes + timing.prompt_tokens as u64 * self.budget.token_bytes;
                args.report(
                    "peak memory",
                    timing.prompt_tokens,
                    peak / 1e9,
                    "GB",
                    Some((peak / needed as f64, "weights and KV")),
                );
                args.report("first token", timing.prompt_tokens, timing.to_first_token(), "s", None);
            }
            Measure::Prefill => {
                let run = async |target: &Target, chat: &Chat| {
                    target.ask(chat, 1, PLAIN).await.map(|timing| timing.prompt_tokens as f64 / timing.to_first_token())
                };
                self.against_peers(("prefill", tokens, "tokens/s"), fresh, run).await?;
            }
            Measure::Steering => {
                let run = async |mode: &&str, (): &()| {
                    let timing = ours.ask(&fresh()?, 1, &json!({"mode": mode})).await?;
                    Ok(timing.to_first_token() / timing.prompt_tokens as f64 * tokens as f64)
                };
                let seconds = self.in_turns(&["paper", "off"], || Ok(()), run).await?;
                args.report(
                    "first token: paper",
                    tokens,
                    1e3 * seconds[0],
                    "ms",
                    Some((seconds[0] / seconds[1], "mode off")),
                );
            }
            Measure::Warm => {
                for (name, ras) in [("warm first token: paper", true), ("warm first token: no RAS", false)] {
                    let run = async |question: &&str, documents: &Chat| {
                        let chat = chat(question, documents.documents.clone());
                        Ok(ours.ask(&chat, 1, &json!({"mode": "paper", "ras": ras})).await?.to_first_token())
                    };
                    let seconds =
                        self.in_turns(&[QUESTION, "Where are the quiet pumps for schools made?"], fresh, run).await?;
                    args.report(
                        name,
                        tokens,
                        1e3 * seconds[1],
                        "ms",
                        Some((seconds[0] / seconds[1], "sooner than cold")),
                    );
                }
            }
            Measure::Quote => {
                let run =
                    async |target: &Target, chat: &Chat| Ok(target.ask(chat, DECODED, PLAIN).await?.decode_rate());
                self.against_peers(
                    ("quote", tokens, "tokens/s"),
                    || self.fresh("Repeat the passages word for word.", tokens),
                    run,
                )
                .await?;
            }
            Measure::Pause => {
                let (running, prefilled, story, long) =
                    (Cell::new(false), Cell::new(false), chat(STORY, Vec::new()), fresh()?);
                let stream = ours.ask_until(&story, usize::MAX, PLAIN, |chunks| {
                    running.set(chunks > 2);
                    prefilled.get()
                });
                let prefill = async {
                    while !running.get() {
                        tokio::time::sleep(Duration::from_millis(10)).await;
                    }
                    ours.ask(&long, 1, PLAIN).await.inspect(|_| prefilled.set(true))
                };
                let (stream, _) = tokio::try_join!(stream, prefill)?;
                let longest = stream.chunks.windows(2).map(|pair| pair[1] - pair[0]).max().unwrap_or_default();
                args.report("longest pause of a stream", tokens, 1e3 * longest.as_secs_f64(), "ms", None);
            }
            _ => {
                let run = async |target: &Target, chats: &Vec<Chat>| {
                    let start = Instant::now();
                    try_join_all(chats.iter().map(|chat| target.ask(chat, 16, PLAIN))).await?;
                    Ok(60.0 * chats.len() as f64 / start.elapsed().as_secs_f64())
                };
                self.against_peers(
                    ("throughput", tokens, "a minute"),
                    || (0..args.clients).map(|_| fresh()).collect(),
                    run,
                )
                .await?;
            }
        }
        Ok(())
    }
}
