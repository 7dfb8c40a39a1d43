//! One question, asked one way.

use std::time::Instant;

use anyhow::Result;
use dsas_pipeline::AttentionReport;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::plan::{Study, Variant};
use crate::client::{Client, document_json};
use crate::datasets::questions::{Question, ask_briefly};

/// What the server said. Labels play no part, so a kept outcome is judged afresh in every run.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Outcome {
    /// To find the question by.
    pub id: String,
    pub answer: String,
    pub first_token_seconds: f64,
    pub seconds: f64,
    pub reason: Option<String>,
    pub paragraphs: Vec<ParagraphScore>,
    /// For each sentence of the answer, the document that it cites first.
    pub cited: Vec<usize>,
    pub attention: Option<AttentionReport>,
}

/// What is stored of a report's paragraph, or of a rerank result.
#[derive(Clone, Serialize, Deserialize)]
pub struct ParagraphScore {
    #[serde(alias = "index")]
    pub document: usize,
    #[serde(alias = "relevance_score")]
    pub score: f64,
    #[serde(default)]
    pub set_aside: bool,
}

pub fn request(question: &Question, variant: &Variant, long_answers: bool) -> Value {
    let documents: Value = question.documents.iter().map(document_json).collect();
    if variant.study == Study::Rerank {
        return json!({"query": question.text, "documents": documents});
    }
    let mut dsas = json!({"mode": variant.mode, "question": question.text, "citations": true});
    variant.options.as_object().into_iter().flatten().for_each(|(name, value)| dsas[name] = value.clone());
    let (message, max_tokens) =
        if long_answers { (question.text.clone(), 256) } else { (ask_briefly(&question.text), 32) };
    json!({
        "messages": [{"role": "user", "content": message}], "documents": documents, "dsas": dsas,
        "max_tokens": max_tokens, "temperature": 0, "stream": true,
    })
}

pub async fn run(client: &Client, request: &Value) -> Result<Outcome> {
    let (sent, mut outcome) = (Instant::now(), Outcome::default());
    if request["query"].is_string() {
        outcome.paragraphs = serde_json::from_value(client.post("/v1/rerank", request).await?["results"].take())?;
        outcome.first_token_seconds = sent.elapsed().as_secs_f64();
    } else {
        let mut chunks = client.stream(request).await?;
        while let Some(mut chunk) = chunks.next().await? {
            if let Some(report) = chunk.get_mut("dsas") {
                outcome.first_token_seconds = sent.elapsed().as_secs_f64();
                outcome.reason = report["reason"].as_str().map(String::from);
                outcome.paragraphs = serde_json::from_value(report["paragraphs"].take())?;
                outcome.attention = serde_json::from_value(report["attention"].take())?;
            }
            let delta = &chunk["choices"][0]["delta"];
            outcome.answer += delta["content"].as_str().unwrap_or_default();
            let cited = delta["citations"].as_array().into_iter().flatten();
            outcome
                .cited
                .extend(cited.filter_map(|citation| Some(citation["sources"][0]["document"].as_u64()? as usize)));
        }
    }
    Ok(Outcome { seconds: sent.elapsed().as_secs_f64(), ..outcome })
}
