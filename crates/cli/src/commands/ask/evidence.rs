//! The server's paragraphs and citations, as places in the user's files.

use anyhow::{Context, Result};
use dsas_pipeline::{Citation, ParagraphReport, Report};
use serde::Serialize;

use super::sources::{Place, Source};

const SHOWN_CHARS: usize = 200;

#[derive(Serialize)]
pub struct Evidence {
    file: String,
    /// The first and last lines. A PDF has a page instead.
    line: Option<usize>,
    end_line: Option<usize>,
    page: Option<usize>,
    score: f64,
    set_aside: bool,
    text: String,
    /// The sentences of it that the answer cites.
    cited: Vec<String>,
}

/// Every paragraph, the best first.
pub fn rank(sources: &[Source], report: &Report, citations: &[Citation]) -> Result<Vec<Evidence>> {
    let mut cited: Vec<_> = citations.iter().flat_map(|citation| &citation.sources).collect();
    cited.sort_by_key(|part| (part.document, part.start));
    cited.dedup_by_key(|part| (part.document, part.start));
    let mut all = Vec::new();
    for &ParagraphReport { document, start, end, score, set_aside, .. } in &report.paragraphs {
        let source = sources.get(document).context("the server named a document that was not sent")?;
        let (text, lines) = source.excerpt(start..end);
        let inside = cited.iter().filter(|part| part.document == document && (start..end).contains(&part.start));
        let cited = inside.map(|part| source.excerpt(part.start..part.end).0).collect();
        let (page, (line, end_line)) =
            (if let Place::Page(page) = source.place { Some(page) } else { None }, lines.unzip());
        all.push(Evidence { file: source.file.clone(), line, end_line, page, score, set_aside, text, cited });
    }
    all.sort_by(|a, b| b.score.total_cmp(&a.score));
    Ok(all)
}

pub fn list(all: &[Evidence], report: &Report, top: usize) -> String {
    let mode = report.mode.name();
    let set_aside = all.iter().filter(|item| item.set_aside).count();
    let mut text = match &report.reason {
        Some(reason) if mode != "off" => {
            format!("Evidence (mode {mode}, not applied: {}):\n", reason.replace('_', " "))
        }
        _ if set_aside > 0 => format!("Evidence (mode {mode}, {set_aside} of {} paragraphs set aside):\n", all.len()),
        _ => format!("Evidence (mode {mode}):\n"),
    };
    for (_, item) in all.iter().enumerate().filter(|(rank, item)| *rank < top || !item.cited.is_empty()) {
        let place = match (item.line.zip(item.end_line), item.page) {
            (Some((first, last)), _) if first < last => format!(":{first}-{last}"),
            (Some((line, _)), _) => format!(":{line}"),
            (None, page) => format!(", page {}", page.unwrap_or_default()),
        };
        let mark = if item.set_aside {
            "  set aside"
        } else if item.cited.is_empty() {
            ""
        } else {
            "  cited"
        };
        text += &format!("  {:.2}  {}{place}{mark}\n", item.score, item.file.replace('\n', " "));
        for quote in if item.cited.is_empty() { std::slice::from_ref(&item.text) } else { &item.cited } {
            let quote = quote.split_whitespace().collect::<Vec<_>>().join(" ");
            text += &format!(
                "        {quote:.SHOWN_CHARS$}{}\n",
                if quote.chars().count() > SHOWN_CHARS { "..." } else { "" }
            );
        }
    }
    text
}
