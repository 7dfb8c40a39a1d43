//! Connections: accepted, timed out, and drained.

use std::sync::Arc;
use std::time::Duration;

use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;
use tokio_io_timeout::TimeoutStream;

use crate::app::{App, Phase};
use crate::routes::create_router;

/// Serves until `shutdown`, then lets the requests in flight finish. Probes are answered meanwhile.
pub async fn serve(listener: TcpListener, app: Arc<App>, shutdown: impl Future<Output = ()>) {
    let connections = GracefulShutdown::new();
    let drain = async {
        shutdown.await;
        app.phase.send_replace(Phase::NotReady);
        tokio::time::sleep(app.settings.drain_delay).await;
        app.phase.send_replace(Phase::Draining);
        tracing::info!(requests = app.metrics.in_flight.get(), "draining");
        let finished = async {
            while app.metrics.in_flight.get() > 0 {
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
        };
        if tokio::time::timeout(app.settings.drain_timeout, finished).await.is_err() {
            tracing::warn!(requests = app.metrics.in_flight.get(), "the drain timed out; cutting requests off");
            app.phase.send_replace(Phase::DrainTimedOut);
        }
    };
    tokio::select! {
        () = accept_connections(&listener, &app, &connections) => {}
        () = drain => {}
    }
    drop(listener);
    // The last responses may still be on their way out.
    let _ = tokio::time::timeout(Duration::from_secs(1), connections.shutdown()).await;
}

async fn accept_connections(listener: &TcpListener, app: &Arc<App>, connections: &GracefulShutdown) {
    let service = TowerToHyperService::new(create_router(app.clone()));
    let timeout = app.settings.limits.timeout;
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(timeout);
    loop {
        match listener.accept().await.and_then(|(socket, _)| socket.set_nodelay(true).map(|()| socket)) {
            Ok(socket) => {
                let mut socket = TimeoutStream::new(socket);
                socket.set_write_timeout(Some(timeout));
                tokio::spawn(connections.watch(http.serve_connection(TokioIo::new(Box::pin(socket)), service.clone())));
            }
            Err(error) => {
                // Usually out of file descriptors, which closing connections give back.
                tracing::warn!("cannot accept a connection: {error}");
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        }
    }
}
