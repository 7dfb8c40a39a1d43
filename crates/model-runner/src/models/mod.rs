//! One decoder, and the configuration that fits it to each family.

mod config;
mod decoder;
mod families;
mod rope;

pub use config::Config;
pub use decoder::Decoder;
pub(crate) use decoder::Layer;
pub(crate) use families::find_family;
