//! Flags and the files that they name.

pub mod model;
pub mod profiles;
pub mod server;
pub mod telemetry;
pub mod upstream;
