//! What `eval` and `calibrate` share: labelled questions, evidence recall, and stored results.

pub mod questions;
pub mod recall;
pub mod result_cache;
