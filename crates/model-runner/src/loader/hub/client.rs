//! HTTP requests to the hub, and their retries.

use std::error::Error;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime};

use reqwest::blocking::Response;
use reqwest::header::{self, HeaderMap};
use reqwest::redirect::Policy;
use reqwest::{Method, StatusCode, Url};

use super::settings::{PUBLIC_ENDPOINT, Settings};

const MAX_RETRIES: u32 = 5;
const MAX_BACKOFF: Duration = Duration::from_secs(8);
const MAX_RETRY_AFTER: Duration = Duration::from_secs(300);
const MAX_REDIRECTS: usize = 10;

#[derive(Debug, thiserror::Error)]
pub enum HubError {
    #[error("the hub answered {status}")]
    Status { status: StatusCode, retry_after: Option<Duration> },
    #[error("{0}")]
    Unreachable(String),
    /// A dropped connection, a timeout or damaged content.
    #[error("{0}")]
    Transfer(String),
    #[error("{0}")]
    Permanent(String),
    #[error("cannot write to the cache: {0}")]
    Cache(#[from] std::io::Error),
}

pub fn get_root_cause(error: &dyn Error) -> String {
    error.source().map_or_else(|| error.to_string(), get_root_cause)
}

impl From<reqwest::Error> for HubError {
    fn from(error: reqwest::Error) -> Self {
        match get_root_cause(&error) {
            cause if error.is_builder() => Self::Permanent(format!("HF_ENDPOINT or HF_TOKEN is invalid: {cause}")),
            cause if error.is_connect() => Self::Unreachable(cause),
            cause => Self::Transfer(cause),
        }
    }
}

pub struct FileMetadata {
    pub url: Url,
    pub commit: String,
    pub etag: String,
    pub size: Option<u64>,
}

pub struct Client {
    http: reqwest::blocking::Client,
    endpoint: Url,
    token: Option<String>,
    /// Until the hub has answered once, a failure to connect means that the host is offline, and is not retried.
    has_connected: AtomicBool,
}

impl Client {
    pub fn new(settings: &Settings) -> Result<Self, HubError> {
        if settings.is_offline {
            return Err(HubError::Permanent("HF_HUB_OFFLINE is set".into()));
        }
        let endpoint = Url::parse(&settings.endpoint).ok().filter(Url::has_host);
        let endpoint =
            endpoint.ok_or_else(|| HubError::Permanent("HF_ENDPOINT must be an HTTP or HTTPS URL".into()))?;
        let http = reqwest::blocking::Client::builder()
            .user_agent(concat!("dsas/", env!("CARGO_PKG_VERSION")))
            .redirect(Policy::none())
            .connect_timeout(Duration::from_secs(15))
            // For the headers, and for each read of the body.
            .timeout(Duration::from_secs(300))
            .build()?;
        Ok(Self { http, endpoint, token: settings.token.clone(), has_connected: false.into() })
    }

    pub fn get_metadata(&self, model_id: &str, revision: &str, name: &str) -> Result<FileMetadata, HubError> {
        let mut url = self.endpoint.clone();
        let segments = model_id.split('/').chain(["resolve", revision]).chain(name.split('/'));
        url.path_segments_mut().expect("the endpoint has a host").pop_if_empty().extend(segments);
        // A large file redirects to storage elsewhere, and its metadata is in that redirect.
        let has_metadata =
            |headers: &HeaderMap| headers.contains_key("x-linked-etag") && headers.contains_key("x-linked-size");
        let responses = self.retry(|| self.send(Method::HEAD, url.clone(), None, has_metadata), || 0)?;
        let find_header =
            |name: &str| responses.iter().find_map(|response| response.headers().get(name)?.to_str().ok());
        let final_header = |name: &str| responses.last()?.headers().get(name)?.to_str().ok();
        // Both become file names.
        let parse_digest = |name: &str, value: Option<&str>| {
            let digest = value.unwrap_or_default().trim_start_matches("W/").trim_matches('"');
            if digest.is_empty() || !digest.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-') {
                return Err(HubError::Permanent(format!("the hub sent no valid {name} header")));
            }
            Ok(digest.to_owned())
        };
        Ok(FileMetadata {
            commit: parse_digest("X-Repo-Commit", find_header("x-repo-commit"))?,
            etag: parse_digest("ETag", find_header("x-linked-etag").or(final_header("etag")))?,
            size: find_header("x-linked-size").or(final_header("content-length")).and_then(|size| size.parse().ok()),
            url,
        })
    }

    pub fn get_from_offset(&self, url: &Url, offset: u64) -> Result<Response, HubError> {
        Ok(self.send(Method::GET, url.clone(), Some(offset), |_| false)?.pop().expect("there is a response"))
    }

    /// Returns every response along the chain of redirects, which ends early where `is_final` holds.
    fn send(
        &self,
        method: Method,
        mut url: Url,
        offset: Option<u64>,
        is_final: impl Fn(&HeaderMap) -> bool,
    ) -> Result<Vec<Response>, HubError> {
        let mut responses = Vec::new();
        while responses.len() <= MAX_REDIRECTS {
            let mut request =
                self.http.request(method.clone(), url.clone()).header(header::ACCEPT_ENCODING, "identity");
            if let Some(offset) = offset {
                request = request.header(header::RANGE, format!("bytes={offset}-"));
            }
            // A mirror may redirect to the public hub. Storage hosts must not see the token.
            let is_hub =
                url.origin() == self.endpoint.origin() || url.origin().ascii_serialization() == PUBLIC_ENDPOINT;
            if is_hub && let Some(token) = &self.token {
                request = request.bearer_auth(token);
            }
            let response = request.send()?;
            self.has_connected.store(true, Ordering::Relaxed);
            let status = response.status();
            let headers = response.headers();
            // Unlike other 404s, this one does not say that the file is absent.
            if headers.get("x-error-code").is_some_and(|code| code == "RevisionNotFound") {
                return Err(HubError::Permanent(format!("the hub does not have the revision in {}", url.path())));
            } else if status.is_client_error() || status.is_server_error() {
                return Err(HubError::Status { status, retry_after: parse_retry_after(headers) });
            }
            let is_complete = status.is_success() || is_final(headers);
            let location = headers.get(header::LOCATION).and_then(|location| url.join(location.to_str().ok()?).ok());
            responses.push(response);
            if is_complete {
                return Ok(responses);
            }
            url = location.ok_or(HubError::Status { status, retry_after: None })?;
        }
        Err(HubError::Permanent(format!("the hub redirected more than {MAX_REDIRECTS} times")))
    }

    /// Retries transient failures with exponential backoff. A new maximum of `get_progress` resets the retry count.
    pub fn retry<T>(
        &self,
        attempt: impl Fn() -> Result<T, HubError>,
        get_progress: impl Fn() -> u64,
    ) -> Result<T, HubError> {
        let mut retry_count = 0;
        let mut max_progress = get_progress();
        loop {
            let error = match attempt() {
                Ok(value) => return Ok(value),
                Err(error) => error,
            };
            if get_progress() > max_progress {
                max_progress = get_progress();
                retry_count = 0;
            }
            let (is_transient, retry_after) = match error {
                HubError::Status { status, retry_after } => {
                    (status.is_server_error() || matches!(status.as_u16(), 408 | 429), retry_after)
                }
                HubError::Unreachable(_) => (self.has_connected.load(Ordering::Relaxed), None),
                HubError::Transfer(_) => (true, None),
                HubError::Permanent(_) | HubError::Cache(_) => (false, None),
            };
            if !is_transient || retry_count == MAX_RETRIES {
                return Err(error);
            }
            let backoff = Duration::from_secs(1 << retry_count).min(MAX_BACKOFF);
            let delay = retry_after.map_or(backoff, |delay| delay.min(MAX_RETRY_AFTER));
            tracing::warn!("retrying in {delay:.0?}: {error}");
            std::thread::sleep(delay);
            retry_count += 1;
        }
    }
}

fn parse_retry_after(headers: &HeaderMap) -> Option<Duration> {
    let value = headers.get(header::RETRY_AFTER)?.to_str().ok()?;
    let parse_date = || httpdate::parse_http_date(value).ok()?.duration_since(SystemTime::now()).ok();
    value.parse().ok().map(Duration::from_secs).or_else(parse_date)
}
