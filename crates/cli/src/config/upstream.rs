//! The flags of an upstream server.

use std::time::Duration;

use anyhow::{Error, Result};
use dsas_server::UpstreamClient;

use super::server::parse_seconds;

#[derive(clap::Args)]
#[command(next_help_heading = "Upstream")]
pub struct UpstreamArgs {
    /// An OpenAI-compatible server that generates the answers, such as http://localhost:8001/v1. --model is then its
    /// model's name, and only the scorer runs here
    #[arg(long, env = "DSAS_UPSTREAM", hide_env_values = true)]
    upstream: Option<String>,
    /// That server's key
    #[arg(long, env = "DSAS_UPSTREAM_API_KEY", hide_env_values = true)]
    upstream_api_key: Option<String>,
    /// Seconds for which that server may send nothing
    #[arg(long, env = "DSAS_UPSTREAM_TIMEOUT", default_value = "600", value_parser = parse_seconds)]
    upstream_timeout: Duration,
}

impl UpstreamArgs {
    /// `None` without `--upstream`.
    pub fn create_client(&self, model: &str) -> Result<Option<UpstreamClient>> {
        let create = |url| UpstreamClient::new(url, model, self.upstream_api_key.as_deref(), self.upstream_timeout);
        self.upstream.as_deref().map(create).transpose().map_err(Error::msg)
    }
}
