//! Text on its way in from files, and out to a terminal.

use std::path::Path;

use anyhow::{Result, anyhow, ensure};

/// UTF-8, or UTF-16 with a byte order mark. Every line ends in `\n`.
pub fn decode(bytes: &[u8]) -> Result<String> {
    let (text, encoding, malformed) = encoding_rs::UTF_8.decode(bytes);
    ensure!(!text.contains('\0'), "it is binary, or UTF-16 with no byte order mark");
    ensure!(!malformed, "it is not valid {}; if it is text, save it as UTF-8", encoding.name());
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

pub fn read(path: &Path) -> Result<String> {
    let text = std::fs::read(path).map_err(Into::into).and_then(|bytes| decode(&bytes));
    text.map_err(|error| anyhow!("cannot read {}: {error}", path.display()))
}

/// Whether a character would steer a terminal or turn its text around.
fn steers(c: char) -> bool {
    c.is_control() && !matches!(c, '\n' | '\t') || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

pub fn printable(text: &str) -> String {
    text.replace(steers, "\u{fffd}")
}

/// JSON escapes only some of the characters that steer a terminal. This escapes the rest.
pub fn printable_json(value: &serde_json::Value) -> String {
    value.to_string().chars().map(|c| if steers(c) { format!("\\u{:04x}", u32::from(c)) } else { c.into() }).collect()
}

/// A bar on standard error, if that is a terminal.
pub fn progress(length: usize) -> indicatif::ProgressBar {
    let style = indicatif::ProgressStyle::with_template("{bar:30} {pos}/{len}, {eta} left {msg}");
    indicatif::ProgressBar::new(length as u64).with_style(style.expect("a valid template"))
}
