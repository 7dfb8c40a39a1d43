//! What happens around every route.

pub mod auth;
pub mod drain;
pub mod linger;
pub mod logging;
