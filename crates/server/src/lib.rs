//! The HTTP interface: each route is an adapter between a wire format and the pipeline.

mod app;
mod context;
mod listen;
mod middleware;
mod playground;
mod protocol;
mod routes;
mod served;
mod settings;
mod sse;
mod telemetry;
mod upstream;

pub use app::App;
pub use axum::http::HeaderValue;
pub use listen::serve;
pub use served::ServedModel;
pub use settings::{Limits, Settings};
pub use upstream::{EventReader, UpstreamClient, UpstreamModel, create_client_builder};
