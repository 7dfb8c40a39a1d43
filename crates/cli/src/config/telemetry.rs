//! Where logs and traces go.

use std::io::IsTerminal;
use std::time::Duration;

use anyhow::{Result, anyhow};
use clap::ValueEnum;
use opentelemetry_http::{Bytes, HttpClient, HttpError, Request, Response};
use opentelemetry_otlp::{SpanExporter, WithExportConfig, WithHttpConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::SdkTracerProvider;
use tracing_subscriber::EnvFilter;
use tracing_subscriber::fmt::format::FmtSpan;

#[derive(clap::Args)]
#[command(next_help_heading = "Logs and traces")]
pub struct TelemetryArgs {
    /// The form of the log on standard output; RUST_LOG sets its level
    #[arg(long, env = "DSAS_LOG_FORMAT", default_value = "text")]
    log_format: LogFormat,
    /// An OTLP/HTTP collector for traces, such as http://localhost:4318 [default: OTEL_EXPORTER_OTLP_ENDPOINT]
    #[arg(long, env = "DSAS_OTLP_ENDPOINT")]
    otlp_endpoint: Option<reqwest::Url>,
}

#[derive(Clone, Copy, ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

impl TelemetryArgs {
    /// The provider, if traces are on, must be shut down to send the last of them.
    pub fn start(&self) -> Result<Option<SdkTracerProvider>> {
        let filter = EnvFilter::builder().with_default_directive(tracing::Level::INFO.into()).from_env_lossy();
        let logs = tracing_subscriber::fmt()
            .with_env_filter(filter)
            .with_span_events(FmtSpan::CLOSE)
            .with_target(false)
            .with_ansi(std::io::stdout().is_terminal());
        match self.log_format {
            LogFormat::Text => logs.init(),
            LogFormat::Json => logs.json().flatten_event(true).init(),
        }

        let is_set = |name: &str| std::env::var_os(name).is_some_and(|value| !value.is_empty());
        let exporter = SpanExporter::builder().with_http();
        let exporter = match &self.otlp_endpoint {
            Some(url) => exporter.with_endpoint(format!(
                "{}/v1/traces",
                url.as_str().trim_end_matches('/').trim_end_matches("/v1/traces")
            )),
            None if is_set("OTEL_EXPORTER_OTLP_ENDPOINT") || is_set("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT") => exporter,
            None => return Ok(None),
        };
        let client = Collector(reqwest::blocking::Client::builder().timeout(Duration::from_secs(4)).build()?);
        let exporter =
            exporter.with_http_client(client).build().map_err(|error| anyhow!("cannot export traces: {error}"))?;
        let resource = if is_set("OTEL_SERVICE_NAME") {
            Resource::builder()
        } else {
            Resource::builder().with_service_name("dsas")
        };
        let provider =
            SdkTracerProvider::builder().with_resource(resource.build()).with_batch_exporter(exporter).build();
        opentelemetry::global::set_tracer_provider(provider.clone());
        opentelemetry::global::set_text_map_propagator(TraceContextPropagator::new());
        Ok(Some(provider))
    }
}

/// The exporter's own client would bring a second HTTP and TLS stack. This one runs on the exporter's thread.
#[derive(Debug)]
struct Collector(reqwest::blocking::Client);

#[async_trait::async_trait]
impl HttpClient for Collector {
    async fn send_bytes(&self, request: Request<Bytes>) -> Result<Response<Bytes>, HttpError> {
        let response = self.0.execute(request.try_into()?)?;
        Ok(Response::builder().status(response.status()).body(response.bytes()?)?)
    }
}
