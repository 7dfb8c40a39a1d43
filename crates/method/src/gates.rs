use std::f64::consts::{SQRT_2, TAU};

use crate::{Span, Spans, SteeringParams};

/// Each paragraph's flow: the mean of its `top_k` largest column sums.
pub fn flows(column_sums: &[f32], paragraphs: &[Span], top_k: usize) -> Vec<f64> {
    paragraphs.iter().map(|span| top_sum(&column_sums[span.clone()], top_k) / top_k.min(span.len()) as f64).collect()
}

/// The sum of the `count` largest values, or of all if there are fewer.
pub fn top_sum(values: &[f32], count: usize) -> f64 {
    let sum = |values: &[f32]| values.iter().copied().map(f64::from).sum();
    if count >= values.len() {
        return sum(values);
    }
    sum(values.to_vec().select_nth_unstable_by(count, |a, b| b.total_cmp(a)).0)
}

/// Each paragraph's gate, from β to 1. All are 1 when the flows tell no paragraph from another.
pub fn gates(flows: &[f64], spans: &Spans, params: &SteeringParams) -> Vec<f64> {
    let count = flows.len();
    let centre = mean(flows);
    let deviation = (flows.iter().map(|flow| (flow - centre).powi(2)).sum::<f64>() / (count as f64 - 1.0)).sqrt();
    if flows.iter().all(|&flow| flow == flows[0]) || !deviation.is_normal() {
        return vec![1.0; count];
    }
    let content = flows.iter().map(|flow| 0.5 / (1.0 + ((centre - flow) / deviation).exp()) + 0.5);
    let weights: Vec<f64> = content.zip(position_weights(flows, spans, params.alpha)).map(|(v, g)| v * g).collect();

    let least = weights.iter().copied().fold(f64::INFINITY, f64::min);
    let range = weights.iter().copied().fold(least, f64::max) - least;
    weights.iter().map(|weight| ((1.0 - params.beta) * (weight - least) / range + params.beta).min(1.0)).collect()
}

/// What each paragraph gains for its rank by `merits` and its nearness to the middle: 1 for the worse half.
pub(crate) fn position_weights(merits: &[f64], spans: &Spans, alpha: f64) -> Vec<f64> {
    let (count, mut weights) = (merits.len(), vec![1.0; merits.len()]);
    for (rank, &paragraph) in (1..).zip(&ranking(merits)[..count / 2]) {
        let strength = alpha * centrality(&spans.paragraphs[paragraph], spans.length);
        weights[paragraph] = ((count as f64 / 2.0 + 1.0) / f64::from(rank)).powf(strength);
    }
    weights
}

/// Indexes from the largest value down, ties to the earlier.
pub fn ranking(values: &[f64]) -> Vec<usize> {
    let mut order: Vec<usize> = (0..values.len()).collect();
    order.sort_by(|&a, &b| values[b].total_cmp(&values[a]));
    order
}

/// Which paragraphs are key: those whose gate is above the mean.
pub fn key_paragraphs(gates: &[f64]) -> Vec<bool> {
    let threshold = mean(gates);
    gates.iter().map(|&gate| gate > threshold).collect()
}

/// The mean standard normal density over a span's standardised positions in a prompt of `length` tokens.
fn centrality(span: &Span, length: usize) -> f64 {
    let length = length as f64;
    let standardise =
        |position: usize| (position as f64 - (length - 1.0) / 2.0) / ((length * length - 1.0) / 12.0).sqrt();
    let (first, last) = (standardise(span.start), standardise(span.end - 1));
    if span.len() == 1 {
        (-first * first / 2.0).exp() / TAU.sqrt()
    } else {
        (libm::erf(last / SQRT_2) - libm::erf(first / SQRT_2)) / 2.0 / (last - first)
    }
}

pub(crate) fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}
