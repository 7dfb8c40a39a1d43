//! The block in which Open WebUI puts retrieved text: `<context><source id="1">...</source>...</context>`.

use std::ops::Range;
use std::sync::LazyLock;

use regex::Regex;

use crate::Document;

const CLOSING_TAG: &str = "</source>";

pub struct Block {
    pub sources: Vec<Source>,
    pub bytes: Range<usize>,
}

pub struct Source {
    pub id: Option<String>,
    pub text: Range<usize>,
}

static PATTERNS: LazyLock<[Regex; 4]> = LazyLock::new(|| {
    // Open WebUI does not escape a file's name, so a tag ends at the first `">` and not at a balanced quote.
    let source = r#"<source(\s[^>"]*(".*?"\s*|[^>]*))?>"#;
    [r"<context>\s*<source[\s>]", r"</source>\s*</context>", source, r#"\sid="([^"]*)""#]
        .map(|pattern| Regex::new(pattern).expect("a valid pattern"))
});

/// The last block of a message. Example tags in the instructions before it are no part of it.
pub fn last_block(message: &str) -> Option<Block> {
    let [opening, closing, source, id] = &*PATTERNS;
    let end = closing.find_iter(message).last()?.end();
    let start = opening.find_iter(&message[..end]).last()?.start();
    let mut next = start;
    let sources = message[start..end].split(CLOSING_TAG).filter_map(|part| {
        let (from, to) = (next, next + part.len());
        next = to + CLOSING_TAG.len();
        let tag = source.find(part)?;
        let id = id.captures(tag.as_str()).map(|id| id[1].to_owned()).filter(|id| id.len() <= Document::MAX_ID_BYTES);
        Some(Source { id, text: from + tag.end()..to })
    });
    Some(Block { sources: sources.collect(), bytes: start..end })
}
