//! Judges outcomes against their labels, and says how sure the means are.

use serde::Serialize;

use super::trial::Outcome;
use crate::datasets::questions::Question;
use crate::datasets::recall::{is_all_found, is_all_in_top_four};

/// An outcome with its labels.
pub struct Judged {
    pub outcome: Outcome,
    pub exact: bool,
    pub f1: f64,
    /// Whether a label stands anywhere in the answer, which does not punish a wordy model as F1 does.
    pub contains: bool,
    /// By document.
    pub supporting: Option<Vec<bool>>,
}

/// Lower case, without punctuation or articles, as in SQuAD's and HotpotQA's scoring.
fn words(text: &str) -> Vec<String> {
    let text = text.to_lowercase().replace(|c: char| c.is_ascii_punctuation(), "");
    text.split_whitespace().filter(|word| !["a", "an", "the"].contains(word)).map(String::from).collect()
}

fn f1(answer: &[String], label: &[String]) -> f64 {
    let is_verdict = |words: &[String]| matches!(words, [word] if word == "yes" || word == "no");
    if answer == label || is_verdict(answer) || is_verdict(label) {
        return f64::from(answer == label);
    }
    let mut unmatched = label.to_vec();
    let shared = answer
        .iter()
        .filter_map(|word| Some(unmatched.swap_remove(unmatched.iter().position(|other| other == word)?)))
        .count();
    2.0 * shared as f64 / (answer.len() + label.len()) as f64
}

fn contains(answer: &[String], label: &[String]) -> bool {
    answer == label || !label.is_empty() && answer.windows(label.len()).any(|run| run == label)
}

impl Judged {
    pub fn new(outcome: Outcome, question: Question) -> Self {
        let (answer, labels): (_, Vec<_>) =
            (words(&outcome.answer), question.answers.iter().map(|label| words(label)).collect());
        let f1 = labels.iter().map(|label| f1(&answer, label)).fold(0.0, f64::max);
        let contains = labels.iter().any(|label| contains(&answer, label));
        Self { outcome, exact: labels.contains(&answer), f1, contains, supporting: question.supporting }
    }

    /// `None` unless some document is supporting.
    fn get_supporting(&self) -> Option<&[bool]> {
        self.supporting.as_deref().filter(|supporting| supporting.contains(&true))
    }

    /// Whether the four documents with the best paragraphs hold all the evidence.
    pub fn found(&self) -> Option<f64> {
        let supporting = self.get_supporting()?;
        let mut scores = vec![0.0; supporting.len()];
        for paragraph in &self.outcome.paragraphs {
            scores[paragraph.document] = paragraph.score.max(scores[paragraph.document]);
        }
        Some(f64::from(is_all_in_top_four(supporting, &scores)))
    }

    pub fn kept(&self) -> Option<f64> {
        let paragraphs = &self.outcome.paragraphs;
        let is_kept =
            |document| paragraphs.iter().any(|paragraph| paragraph.document == document && !paragraph.set_aside);
        Some(f64::from(is_all_found(self.get_supporting()?, is_kept)))
    }

    /// Of an exactly right answer's citations, the share that point at a supporting document.
    pub fn cited(&self) -> Option<f64> {
        let supporting = self.supporting.as_ref().filter(|_| self.exact)?;
        mean(self.outcome.cited.iter().map(|&document| f64::from(supporting[document])))
    }
}

pub fn mean(values: impl Iterator<Item = f64>) -> Option<f64> {
    let (sum, count) = values.fold((0.0, 0u32), |(sum, count), value| (sum + value, count + 1));
    (count > 0).then(|| sum / f64::from(count))
}

/// A mean, and half the width of its 95% interval.
#[derive(Clone, Copy, Serialize)]
pub struct Interval {
    pub mean: f64,
    pub margin: f64,
}

impl Interval {
    /// Of the mean of the sets' means. `None` unless each set has two values.
    pub fn of(sets: &[Vec<f64>]) -> Option<Self> {
        let (mut sum, mut variance, mut freedom) = (0.0, 0.0, 0.0);
        for values in sets {
            let (centre, count) = (mean(values.iter().copied()).filter(|_| values.len() > 1)?, values.len() as f64);
            variance += values.iter().map(|value| (value - centre).powi(2)).sum::<f64>() / (count - 1.0) / count;
            (sum, freedom) = (sum + centre, freedom + count - 1.0);
        }
        // Student's t, by its expansion in the degrees of freedom.
        let t = 1.96 + 2.373 / freedom + 2.823 / freedom.powi(2) + 2.556 / freedom.powi(3) + 3.0 / freedom.powi(4);
        Some(Self { mean: sum / sets.len() as f64, margin: t * variance.sqrt() / sets.len() as f64 })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn f1_counts_shared_words_once_each() {
        let cases = [
            ("The U.S.!", "us", 1.0),
            ("Dara Torres", "Dara Grace Torres", 0.8),
            ("no no", "no way", 0.5),
            ("yes, it is", "yes", 0.0),
            ("", "x", 0.0),
        ];
        for (answer, label, expected) in cases {
            assert_eq!(f1(&words(answer), &words(label)), expected, "{answer}");
        }
    }

    #[test]
    fn an_answer_contains_a_label_as_whole_words_in_order() {
        let answer = words("She was born in New York.");
        let found = ["new york", "York, New", "or", "The"].map(|label| contains(&answer, &words(label)));
        assert_eq!(found, [true, false, false, false]);
    }

    #[test]
    fn the_interval_is_students() {
        // The standard error is √0.5, and t is 2.776 at four degrees of freedom.
        let Interval { mean, margin } = Interval::of(&[vec![1.0, 2.0, 3.0, 4.0, 5.0]]).unwrap();
        assert!(mean == 3.0 && (margin - 1.963).abs() < 0.01, "{margin}");
    }
}
