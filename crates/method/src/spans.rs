use std::ops::Range;

/// Half-open token positions.
pub type Span = Range<usize>;

/// Where the paragraphs and the question lie in a prompt.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Spans {
    pub paragraphs: Vec<Span>,
    pub question: Span,
    /// The prompt's length in tokens.
    pub length: usize,
}

impl Spans {
    /// The position of the final prompt token.
    pub fn target(&self) -> usize {
        self.length - 1
    }

    /// Whether there is a paragraph, and all spans are non-empty, in order and inside the prompt.
    pub fn is_valid(&self) -> bool {
        let all = || self.paragraphs.iter().chain([&self.question]);
        !self.paragraphs.is_empty()
            && all().all(|span| !span.is_empty())
            && all().zip(all().skip(1)).all(|(before, after)| before.end <= after.start)
            && self.question.end <= self.length
    }
}
