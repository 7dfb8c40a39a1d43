//! `dsas serve`.

use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::Arc;

use anyhow::{Result, anyhow, bail};
use clap::builder::BoolishValueParser;
use dsas_engine::Queue;
use dsas_pipeline::{FOCUS_UNAVAILABLE, Mode};
use dsas_server::{App, ServedModel, Settings, UpstreamClient, UpstreamModel};
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};

use crate::config::model::ModelArgs;
use crate::config::server::ServerArgs;
use crate::config::telemetry::TelemetryArgs;
use crate::config::upstream::UpstreamArgs;

/// In the scorer's tokens, unless --max-context is given.
const MAX_UPSTREAM_TOKENS: usize = 262_144;

#[derive(clap::Args)]
pub struct Args {
    /// The address to listen on; beyond loopback it needs --api-key or --allow-anonymous
    #[arg(long, env = "DSAS_HOST", default_value = "127.0.0.1")]
    host: String,
    #[arg(long, env = "DSAS_PORT", default_value_t = 8000)]
    port: u16,
    /// Serve beyond loopback with no key
    #[arg(long, env = "DSAS_ALLOW_ANONYMOUS", value_parser = BoolishValueParser::new())]
    allow_anonymous: bool,
    #[command(flatten)]
    server: ServerArgs,
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    upstream: UpstreamArgs,
    #[command(flatten)]
    telemetry: TelemetryArgs,
}

impl Args {
    async fn listen(&self, settings: &Settings) -> Result<TcpListener> {
        let Self { host, port, .. } = self;
        let failed = |error| anyhow!("cannot listen on {host} port {port}: {error}");
        let addresses: Vec<SocketAddr> =
            (host.trim_matches(['[', ']']), *port).to_socket_addrs().map_err(failed)?.collect();
        if settings.api_keys.is_empty()
            && !self.allow_anonymous
            && !addresses.iter().all(|address| address.ip().is_loopback())
        {
            bail!(
                "{host} is beyond loopback, where anyone could use the server: set --api-key, or pass --allow-anonymous"
            );
        }
        TcpListener::bind(&addresses[..]).await.map_err(failed)
    }
}

pub fn run(args: Args) -> Result<()> {
    let traces = args.telemetry.start()?;
    let result = crate::block_on(serve(args));
    if let Some(Err(error)) = traces.map(|traces| traces.shutdown()) {
        tracing::warn!("the last traces were not sent: {error}");
    }
    result
}

async fn serve(args: Args) -> Result<()> {
    let settings = args.server.create_settings()?;
    let default_mode = settings.default_mode;
    let upstream = args.upstream.create_client(args.model.name())?;
    let beta = settings.focus_params.beta;
    if upstream.is_some() && (default_mode == Some(Mode::Paper) || beta > 0.0 && beta < 1.0) {
        bail!(
            "with --upstream the model's attention cannot be steered, which --default-mode paper and --default-beta need"
        );
    }
    let listener = args.listen(&settings).await?;
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let url = format!("http://{}", listener.local_addr()?);
    tracing::info!(url, "listening");
    let app = App::new(settings);
    let shutdown = async {
        tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
        // From here on, Ctrl-C skips the drain.
        tokio::spawn(async move { interrupt.recv().await.map(|()| std::process::exit(130)) });
    };
    let model = async {
        match upstream {
            Some(client) => run_scorer(args, client, &app, url).await,
            None => run_model(args, default_mode, &app, url).await,
        }
    };
    tokio::select! {
        () = dsas_server::serve(listener, app.clone(), shutdown) => Ok(()),
        failure = model => failure,
    }
}

/// Loads the scorer into `app`. Returns only if that fails or the scorer stops.
async fn run_scorer(args: Args, client: UpstreamClient, app: &App, url: String) -> Result<()> {
    let scorer = args.model.load_scorer().await?;
    app.set_model(ServedModel::Upstream(Arc::new(UpstreamModel {
        name: args.model.get_served_name().into(),
        client,
        scorer: scorer.clone(),
        queue: Queue::new(args.server.get_queue_limits()),
        max_tokens: args.model.max_context.map_or(MAX_UPSTREAM_TOKENS, |tokens| tokens as usize),
    })));
    tracing::info!(url, "ready");
    scorer.engine.wait_until_stopped().await;
    bail!("the scorer stopped unexpectedly")
}

/// Loads the model into `app`. Returns only if that fails or the engine stops.
async fn run_model(args: Args, default_mode: Option<Mode>, app: &App, url: String) -> Result<()> {
    let model = args.model.load(args.server.get_queue_limits(), default_mode).await?;
    if default_mode.is_some_and(|mode| !model.list_modes().contains(&mode)) {
        bail!("--default-mode is focus, but {FOCUS_UNAVAILABLE}");
    }
    model.engine.warm_up().await.map_err(|error| anyhow!("the model does not run: {error}"))?;
    app.set_model(ServedModel::Local(model.clone()));
    tracing::info!(url, "ready");
    model.wait_until_stopped().await;
    bail!("the engine stopped unexpectedly")
}
