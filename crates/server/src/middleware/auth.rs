//! Who may call. Every path is closed unless it is listed here.

use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::Next;
use axum::response::Response;
use dsas_engine::CacheScope;
use sha2::{Digest, Sha256};

use crate::protocol::error::ApiError;
use crate::{App, Settings, playground};

/// Probes and scrapers come with no key, and under any host name.
pub const OPEN_PATHS: [&str; 3] = ["/health", "/ready", "/metrics"];

/// The digest of the caller's key, or zeros without one.
#[derive(Clone, Copy, Default)]
pub struct Caller([u8; 32]);

impl Caller {
    fn from_key(key: &[u8]) -> Self {
        Self(Sha256::digest(key).into())
    }

    /// The part of the prefix cache that this caller sees.
    pub fn get_cache_scope(self, salt: Option<&str>) -> CacheScope {
        Sha256::new().chain_update(self.0).chain_update(salt.unwrap_or_default()).finalize().into()
    }
}

pub async fn authorize(State(app): State<Arc<App>>, mut request: Request, next: Next) -> Result<Response, ApiError> {
    if !OPEN_PATHS.contains(&request.uri().path()) {
        let caller = match app.settings.api_keys.is_empty() {
            true => check_host(&app.settings, request.headers())?,
            // The page holds no secret, and asks for the key itself.
            false if playground::has_path(request.uri().path()) => Caller::default(),
            false => check_key(&app.settings, request.headers())?,
        };
        request.extensions_mut().insert(caller);
    }
    Ok(next.run(request).await)
}

fn check_key(settings: &Settings, headers: &HeaderMap) -> Result<Caller, ApiError> {
    let credentials = headers.get(header::AUTHORIZATION).and_then(|value| value.as_bytes().split_at_checked(7));
    let caller = credentials
        .filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"bearer "))
        .map(|(_, key)| Caller::from_key(key.trim_ascii()));
    // Digests are compared, so the time taken tells nothing of a key.
    caller
        .filter(|caller| settings.api_keys.iter().any(|key| Caller::from_key(key.as_bytes()).0 == caller.0))
        .ok_or_else(|| {
            ApiError::new(
                StatusCode::UNAUTHORIZED,
                "invalid_api_key",
                "Send a valid API key as `Authorization: Bearer KEY`.",
            )
        })
}

/// Without a key, a web page could reach the server by pointing its own domain at this address.
fn check_host(settings: &Settings, headers: &HeaderMap) -> Result<Caller, ApiError> {
    let authority = headers.get(header::HOST).and_then(|host| Authority::try_from(host.as_bytes()).ok());
    let host = authority.as_ref().map_or("", Authority::host);
    let mut names = settings.allowed_hosts.iter().map(String::as_str).chain(["localhost", "host.docker.internal"]);
    if host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok() || names.any(|name| name.eq_ignore_ascii_case(host)) {
        return Ok(Caller::default());
    }
    let message = format!(
        "The Host `{host:.100}` is not allowed. Start the server with --allowed-host for it, or with --api-key."
    );
    Err(ApiError::new(StatusCode::FORBIDDEN, "host_not_allowed", message))
}
