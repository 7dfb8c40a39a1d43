//! A server to time, through HTTP.

use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use dsas_prompt::Chat;
use serde_json::{Value, json};

use crate::client::{Client, document_json};

pub struct Target {
    pub name: String,
    model: Value,
    /// Whether it takes `documents`. A peer gets the same text inside the message.
    ours: bool,
    client: Client,
    process: Option<Process>,
}

struct Process(Child);

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// When an answer's chunks came.
pub struct Timing {
    pub sent: Instant,
    /// Never empty.
    pub chunks: Vec<Instant>,
    pub prompt_tokens: usize,
    pub completion_tokens: usize,
}

impl Timing {
    pub fn to_first_token(&self) -> f64 {
        (self.chunks[0] - self.sent).as_secs_f64()
    }

    pub fn end(&self) -> Instant {
        self.chunks[self.chunks.len() - 1]
    }

    pub fn decode_rate(&self) -> f64 {
        (self.completion_tokens - 1) as f64 / (self.end() - self.chunks[0]).as_secs_f64()
    }
}

impl Target {
    pub async fn ours(url: String) -> Result<Self> {
        Self::connect("dsas".into(), url, true, None).await
    }

    /// `peer` is a URL, or a command whose words are separated by spaces.
    pub async fn peer(number: usize, peer: &str) -> Result<Self> {
        let name = format!("peer {number}");
        if peer.starts_with("http://") || peer.starts_with("https://") {
            return Self::connect(name, peer.into(), false, None).await;
        }
        let port = std::net::TcpListener::bind("127.0.0.1:0")?.local_addr()?.port().to_string();
        let mut words = peer.split_whitespace();
        let mut command = Command::new(words.next().context("--peer is empty")?);
        command.args(words).args(["--host", "127.0.0.1", "--port", &port]).stdout(Stdio::null()).stderr(Stdio::null());
        let process = Process(command.spawn().map_err(|error| anyhow::anyhow!("cannot start `{peer}`: {error}"))?);
        Self::connect(name, format!("http://127.0.0.1:{port}"), false, Some(process)).await
    }

    async fn connect(name: String, url: String, ours: bool, process: Option<Process>) -> Result<Self> {
        let mut target = Self { name, model: Value::Null, ours, client: Client::new(&url, None)?, process };
        let deadline = Instant::now() + Duration::from_secs(600);
        loop {
            // A server that is still loading may list its model already, so a whole request decides.
            let ready = async {
                let models = target.client.get("/v1/models").await?;
                target.model = models["data"][0]["id"].clone();
                target.ask(&super::workload::chat("Hello", Vec::new()), 2, &Value::Null).await
            };
            let Err(error) = ready.await else { return Ok(target) };
            if Instant::now() > deadline
                || !target.process.as_mut().is_some_and(|process| matches!(process.0.try_wait(), Ok(None)))
            {
                bail!("{} does not answer at {url}: {error}", target.name);
            }
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
    }

    /// Streams a greedy answer of exactly `tokens` tokens.
    pub async fn ask(&self, chat: &Chat, tokens: usize, dsas: &Value) -> Result<Timing> {
        self.ask_until(chat, tokens, dsas, |_| false).await
    }

    /// The same, but leaves once `enough`, which is given the chunks so far. The counts are then 0.
    /// An endless answer is timed token by token.
    pub async fn ask_until(
        &self,
        chat: &Chat,
        tokens: usize,
        dsas: &Value,
        enough: impl Fn(usize) -> bool,
    ) -> Result<Timing> {
        let mut body = json!({
            "model": self.model, "max_tokens": tokens, "ignore_eos": true, "temperature": 0,
            "stream": true, "stream_options": {"include_usage": true}, "chat_template_kwargs": {"enable_thinking": false},
        });
        let mut content = String::new();
        // With log-probabilities, even a token with no text has a chunk.
        body["logprobs"] = (tokens == usize::MAX).into();
        if self.ours {
            body["documents"] = chat.documents.iter().map(document_json).collect();
            body["dsas"] = dsas.clone();
            // Left to the model, it might be `focus`, which does less work than a peer's prefill.
            body["dsas"]["mode"] = dsas.get("mode").cloned().unwrap_or("paper".into());
        } else {
            content = chat.documents_as_text();
        }
        body["messages"] = json!([{"role": "user", "content": content + &chat.messages[0].content}]);

        let mut timing = Timing { sent: Instant::now(), chunks: Vec::new(), prompt_tokens: 0, completion_tokens: 0 };
        let blame = |error| anyhow::anyhow!("{}: {error}", self.name);
        let mut chunks = self.client.stream(&body).await.map_err(blame)?;
        while !enough(timing.chunks.len())
            && let Some(chunk) = chunks.next().await.map_err(blame)?
        {
            let choice = &chunk["choices"][0];
            // Some peers send the role before they start work. Ours comes with the first token.
            let has_text = choice["delta"]["content"].as_str().is_some_and(|text| self.ours || !text.is_empty());
            if has_text || choice["logprobs"].is_object() || choice["finish_reason"].is_string() {
                timing.chunks.push(Instant::now());
            }
            if let Some(count) = chunk["usage"]["prompt_tokens"].as_u64() {
                timing.prompt_tokens = count as usize;
                timing.completion_tokens = chunk["usage"]["completion_tokens"].as_u64().unwrap_or(1) as usize;
            }
        }
        ensure!(!timing.chunks.is_empty(), "{} sent no token", self.name);
        Ok(timing)
    }
}
