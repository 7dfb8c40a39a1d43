//! Carries request text through a chat template.
//!
//! Whatever could start a control token travels as a placeholder, so every control token in the rendered text is the
//! template's own, however the template cuts and joins messages. Tracked text travels as one placeholder, so the
//! template cannot react to it and its place in the prompt is known.

use std::fmt::Write;
use std::ops::Range;

use serde_json::Value;

use crate::vocabulary::Control;

// Noncharacters, which Unicode sets aside for internal use. Between them is a code point or a piece's number.
const OPEN: char = '\u{fdd0}';
const CLOSE: char = '\u{fdd1}';
const FIRST_PIECE: usize = char::MAX as usize + 1;

/// A piece of tracked text.
#[derive(Clone, Copy)]
pub struct Piece(usize);

pub struct TemplateEscaper<'a> {
    /// The first characters of the control tokens.
    openers: &'a [char],
    pieces: Vec<String>,
}

/// A rendered text with the request's own text put back.
pub struct UnescapedText {
    pub text: String,
    pub controls: Vec<Control>,
    places: Vec<Option<Range<usize>>>,
}

impl Piece {
    pub fn placeholder(self) -> String {
        format!("{OPEN}{}{CLOSE}", FIRST_PIECE + self.0)
    }
}

impl<'a> TemplateEscaper<'a> {
    pub fn new(openers: &'a [char]) -> Self {
        Self { openers, pieces: Vec::new() }
    }

    pub fn escape(&self, text: &str) -> String {
        let mut escaped = String::with_capacity(text.len());
        for c in text.chars() {
            if c == OPEN || self.openers.contains(&c) {
                write!(escaped, "{OPEN}{}{CLOSE}", u32::from(c)).expect("a string grows");
            } else {
                escaped.push(c);
            }
        }
        escaped
    }

    pub fn escape_json(&self, value: &Value) -> Value {
        match value {
            Value::String(text) => self.escape(text).into(),
            Value::Array(items) => items.iter().map(|item| self.escape_json(item)).collect(),
            Value::Object(fields) => {
                fields.iter().map(|(key, item)| (self.escape(key), self.escape_json(item))).collect()
            }
            other => other.clone(),
        }
    }

    pub fn track(&mut self, text: impl Into<String>) -> Piece {
        self.pieces.push(text.into());
        Piece(self.pieces.len() - 1)
    }

    /// `controls` are places in `rendered`.
    pub fn unescape(&self, rendered: &str, controls: Vec<Control>) -> UnescapedText {
        let mut unescaped =
            UnescapedText { text: String::new(), controls: Vec::new(), places: vec![None; self.pieces.len()] };
        let mut done = 0;
        for (id, bytes) in controls {
            self.expand(&rendered[done..bytes.start], &mut unescaped);
            let start = unescaped.text.len();
            unescaped.text += &rendered[bytes.clone()];
            unescaped.controls.push((id, start..unescaped.text.len()));
            done = bytes.end;
        }
        self.expand(&rendered[done..], &mut unescaped);
        unescaped
    }

    fn expand(&self, stretch: &str, UnescapedText { text, places, .. }: &mut UnescapedText) {
        let mut parts = stretch.split(OPEN);
        text.extend(parts.next());
        for part in parts {
            let (number, rest) = part.split_once(CLOSE).unwrap_or(("", part));
            let number = number.parse::<usize>().ok();
            match number.and_then(|number| number.checked_sub(FIRST_PIECE)).filter(|&index| index < places.len()) {
                Some(index) => {
                    places[index].get_or_insert(text.len()..text.len() + self.pieces[index].len());
                    *text += &self.pieces[index];
                }
                None => text.extend(number.and_then(|number| char::from_u32(number as u32))),
            }
            *text += rest;
        }
    }
}

impl UnescapedText {
    /// The bytes where a piece first appears, unless the template dropped it.
    pub fn place(&self, piece: Piece) -> Option<Range<usize>> {
        self.places[piece.0].clone()
    }
}
