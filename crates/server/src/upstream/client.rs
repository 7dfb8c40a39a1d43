//! Calls the upstream server, and converts its failures. Its key and its address reach no client and no log.

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use axum::http::{HeaderValue, StatusCode, header};
use reqwest::{ClientBuilder, Response, Url, redirect};
use serde_json::{Map, Value};
use sha2::{Digest, Sha256};

use crate::protocol::error::ApiError;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Below the 5 s after which vLLM and llama.cpp close an idle connection, so that none closes as it is reused.
const POOL_IDLE_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct UpstreamClient {
    http: reqwest::Client,
    base_url: Url,
    /// The upstream's name for the model.
    model: String,
    key: Option<Arc<str>>,
    timeout: Duration,
    /// It keeps the upstream from testing guesses of a client's key against a `cache_salt`.
    salt_secret: [u8; 32],
}

/// A client for `url`. A proxy would take documents that were meant for this machine elsewhere, so loopback uses none.
pub fn create_client_builder(url: &str) -> Option<(Url, ClientBuilder)> {
    let url = Url::parse(url).ok().filter(|url| matches!(url.scheme(), "http" | "https"))?;
    let is_local = matches!(url.host_str(), Some("127.0.0.1" | "localhost" | "[::1]"));
    let builder = reqwest::Client::builder();
    Some((url, if is_local { builder.no_proxy() } else { builder }))
}

impl UpstreamClient {
    /// `url` is the base URL of an OpenAI client. Without a path, it gets `/v1`. `timeout` is for each read.
    pub fn new(url: &str, model: &str, key: Option<&str>, timeout: Duration) -> Result<Self, String> {
        let (mut base_url, builder) =
            create_client_builder(url).ok_or("--upstream must be a URL that starts with http:// or https://")?;
        if !base_url.username().is_empty() || base_url.password().is_some() {
            return Err("--upstream must hold no user name or password; use --upstream-api-key".into());
        }
        let path = base_url.path().trim_end_matches('/').to_owned();
        base_url.set_path(if path.is_empty() { "/v1" } else { &path });
        let key = key.map(str::trim).filter(|key| !key.is_empty());
        if key.is_some_and(|key| HeaderValue::from_str(key).is_err()) {
            return Err("--upstream-api-key has a character that an HTTP header cannot hold".into());
        }
        // A redirect would send the documents to a server that the operator did not name.
        let builder = builder.redirect(redirect::Policy::none()).pool_idle_timeout(POOL_IDLE_TIMEOUT);
        let http = builder.connect_timeout(CONNECT_TIMEOUT).read_timeout(timeout).build();
        let http = http.map_err(|error| format!("cannot create the client for --upstream: {error}"))?;
        Ok(Self { http, base_url, model: model.into(), key: key.map(Arc::from), timeout, salt_secret: rand::random() })
    }

    /// A `cache_salt` that keeps a scope's prefixes apart in the upstream's cache.
    pub(super) fn create_cache_salt(&self, scope: &[u8]) -> String {
        format!("{:x}", Sha256::new().chain_update(self.salt_secret).chain_update(scope).finalize())
    }

    /// Returns a successful response once its headers have arrived. No header of the client's is sent.
    pub(super) async fn send(&self, path: &str, mut body: Map<String, Value>) -> Result<Response, ApiError> {
        body.insert("model".into(), self.model.clone().into());
        let mut url = self.base_url.clone();
        url.set_path(&format!("{}/{path}", self.base_url.path()));
        let mut request = self.http.post(url).json(&body);
        drop(body);
        if let Some(key) = &self.key {
            request = request.bearer_auth(key);
        }
        let response = request.send().await.map_err(|error| self.convert_failure(error))?;
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        } else if matches!(status, StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) {
            // Its message may quote a part of the key, and a 401 would mean that the client's key is wrong.
            return Err(create_bad_gateway(&format!("answered {status}; check --upstream-api-key")));
        } else if !status.is_client_error() && !status.is_server_error() {
            return Err(create_bad_gateway(&format!("answered {status}; check --upstream")));
        }
        let retry_after =
            response.headers().get(header::RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok());
        let error = self.convert_error(status, &response.json().await.unwrap_or_default());
        Err(match retry_after {
            Some(seconds) => error.retry_after(Duration::from_secs(seconds)),
            None => error,
        })
    }

    /// An error body, whose fields servers put either under `error` or at the top.
    pub(super) fn convert_error(&self, status: StatusCode, body: &Value) -> ApiError {
        let fields = if body["error"].is_object() { &body["error"] } else { body };
        let get_text = |name: &str| {
            let text = fields[name].as_str()?;
            Some(self.key.as_deref().map_or_else(|| text.into(), |key| text.replace(key, "[redacted]")))
        };
        let message = ["message", "error", "detail"].into_iter().find_map(get_text);
        let message = message.unwrap_or_else(|| format!("The upstream server answered {status}."));
        let mut error = ApiError::new(status, get_text("code").as_deref().unwrap_or("upstream_error"), message);
        if let Some(param) = get_text("param") {
            error = error.at(param);
        }
        if let Some(error_type) = get_text("type") {
            error = error.with_type(error_type);
        }
        error
    }

    pub(super) fn convert_failure(&self, error: reqwest::Error) -> ApiError {
        let error = error.without_url();
        let cause = std::iter::successors(Some::<&dyn Error>(&error), |&error| error.source()).last();
        tracing::warn!(cause = cause.map(ToString::to_string), "the upstream server failed");
        if error.is_connect() {
            ApiError::new(StatusCode::BAD_GATEWAY, "upstream_unreachable", "The upstream server cannot be reached.")
        } else if error.is_timeout() {
            let message = format!("The upstream server sent nothing for {:?} (--upstream-timeout).", self.timeout);
            ApiError::new(StatusCode::GATEWAY_TIMEOUT, "upstream_timeout", message)
        } else {
            create_bad_gateway("closed the connection before its answer was complete")
        }
    }
}

pub(super) fn create_bad_gateway(problem: &str) -> ApiError {
    ApiError::new(StatusCode::BAD_GATEWAY, "upstream_error", format!("The upstream server {problem}."))
}
