//! Sentences, which are what an answer cites and what cites them.

use std::ops::Range;

use dsas_method::Span;
use unicode_segmentation::UnicodeSegmentation;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sentence {
    /// The index of the paragraph that it is in.
    pub paragraph: usize,
    /// The sentence within the document's text, in code points.
    pub chars: Range<usize>,
    /// A passage's header goes with its first sentence.
    pub tokens: Span,
}

/// A stretch of a text, without the spacing around it.
pub struct TextRange {
    pub bytes: Range<usize>,
    pub chars: Range<usize>,
}

/// Splits by Unicode's rules, but not after an initial or a list's number, nor inside a wrapped line.
pub fn sentences(text: &str) -> Vec<TextRange> {
    let (mut all, mut chars): (Vec<TextRange>, _) = (Vec::new(), 0);
    let (mut start, mut before, mut run) = (0, "", 0);
    // The library's time grows with the square of a run of spaces or punctuation, so long runs are broken up.
    let slices = text.split_inclusive(|c: char| {
        run = if c.is_alphanumeric() || run == 64 { 0 } else { run + 1 };
        run == 64
    });
    for piece in slices.flat_map(str::split_sentence_bounds) {
        let (trimmed, indent) = (piece.trim(), &piece[..piece.len() - piece.trim_start().len()]);
        let (byte, char) = (start + indent.len(), chars + indent.chars().count());
        let stretch = TextRange { bytes: byte..byte + trimmed.len(), chars: char..char + trimmed.chars().count() };
        match all.last_mut() {
            _ if trimmed.is_empty() => {}
            Some(last) if goes_on(before, trimmed) => {
                (last.bytes.end, last.chars.end) = (stretch.bytes.end, stretch.chars.end)
            }
            _ => all.push(stretch),
        }
        (start, chars, before) = (start + piece.len(), chars + piece.chars().count(), piece);
    }
    all
}

fn goes_on(before: &str, next: &str) -> bool {
    let word = before.trim_end_matches(' ').strip_suffix('.').and_then(|text| text.rsplit([' ', '.']).next());
    let is_abbreviation = |word: &str| {
        word.starts_with(char::is_uppercase)
            && word.chars().skip(1).all(char::is_lowercase)
            && word.chars().count() <= 2
    };
    let is_number = word.is_some() && !before.contains(char::is_alphabetic);
    let is_wrapped = !before.trim().is_empty() && before.ends_with('\n') && next.starts_with(char::is_lowercase);
    word.is_some_and(is_abbreviation) || is_number || is_wrapped
}

#[cfg(test)]
mod tests {
    #[test]
    fn initials_numbers_and_wrapped_lines_end_no_sentence() {
        let text = " Dr. J. Öst left the\nU.S. Navy.  It was 1.5 km away!\n\n1. First\n2. 第二。第三。";
        let found = super::sentences(text);
        let expected = ["Dr. J. Öst left the", "U.S. Navy.", "It was 1.5 km away!", "1. First", "2. 第二。", "第三。"];
        assert_eq!(found.iter().map(|found| &text[found.bytes.clone()]).collect::<Vec<_>>(), expected);
        let by_chars =
            found.into_iter().map(|found| text.chars().take(found.chars.end).skip(found.chars.start).collect());
        assert_eq!(by_chars.collect::<Vec<String>>(), expected);
        assert_eq!(super::sentences("The pump\nleaks.\n\nso it goes").len(), 2);
    }
}
