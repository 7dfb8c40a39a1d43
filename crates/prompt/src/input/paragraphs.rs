//! Turns places in the prompt's text into token spans, cutting long documents into paragraphs.

use std::ops::Range;

use dsas_method::Span;
use dsas_method::focus::PassageSpan;

use crate::input::layout::Passage;
use crate::{Sentence, sentences};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Paragraph {
    /// The document's index in the request.
    pub document: usize,
    pub id: Option<String>,
    /// The paragraph within the document's text, in code points.
    pub chars: Range<usize>,
    pub tokens: Span,
    /// The paragraph within the prompt's text.
    pub bytes: Range<usize>,
    pub frame: PassageSpan,
}

/// The kinds of place to cut at, worst first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum BoundaryKind {
    InsideCharacter,
    InsideHeader,
    Token,
    Line,
    Sentence,
    BlankLine,
    EndOfText,
}

/// A prompt and its tokens' byte offsets.
pub struct Encoded<'a> {
    pub text: &'a str,
    pub offsets: &'a [(usize, usize)],
}

impl Encoded<'_> {
    /// The tokens inside `within` that overlap `bytes`.
    pub fn span(&self, bytes: &Range<usize>, within: Span) -> Span {
        let start = self.offsets.partition_point(|&(_, end)| end <= bytes.start).max(within.start);
        start..self.offsets.partition_point(|&(start, _)| start < bytes.end).min(within.end).max(start)
    }

    /// The tokens inside `within` that hold nothing but `bytes`, and so can be taken out with them.
    fn inside(&self, bytes: &Range<usize>, within: Span) -> Span {
        let start = self.offsets.partition_point(|&(start, _)| start < bytes.start).clamp(within.start, within.end);
        start..self.offsets.partition_point(|&(_, end)| end <= bytes.end).clamp(start, within.end)
    }

    /// Cuts a passage into paragraphs of at most `limit` tokens. `place` and `span` are its bytes and tokens.
    pub fn cut(&self, passage: &Passage, place: &Range<usize>, span: Span, limit: usize) -> Vec<Paragraph> {
        let text = place.start + passage.text.start..place.start + passage.text.end;
        let whole = self.inside(place, span.clone());
        let frame = PassageSpan { body: self.inside(&text, whole.clone()), whole };
        let (mut paragraphs, mut token, mut byte, mut char) = (Vec::new(), span.start, text.start, 0);
        // A number counts as one token, so that a document is cut alike at every index.
        let number = place.start + passage.number.start..place.start + passage.number.end;
        let mut uncounted = self.span(&number, span.clone()).len().saturating_sub(1);
        while token < span.end && byte < text.end {
            let limit = limit.saturating_add(std::mem::take(&mut uncounted));
            let candidates = token + 1..=token + limit.min(span.end - token);
            let fits = span.end - token <= limit;
            let next = if fits { None } else { candidates.max_by_key(|&next| self.seam(next, &text)) };
            let end =
                next.map_or(text.end, |next| self.text.floor_char_boundary(self.offsets[next].0).clamp(byte, text.end));
            let chars = char..char + self.text[byte..end].chars().count();
            let (tokens, bytes) = (token..next.unwrap_or(span.end), byte..end);
            (token, byte, char) = (tokens.end, end, chars.end);
            // Empty only within a title longer than the limit.
            if !chars.is_empty() {
                paragraphs.push(Paragraph {
                    document: passage.document,
                    id: passage.id.clone(),
                    chars,
                    tokens,
                    bytes,
                    frame: frame.clone(),
                });
            }
        }
        paragraphs
    }

    /// The sentences of the paragraph that has this `index`.
    pub fn sentences(&self, index: usize, paragraph: &Paragraph) -> Vec<Sentence> {
        let (byte, char, mut token) = (paragraph.bytes.start, paragraph.chars.start, paragraph.tokens.start);
        let locate = |sentence: crate::TextRange| {
            let end = self.span(&(byte..byte + sentence.bytes.end), token..paragraph.tokens.end).end;
            let (tokens, chars) =
                (std::mem::replace(&mut token, end)..end, char + sentence.chars.start..char + sentence.chars.end);
            Sentence { paragraph: index, chars, tokens }
        };
        sentences(&self.text[paragraph.bytes.clone()]).into_iter().map(locate).collect()
    }

    /// What lies just before `token`.
    fn seam(&self, token: usize, text: &Range<usize>) -> BoundaryKind {
        const NEAR: usize = 16;
        let at = self.offsets[token].0;
        if self.offsets[token - 1].1 > at || !self.text.is_char_boundary(at) {
            return BoundaryKind::InsideCharacter;
        } else if at <= text.start {
            return BoundaryKind::InsideHeader;
        } else if at >= text.end {
            return BoundaryKind::EndOfText;
        }
        let before = self.text[text.start..at].chars().rev().take(NEAR);
        let after = self.text[at..text.end].chars().take(NEAR);
        let gap = before.clone().take_while(|c| c.is_whitespace()).chain(after.take_while(|c| c.is_whitespace()));
        let last = before.skip_while(|c| c.is_whitespace()).find(|&c| !"\"')]”’»」".contains(c));
        match (gap.clone().filter(|&c| c == '\n').count(), last) {
            (2.., Some(_)) => BoundaryKind::BlankLine,
            (_, Some('。' | '！' | '？')) => BoundaryKind::Sentence,
            (_, Some('.' | '!' | '?' | '…' | '।' | '؟')) if gap.clone().next().is_some() => BoundaryKind::Sentence,
            (1, Some(_)) => BoundaryKind::Line,
            _ => BoundaryKind::Token,
        }
    }
}
