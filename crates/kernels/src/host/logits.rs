//! Sampling from a row of logits, in a few vectorised passes and without sorting the vocabulary.
//!
//! Tokens are ranked by descending value, and ties by ascending id.

use std::cmp::Ordering;

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch, f32x16, i32x16, mask32x16};

use super::vector::{LANES, exp, load};

/// The tokens that share a partial sum, and the stride at which pivots are sampled.
const BLOCK_SIZE: usize = 256;

/// Applied in this order. `top_p` is a share of the probability that `top_k` leaves.
#[derive(Clone, Copy, Debug)]
pub struct Truncation {
    /// 0 keeps every token.
    pub top_k: usize,
    pub top_p: f32,
    pub min_p: f32,
}

/// A token and its logit or weight.
type Entry = (u32, f32);

fn compare_ranks(a: &Entry, b: &Entry) -> Ordering {
    b.1.partial_cmp(&a.1).expect("no value is NaN").then(a.0.cmp(&b.0))
}

pub fn are_all_finite(logits: &[f32]) -> bool {
    dispatch!(Level::new(), _ => logits.iter().fold(true, |finite, logit| finite & logit.is_finite()))
}

fn find_max(values: &[f32]) -> f32 {
    let (vectors, rest) = values.as_chunks::<LANES>();
    let max = dispatch!(Level::new(), simd => {
        let mut max = f32x16::splat(simd, f32::NEG_INFINITY);
        for vector in vectors {
            max = max.max(load(simd, vector));
        }
        max.reduce_max()
    });
    rest.iter().copied().fold(max, f32::max)
}

pub fn find_top_token(logits: &[f32]) -> u32 {
    let max = find_max(logits);
    // `contains` is vectorised, and `position` is not.
    let start = BLOCK_SIZE * logits.chunks(BLOCK_SIZE).take_while(|block| !block.contains(&max)).count();
    (start..logits.len()).find(|&token| logits[token] == max).unwrap_or_default() as u32
}

/// The `count` tokens that rank first, in order, with their values.
pub fn find_top_tokens(values: &[f32], count: usize) -> Vec<Entry> {
    let Some(rank) = count.min(values.len()).checked_sub(1) else { return Vec::new() };
    let mut top = collect_ranked_between(values, None, find_bounds(values, rank).1);
    top.sort_unstable_by(compare_ranks);
    top[..=rank].to_vec()
}

pub fn compute_log_sum_exp(logits: &[f32]) -> f32 {
    let max = find_max(logits);
    max + Weights::new(logits, max, 1.0).get_total().ln() as f32
}

/// Draws a token from the truncated softmax. `draw_index` returns an index with probability proportional to its weight.
pub fn sample_token<E>(
    logits: &[f32],
    temperature: f32,
    Truncation { top_k, top_p, min_p }: Truncation,
    mut draw_index: impl FnMut(&[f32]) -> Result<usize, E>,
) -> Result<u32, E> {
    let mut weights = Weights::new(logits, find_max(logits), temperature);
    if (1..logits.len()).contains(&top_k) {
        weights.retain_ranked_before(select_by_rank(&weights.values, top_k));
    }
    let nucleus_weight = f64::from(top_p) * weights.get_total();
    if min_p > 0.0 {
        weights.retain_ranked_before((logits.len() as u32, min_p));
    }
    // Rejection sampling: a token is in the nucleus if the tokens before it weigh less than `nucleus_weight`. A
    // rejection discards only tokens outside the nucleus, and about 1 + ln(1 / top_p) draws are needed.
    loop {
        let block = draw_index(&weights.block_sums)?;
        let token = block * BLOCK_SIZE + draw_index(&weights.values[block * BLOCK_SIZE..][..BLOCK_SIZE])?;
        if top_p >= 1.0 {
            return Ok(token as u32);
        }
        weights.retain_ranked_before((token as u32, weights.values[token]));
        let preceding_weight = weights.get_total();
        if preceding_weight < nucleus_weight || preceding_weight == 0.0 {
            return Ok(token as u32);
        }
    }
}

/// Unnormalised probabilities, of which the largest is 1, padded with zeros to whole blocks.
struct Weights {
    values: Vec<f32>,
    block_sums: Vec<f32>,
}

impl Weights {
    fn new(logits: &[f32], max: f32, temperature: f32) -> Self {
        let padded_length = logits.len().next_multiple_of(BLOCK_SIZE);
        let mut values = Vec::with_capacity(padded_length);
        values.extend_from_slice(logits);
        values.resize(padded_length, f32::NEG_INFINITY);
        let mut block_sums = vec![0.0; padded_length / BLOCK_SIZE];
        let scale = temperature.recip();
        dispatch!(Level::new(), simd => for (block, sum) in values.as_chunks_mut::<BLOCK_SIZE>().0.iter_mut().zip(&mut block_sums) {
            for vector in block.as_chunks_mut::<LANES>().0 {
                exp((load(simd, vector) - max) * scale).store_slice(vector);
            }
            *sum = sum_block(simd, block);
        });
        Self { values, block_sums }
    }

    fn get_total(&self) -> f64 {
        self.block_sums.iter().copied().map(f64::from).sum()
    }

    /// Zeroes every weight that does not rank before `pivot`.
    fn retain_ranked_before(&mut self, pivot: Entry) {
        let blocks = self.values.as_chunks_mut::<BLOCK_SIZE>().0.iter_mut().zip(&mut self.block_sums).enumerate();
        dispatch!(Level::new(), simd => for (index, (block, sum)) in blocks {
            if *sum > 0.0 {
                for (offset, vector) in block.as_chunks_mut::<LANES>().0.iter_mut().enumerate() {
                    let weights = load(simd, vector);
                    let is_kept = rank_before(weights, index * BLOCK_SIZE + offset * LANES, pivot);
                    // Selecting the weights themselves compiles to masked stores, which are slow on AMD processors.
                    (weights * is_kept.select(f32x16::splat(simd, 1.0), f32x16::splat(simd, 0.0))).store_slice(vector);
                }
                *sum = sum_block(simd, block);
            }
        });
    }
}

#[inline(always)]
fn sum_block<S: Simd>(simd: S, block: &[f32; BLOCK_SIZE]) -> f32 {
    let mut sum = f32x16::splat(simd, 0.0);
    for vector in block.as_chunks::<LANES>().0 {
        sum += load(simd, vector);
    }
    sum.reduce_sum()
}

/// Which of `values`, whose tokens start at `first_token`, rank before the pivot.
#[inline(always)]
fn rank_before<S: Simd>(values: f32x16<S>, first_token: usize, (token, pivot): Entry) -> mask32x16<S> {
    // The branches are predictable: only one vector holds the pivot's token.
    match (token as usize).checked_sub(first_token) {
        None => values.simd_gt(pivot),
        Some(LANES..) => values.simd_ge(pivot),
        Some(pivot_lane) => {
            let lanes = i32x16::from_fn(values.simd, |lane| lane as i32);
            values.simd_gt(pivot) | values.simd_eq(pivot) & lanes.simd_lt(pivot_lane as i32)
        }
    }
}

fn count_ranked_before(values: &[f32], pivot: Entry) -> usize {
    let (vectors, rest) = values.as_chunks::<LANES>();
    let count = dispatch!(Level::new(), simd => {
        let mut counts = i32x16::splat(simd, 0);
        for (index, vector) in vectors.iter().enumerate() {
            counts += rank_before(load(simd, vector), index * LANES, pivot).select(i32x16::splat(simd, 1), i32x16::splat(simd, 0));
        }
        counts.reduce_sum()
    });
    let rest = ((vectors.len() * LANES) as u32..).zip(rest.iter().copied());
    count as usize + rest.filter(|entry| compare_ranks(entry, &pivot).is_lt()).count()
}

/// The entries that rank at or after `start` and before `end`, in token order. `None` is unbounded.
fn collect_ranked_between(values: &[f32], start: Option<Entry>, end: Option<Entry>) -> Vec<Entry> {
    let start = start.unwrap_or((0, f32::INFINITY));
    let end = end.unwrap_or((values.len() as u32, f32::NEG_INFINITY));
    let is_between = |entry: &Entry| compare_ranks(&start, entry).is_le() && compare_ranks(entry, &end).is_lt();
    let mut entries = Vec::new();
    dispatch!(Level::new(), simd => for (index, chunk) in values.chunks(LANES).enumerate() {
        if chunk.len() == LANES {
            let vector = load(simd, chunk);
            if (rank_before(vector, index * LANES, end) & !rank_before(vector, index * LANES, start)).all_false() {
                continue;
            }
        }
        entries.extend(((index * LANES) as u32..).zip(chunk.iter().copied()).filter(is_between));
    });
    entries
}

/// Two entries, about a block of ranks apart: one at or before `rank`, and one after it.
fn find_bounds(values: &[f32], rank: usize) -> (Option<Entry>, Option<Entry>) {
    let mut pivots: Vec<Entry> =
        (0..values.len()).step_by(BLOCK_SIZE).map(|token| (token as u32, values[token])).collect();
    pivots.sort_unstable_by(compare_ranks);
    // Each comparison is a pass over the row, and usual ranks are small, so the search gallops from the start.
    let is_within_rank = |pivot: &Entry| count_ranked_before(values, *pivot) <= rank;
    let (mut start, mut end) = (0, 1);
    while end < pivots.len() && is_within_rank(&pivots[end - 1]) {
        (start, end) = (end, pivots.len().min(8 * end));
    }
    let index = start + pivots[start..end].partition_point(is_within_rank);
    (index.checked_sub(1).map(|index| pivots[index]), pivots.get(index).copied())
}

/// The entry that `rank` others rank before.
fn select_by_rank(values: &[f32], rank: usize) -> Entry {
    let (start, end) = find_bounds(values, rank);
    let skipped_count = start.map_or(0, |start| count_ranked_before(values, start));
    *collect_ranked_between(values, start, end).select_nth_unstable_by(rank - skipped_count, compare_ranks).1
}

#[cfg(test)]
mod tests {
    use rand::distr::weighted::WeightedIndex;
    use rand::rngs::StdRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    /// Few distinct values make ties, and the length is not a multiple of a vector or a block.
    fn generate_logits(rng: &mut StdRng, level_count: u32, spread: f32) -> Vec<f32> {
        let mut generate = |token| match token % 11 {
            3 => f32::NEG_INFINITY,
            _ => rng.random_range(0..level_count) as f32 / level_count as f32 * spread,
        };
        (0..1003).map(&mut generate).collect()
    }

    fn sort_by_rank(logits: &[f32]) -> Vec<Entry> {
        let mut entries: Vec<Entry> = (0..).zip(logits.iter().copied()).collect();
        entries.sort_by(|a, b| b.1.total_cmp(&a.1));
        entries
    }

    /// The definition, by sorting.
    fn compute_probabilities(logits: &[f32], temperature: f32, truncation: Truncation) -> Vec<f64> {
        let mut entries = sort_by_rank(logits);
        let get_weight = |token: u32| f64::from((logits[token as usize] - find_max(logits)) / temperature).exp();
        entries.truncate(if truncation.top_k == 0 { usize::MAX } else { truncation.top_k });
        let nucleus_weight = f64::from(truncation.top_p) * entries.iter().map(|entry| get_weight(entry.0)).sum::<f64>();
        let mut weights = vec![0.0; logits.len()];
        let mut total = 0.0;
        for (token, _) in entries {
            if total == 0.0 || total < nucleus_weight && get_weight(token) >= truncation.min_p.into() {
                weights[token as usize] = get_weight(token);
                total += get_weight(token);
            }
        }
        weights.iter().map(|weight| weight / total).collect()
    }

    #[test]
    fn draws_follow_the_truncated_softmax() {
        const DRAW_COUNT: usize = 30_000;
        let mut rng = StdRng::seed_from_u64(1);
        let truncations =
            [(0, 1.0, 0.0), (0, 0.9, 0.0), (0, 0.1, 0.0), (0, 0.0, 0.0), (40, 1.0, 0.0), (600, 0.55, 0.2)];
        for (level_count, spread) in [(1, 0.0), (5, 1.0), (100_000, 0.1), (100_000, 20.0)] {
            for (top_k, top_p, min_p) in truncations {
                let truncation = Truncation { top_k, top_p, min_p };
                let logits = generate_logits(&mut rng, level_count, spread);
                let mut counts = vec![0.0; logits.len()];
                for _ in 0..DRAW_COUNT {
                    let draw_index = |weights: &[f32]| WeightedIndex::new(weights).map(|weights| rng.sample(weights));
                    counts[sample_token(&logits, 0.7, truncation, draw_index).unwrap() as usize] += 1.0;
                }
                // Pearson's chi-squared statistic, over the tokens whose expected count is large enough for it.
                let mut terms = Vec::new();
                for (count, probability) in counts.into_iter().zip(compute_probabilities(&logits, 0.7, truncation)) {
                    let expected = probability * DRAW_COUNT as f64;
                    assert!(count > 0.0 || expected < 20.0, "{truncation:?} never draws a kept token");
                    assert!(count == 0.0 || expected > 0.0, "{truncation:?} draws a truncated token");
                    terms.extend((expected >= 5.0).then(|| (count - expected).powi(2) / expected));
                }
                let limit = terms.len() as f64 + 4.0 * (2.0 * terms.len() as f64).sqrt();
                assert!(terms.iter().sum::<f64>() < limit, "{truncation:?} on a spread of {spread}");
            }
        }
    }

    #[test]
    fn top_tokens_equal_a_stable_sort() {
        let mut rng = StdRng::seed_from_u64(2);
        for level_count in [1, 5, 100_000] {
            let logits = generate_logits(&mut rng, level_count, 8.0);
            let sorted = sort_by_rank(&logits);
            assert_eq!(find_top_token(&logits), sorted[0].0);
            for count in 0..logits.len() + 2 {
                assert_eq!(find_top_tokens(&logits, count), sorted[..count.min(logits.len())]);
            }
            let expected = logits.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln();
            assert!((f64::from(compute_log_sum_exp(&logits)) - expected).abs() < 1e-5);
        }
    }
}
