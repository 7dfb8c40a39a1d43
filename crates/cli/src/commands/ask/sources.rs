//! Files, folders and standard input as documents that remember where they came from.

use std::io::Read;
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, bail, ensure};
use bytesize::ByteSize;
use dsas_prompt::Document;
use serde_json::Value;
use walkdir::WalkDir;

use super::pdf;
use crate::text;

const MAX_FILE: ByteSize = ByteSize::mib(256);
/// Far more than any model's context.
const MAX_TEXT: ByteSize = ByteSize::mib(16);

pub struct Source {
    pub file: String,
    pub place: Place,
    pub document: Document,
}

#[derive(Clone, Copy)]
pub enum Place {
    WholeFile,
    /// The line of a JSON Lines file.
    Record(usize),
    Page(usize),
}

impl Source {
    /// Some code points of the text without the spacing around them, and their first and last lines unless on a page.
    pub fn excerpt(&self, chars: Range<usize>) -> (String, Option<(usize, usize)>) {
        let piece: String = self.document.text.chars().take(chars.end).skip(chars.start).collect();
        let skipped = chars.start + piece.chars().take_while(|c| c.is_whitespace()).count();
        let first = 1 + self.document.text.chars().take(skipped).filter(|&c| c == '\n').count();
        let lines = match self.place {
            Place::WholeFile => Some((first, first + piece.trim().matches('\n').count())),
            Place::Record(line) => Some((line, line)),
            Place::Page(_) => None,
        };
        (piece.trim().into(), lines)
    }
}

fn note(what: impl std::fmt::Display) {
    eprintln!("{}", text::printable(&what.to_string()));
}

/// A named file that cannot be read is an error. One that is only found in a directory is named and left out.
pub fn gather(paths: &[PathBuf]) -> Result<Vec<Source>> {
    let (mut sources, mut bytes) = (Vec::new(), 0);
    let mut add = |found: Vec<Source>| {
        bytes += found.iter().map(|source| source.document.text.len() as u64).sum::<u64>();
        ensure!(
            bytes <= MAX_TEXT.0,
            "the files hold over {MAX_TEXT} of text, far more than a model's context; pass fewer or smaller files"
        );
        sources.extend(found);
        Ok(())
    };
    for path in paths {
        if !path.is_dir() {
            add(read(path).map_err(|error| anyhow!("cannot read {}: {error}", path.display()))?)?;
            continue;
        }
        // A link could lead out of the directory, and hidden files are where secrets are kept.
        let is_shown = |entry: &walkdir::DirEntry| {
            let hidden = entry.depth() > 0 && entry.file_name().as_encoded_bytes().starts_with(b".");
            hidden.then(|| note(format_args!("left out {}: it is hidden", entry.path().display()))).is_none()
        };
        for entry in WalkDir::new(path).min_depth(1).sort_by_file_name().into_iter().filter_entry(is_shown) {
            match entry {
                Err(error) => note(format_args!("left out: {error}")),
                Ok(entry) if entry.file_type().is_dir() => {}
                Ok(entry) => match if entry.file_type().is_file() {
                    read(entry.path())
                } else {
                    Err(anyhow!("it is a link or a device"))
                } {
                    Ok(found) => add(found)?,
                    Err(error) => note(format_args!("left out {}: {error}", entry.path().display())),
                },
            }
        }
    }
    ensure!(!sources.is_empty(), "there is no text to answer from");
    Ok(sources)
}

fn read(path: &Path) -> Result<Vec<Source>> {
    let is_input = path == Path::new("-");
    let reader: Box<dyn Read> =
        if is_input { Box::new(std::io::stdin()) } else { Box::new(std::fs::File::open(path)?) };
    let mut bytes = Vec::new();
    reader.take(MAX_FILE.0 + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_FILE.0, "it is larger than {MAX_FILE}");

    let file = if is_input { "standard input".into() } else { path.display().to_string() };
    let name = path.file_name().filter(|_| !is_input).map(|name| name.to_string_lossy().into_owned());
    let source = |place, title, text| Source {
        file: file.clone(),
        place,
        document: Document { title, text, ..Document::default() },
    };
    let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
    let mut sources = Vec::new();
    if bytes.starts_with(b"%PDF-") || extension == "pdf" {
        let pdf = pdf::read(&bytes)?;
        if pdf.has_unmapped_font {
            note(format_args!("some text of {file} may be missing: one of its fonts does not name its characters"));
        }
        sources.extend((1..).zip(pdf.pages).map(|(page, text)| source(Place::Page(page), name.clone(), text)));
    } else if extension == "jsonl" || extension == "ndjson" {
        for (line, json) in (1..).zip(text::decode(&bytes)?.lines()).filter(|(_, json)| !json.trim().is_empty()) {
            let Document { title, text, .. } = record(json).map_err(|error| anyhow!("line {line}: {error}"))?;
            sources.push(source(Place::Record(line), title, text));
        }
    } else {
        sources.push(source(Place::WholeFile, name, text::decode(&bytes)?));
    }

    let blanks: Vec<_> = sources.extract_if(.., |source| source.document.text.trim().is_empty()).collect();
    let is_scan = blanks.iter().any(|blank| matches!(blank.place, Place::Page(_)));
    ensure!(!sources.is_empty(), "it holds no text{}", if is_scan { "; a scan needs OCR first" } else { "" });
    for blank in blanks {
        match blank.place {
            Place::Page(page) => {
                note(format_args!("left out page {page} of {file}: it holds no text, and may be a scan"))
            }
            Place::Record(line) => note(format_args!("left out line {line} of {file}: it holds no text")),
            Place::WholeFile => {}
        }
    }
    Ok(sources)
}

fn record(json: &str) -> Result<Document> {
    match serde_json::from_str(json).map_err(|error| anyhow!("it is not JSON at column {}", error.column()))? {
        Value::String(text) => Ok(Document { text, ..Document::default() }),
        Value::Object(fields) => Ok(Document::from_fields(fields).unwrap_or_default()),
        _ => bail!("it is neither a string nor an object"),
    }
}
