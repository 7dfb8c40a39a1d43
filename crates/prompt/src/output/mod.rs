//! From generated tokens to reasoning, content and tool calls.

mod calls;
mod matcher;
pub mod parser;
