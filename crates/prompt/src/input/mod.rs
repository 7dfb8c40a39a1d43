//! From a chat to a prompt: its text, its tokens and the spans of its paragraphs.

pub mod chat;
pub mod escaping;
pub mod layout;
pub mod paragraphs;
mod pruning;
mod python;
pub mod scoring;
mod sources;
pub mod system_messages;
pub mod template;
pub mod tools;
