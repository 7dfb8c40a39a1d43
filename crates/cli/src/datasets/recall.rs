//! Whether the evidence that a question needs was found.

use dsas_method::ranking;

const TOP_COUNT: usize = 4;

/// Whether `is_found` holds for the index of every supporting item.
pub fn is_all_found(supporting: &[bool], is_found: impl Fn(usize) -> bool) -> bool {
    supporting.iter().enumerate().all(|(index, &is_supporting)| !is_supporting || is_found(index))
}

/// Whether the four best `scores` include every supporting item.
pub fn is_all_in_top_four(supporting: &[bool], scores: &[f64]) -> bool {
    let mut best = ranking(scores);
    best.truncate(TOP_COUNT);
    is_all_found(supporting, |index| best.contains(&index))
}
