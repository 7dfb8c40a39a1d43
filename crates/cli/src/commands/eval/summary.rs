//! The table of modes side by side.

use std::ops::Range;

use serde::Serialize;

use super::Results;
use super::measures::{Interval, Judged, mean};
use super::plan::{Study, Variant};

/// Shares are percentages. The row of several sets gives each set the same weight.
#[derive(Serialize)]
pub struct Row {
    pub set: String,
    pub mode: &'static str,
    /// For a point of a study, what it changes.
    pub variation: Option<String>,
    pub questions: usize,
    em: Option<f64>,
    f1: Option<f64>,
    contains: Option<f64>,
    /// Paired with mode `off`.
    em_gain: Option<Interval>,
    pub f1_gain: Option<Interval>,
    contains_gain: Option<Interval>,
    evidence_in_top_four: Option<f64>,
    evidence_kept: Option<f64>,
    citations_on_evidence: Option<f64>,
    first_token_seconds: Option<f64>,
    first_token_change: Option<Interval>,
    seconds: Option<f64>,
}

type Measure<'a> = &'a dyn Fn(&Judged) -> Option<f64>;

pub type Cells = [String; HEADINGS.len()];

#[rustfmt::skip]
pub const HEADINGS: [&str; 15] = [
    "set", "mode", "n", "EM", "over off", "F1", "over off", "contains", "over off",
    "top 4", "kept", "cited", "first s", "over off", "all s",
];

pub const LEGEND: &str = "`over off`: the paired difference, with its 95% interval. `contains`: answers with the right \
    one anywhere in them. `top 4`, `kept`: questions with all their supporting documents among the four best, and not \
    set aside. `cited`: citations of exactly right answers that point at a supporting document. `first s`, `all s`: \
    mean seconds to the first token and to the last.";

/// The modes on each set and on all together, and then each point of the studies, on all together.
pub fn rows(results: &Results) -> Vec<Row> {
    let count = results.sets.len();
    let mut rows = Vec::new();
    for range in (0..count).map(|index| index..index + 1).chain((count > 1).then_some(0..count)) {
        let variants = results.of(Study::Modes).chain(results.of(Study::Rerank));
        rows.extend(variants.map(|(variant, sets)| Row::new(results, variant, sets, range.clone())));
    }
    rows.extend(results.swept().map(|(variant, sets)| Row::new(results, variant, sets, 0..count)));
    rows
}

impl Row {
    fn new(results: &Results, variant: &Variant, sets: &[Vec<Judged>], range: Range<usize>) -> Self {
        let (sets, answers) = (&sets[range.clone()], variant.study != Study::Rerank);
        let average = |measure: Measure| mean(sets.iter().filter_map(|set| mean(set.iter().filter_map(measure))));
        let percent = |measure: Measure| average(measure).map(|share| 100.0 * share);
        let gain = |measure: Measure, scale: f64| {
            let plain = &results.baseline(variant)?[range.clone()];
            let differences = |(set, plain): (&Vec<Judged>, &Vec<Judged>)| {
                set.iter().zip(plain).filter_map(|(a, b)| Some(scale * (measure(a)? - measure(b)?))).collect()
            };
            Interval::of(&sets.iter().zip(plain).map(differences).collect::<Vec<_>>())
        };
        let (em, f1): (Measure, Measure) =
            (&|trial| answers.then_some(trial.exact.into()), &|trial| answers.then_some(trial.f1));
        let contains: Measure = &|trial| answers.then_some(trial.contains.into());
        let first_token: Measure = &|trial| results.timed.then_some(trial.outcome.first_token_seconds);
        Self {
            set: if sets.len() == 1 { results.sets[range.start].clone() } else { "mean".into() },
            mode: if answers { variant.mode.name() } else { "rerank" },
            variation: (!variant.factor.is_empty()).then(|| format!("{}: {}", variant.factor, variant.point)),
            questions: sets.iter().map(Vec::len).sum(),
            em: percent(em),
            f1: percent(f1),
            contains: percent(contains),
            em_gain: gain(em, 100.0),
            f1_gain: gain(f1, 100.0),
            contains_gain: gain(contains, 100.0),
            evidence_in_top_four: percent(&Judged::found),
            evidence_kept: percent(&Judged::kept).filter(|_| answers),
            citations_on_evidence: percent(&Judged::cited),
            first_token_seconds: average(first_token),
            first_token_change: gain(first_token, 1.0),
            seconds: average(&|trial| results.timed.then_some(trial.outcome.seconds)),
        }
    }

    /// In the order of [`HEADINGS`].
    pub fn cells(&self) -> Cells {
        let number = |value: Option<f64>, digits| value.map_or("-".into(), |value| format!("{value:.digits$}"));
        let interval = |value: Option<Interval>, digits| {
            value.map_or("-".into(), |Interval { mean, margin }| format!("{mean:+.digits$} ± {margin:.digits$}"))
        };
        [
            self.set.clone(),
            self.variation.as_ref().map_or(self.mode.into(), |variation| format!("{}, {variation}", self.mode)),
            self.questions.to_string(),
            number(self.em, 1),
            interval(self.em_gain, 1),
            number(self.f1, 1),
            interval(self.f1_gain, 1),
            number(self.contains, 1),
            interval(self.contains_gain, 1),
            number(self.evidence_in_top_four, 0),
            number(self.evidence_kept, 0),
            number(self.citations_on_evidence, 0),
            number(self.first_token_seconds, 2),
            interval(self.first_token_change, 2),
            number(self.seconds, 2),
        ]
    }
}

pub fn table(rows: &[Row]) -> String {
    let lines: Vec<Cells> = [HEADINGS.map(String::from)].into_iter().chain(rows.iter().map(Row::cells)).collect();
    let cell = |(column, text): (usize, &String)| {
        let width = lines.iter().map(|line| line[column].chars().count()).max().unwrap_or(0);
        if column < 2 { format!("{text:width$}") } else { format!("{text:>width$}") }
    };
    lines.iter().map(|line| line.iter().enumerate().map(cell).collect::<Vec<_>>().join("  ") + "\n").collect()
}
