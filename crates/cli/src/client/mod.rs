//! Calls an OpenAI-compatible server.

pub mod local;

use anyhow::{Result, anyhow, ensure};
use dsas_server::{EventReader, create_client_builder};
use reqwest::{RequestBuilder, Response};
use serde_json::Value;

pub struct Client {
    http: reqwest::Client,
    url: String,
    key: Option<String>,
}

/// An error response.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct ApiError {
    code: String,
    message: String,
}

impl ApiError {
    pub fn is_for_size(&self) -> bool {
        matches!(&*self.code, "context_length_exceeded" | "body_too_large")
    }
}

/// The chunks of a streamed answer.
pub struct Chunks(EventReader);

impl Client {
    /// `url` may end in `/v1`.
    pub fn new(url: &str, key: Option<String>) -> Result<Self> {
        let url = url.trim_end_matches('/').trim_end_matches("/v1").to_owned();
        let (_, builder) = create_client_builder(&url)
            .ok_or_else(|| anyhow!("{url} is not a URL that starts with http:// or https://"))?;
        Ok(Self { http: builder.pool_max_idle_per_host(0).build()?, url, key })
    }

    pub async fn get(&self, path: &str) -> Result<Value> {
        Ok(self.send(self.http.get(self.url.clone() + path)).await?.json().await?)
    }

    pub async fn post(&self, path: &str, body: &Value) -> Result<Value> {
        Ok(self.send(self.http.post(self.url.clone() + path).json(body)).await?.json().await?)
    }

    /// Sends a chat request that has `stream` set.
    pub async fn stream(&self, body: &Value) -> Result<Chunks> {
        let response = self.send(self.http.post(self.url.clone() + "/v1/chat/completions").json(body)).await?;
        Ok(Chunks(EventReader::new(response)))
    }

    async fn send(&self, request: RequestBuilder) -> Result<Response> {
        let request = if let Some(key) = &self.key { request.bearer_auth(key) } else { request };
        let unreachable = |error| anyhow!("cannot reach {}: {}", self.url, anyhow::Error::new(error).root_cause());
        let response = request.send().await.map_err(unreachable)?;
        if response.status().is_success() {
            return Ok(response);
        }
        let (status, body) = (response.status(), response.json::<Value>().await.unwrap_or_default());
        let field = |name: &str| body["error"][name].as_str().map(String::from);
        let message = field("message").unwrap_or_else(|| format!("{} answered {status}", self.url));
        Err(ApiError { code: field("code").unwrap_or_default(), message }.into())
    }
}

impl Chunks {
    pub async fn next(&mut self) -> Result<Option<Value>> {
        let Ok(Some(data)) = self.0.read_data().await else {
            ensure!(self.0.is_done, "the answer was cut short");
            return Ok(None);
        };
        let chunk: Value = serde_json::from_slice(&data)?;
        ensure!(chunk["error"].is_null(), "the server failed: {}", chunk["error"]["message"]);
        Ok(Some(chunk))
    }
}

/// A document as a request carries it.
pub fn document_json(document: &dsas_prompt::Document) -> Value {
    serde_json::json!({"title": document.title, "text": document.text})
}
