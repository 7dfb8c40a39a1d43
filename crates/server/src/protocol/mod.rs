//! The wire formats that several routes share. `openapi.yaml` is generated from the types and their comments.

pub mod body;
pub mod citations;
pub mod constraints;
pub mod documents;
pub mod dsas;
pub mod envelope;
pub mod error;
pub mod json;
pub mod options;
