//! Finds strings in a stream of text, releasing only what cannot be the start of one.

#[derive(Default)]
pub struct StreamingMatcher {
    patterns: Vec<String>,
    held: String,
}

/// A pattern that was found, and the text after it.
pub struct Found {
    pub pattern: usize,
    pub rest: String,
}

impl StreamingMatcher {
    /// No pattern may be empty.
    pub fn new(patterns: Vec<String>) -> Self {
        Self { patterns, held: String::new() }
    }

    /// Returns the text that is now known to come before any pattern.
    pub fn push(&mut self, text: &str) -> (String, Option<Found>) {
        self.held += text;
        let matches =
            self.patterns.iter().enumerate().filter_map(|(index, pattern)| Some((self.held.find(pattern)?, index)));
        if let Some((start, pattern)) = matches.min() {
            let rest = self.held.split_off(start + self.patterns[pattern].len());
            self.held.truncate(start);
            return (self.flush(), Some(Found { pattern, rest }));
        }
        let mut starts = self.held.char_indices().map(|(start, _)| start);
        let doubtful =
            starts.find(|&start| self.patterns.iter().any(|pattern| pattern.starts_with(&self.held[start..])));
        (self.held.drain(..doubtful.unwrap_or(self.held.len())).collect(), None)
    }

    pub fn is_holding(&self) -> bool {
        !self.held.is_empty()
    }

    pub fn flush(&mut self) -> String {
        std::mem::take(&mut self.held)
    }
}
