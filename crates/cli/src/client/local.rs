//! A server inside this process, so that a command takes the path that users' requests do.

use std::sync::Arc;

use anyhow::Result;
use clap::{Args, Command, FromArgMatches};
use dsas_engine::QueueLimits;
use dsas_pipeline::{LoadedModel, Mode};
use dsas_server::{App, ServedModel};
use tokio::net::TcpListener;

use crate::config::model::ModelArgs;
use crate::config::server::ServerArgs;

pub struct LocalServer {
    pub url: String,
    pub model: Arc<LoadedModel>,
}

impl LocalServer {
    /// The scorer is loaded now if `mode`, or else the model's default mode, uses it.
    pub async fn start(args: ModelArgs, mode: Option<Mode>) -> Result<Self> {
        // Environment variables that configure a real server on this machine are ignored.
        let command = ServerArgs::augment_args(Command::new("serve")).mut_args(|arg| arg.env(None));
        let app = App::new(ServerArgs::from_arg_matches(&command.try_get_matches_from(["serve"])?)?.create_settings()?);
        let model = args.load(QueueLimits::NONE, mode).await?;
        model.engine.warm_up().await?;
        app.set_model(ServedModel::Local(model.clone()));
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let url = format!("http://{}", listener.local_addr()?);
        tokio::spawn(dsas_server::serve(listener, app, std::future::pending()));
        Ok(Self { url, model })
    }
}
