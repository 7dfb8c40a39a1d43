//! One module for each subcommand.

pub mod ask;
pub mod bench;
pub mod calibrate;
pub mod eval;
pub mod serve;
