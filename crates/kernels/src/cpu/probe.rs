//! Reads the attention of a few rows: the sums behind the gates, probabilities, and shares by sentence.

use dsas_method::{Factors, Span, Spans};
use fearless_simd::dispatch;
use fearless_simd::prelude::*;
use rayon::prelude::*;

use super::attention::{encode_queries, score_page};
use super::gemm::GemmKernel;
use super::packed_panel::Strided;
use super::pages::{Pages, visible};
use crate::host::vector::{LANES, exp, load};
use crate::{PAGE_TOKENS, Segment};

/// Each column's scores, summed over the heads and over the question's rows and Q times the target's.
/// Scores are linear in the queries, so the queries are summed first.
pub fn column_sums(gemm: GemmKernel, queries: &[f32], pages: &Pages, spans: &Spans) -> Vec<f32> {
    let (gemm, heads, asked) = (gemm.exact(), pages.layout.heads, spans.question.len());
    let width = queries.len() / (asked + 1);
    let group = width / heads.width();
    let mut pooled = vec![0.0; heads.width()];
    for (index, row) in queries.chunks_exact(width).enumerate() {
        let weight = if index < asked { 1.0 } else { asked as f32 };
        for (head, query) in row.chunks_exact(heads.size).enumerate() {
            pooled[head / group * heads.size..].iter_mut().zip(query).for_each(|(sum, value)| *sum += weight * value);
        }
    }
    let pooled = encode_queries(gemm, pages, pooled.chunks_exact(heads.size));

    let mut sums = vec![0.0; spans.question.start.next_multiple_of(PAGE_TOKENS)];
    sums.par_chunks_mut(PAGE_TOKENS).enumerate().for_each(|(block, sums)| {
        let mut scores = [0.0; PAGE_TOKENS];
        for (head, query) in pooled.chunks_exact(pooled.len() / heads.count).enumerate() {
            let keys = pages.keys(&pages.batch.segments[0], block, head);
            let ahead = pages.keys(&pages.batch.segments[0], block, (head + 1) % heads.count);
            score_page(gemm, query, keys, ahead, Strided { values: &mut scores, stride: PAGE_TOKENS });
            sums.iter_mut().zip(scores).for_each(|(sum, score)| *sum += score);
        }
    });
    sums
}

/// Scores against all of a segment's keys, in rows of whole pages.
fn compute_scores<'a>(
    gemm: GemmKernel,
    pages: &Pages,
    segment: &Segment,
    kv_head: usize,
    queries: impl ExactSizeIterator<Item = &'a [f32]>,
) -> Vec<f32> {
    let block_count = segment.positions.end.div_ceil(PAGE_TOKENS);
    let stride = block_count * PAGE_TOKENS;
    let mut scores = vec![0.0; queries.len() * stride];
    let encoded = encode_queries(gemm, pages, queries);
    let keys = |block: usize| pages.keys(segment, block.min(block_count - 1), kv_head);
    for block in 0..block_count {
        let scores = Strided { values: &mut scores[block * PAGE_TOKENS..], stride };
        score_page(gemm, &encoded, keys(block), keys(block + 1), scores);
    }
    scores
}

pub fn compute_probabilities(
    gemm: GemmKernel,
    queries: &[f32],
    pages: &Pages,
    window: Option<usize>,
    factors: Option<Factors>,
) -> Vec<f32> {
    let heads = pages.layout.heads;
    let segment = &pages.batch.segments[0];
    let width = queries.len() / segment.positions.len();
    let stride = segment.positions.end.next_multiple_of(PAGE_TOKENS);
    let mut probabilities = vec![0.0; width / heads.size * segment.positions.end];
    probabilities.par_chunks_mut(segment.positions.end).enumerate().for_each(|(head, columns)| {
        let rows = queries.chunks_exact(width).map(|row| &row[head * heads.size..][..heads.size]);
        let mut scores = compute_scores(gemm, pages, segment, head / (width / heads.width()), rows);
        for (position, scores) in segment.positions.clone().zip(scores.chunks_exact_mut(stride)) {
            if let Some(factors) = factors {
                factors.steer_row(scores, position);
            }
            dispatch!(gemm.isa.level, simd => {
                let scale = exponentiate(simd, scores, visible(position, window));
                for (column, weight) in columns.iter_mut().zip(scores) {
                    *column += *weight * scale;
                }
            });
        }
    });
    probabilities
}

/// `[rows, sentences]` for one layer and key head: the sum over its query heads of each sentence's squared share.
pub fn sum_squared_shares(
    gemm: GemmKernel,
    queries: &[f32],
    pages: &Pages,
    window: Option<usize>,
    kv_head: usize,
    sentences: &[Span],
) -> Vec<f32> {
    let heads = pages.layout.heads;
    let segment = &pages.batch.segments[0];
    let width = queries.len() / segment.positions.len();
    let group = width / heads.width();
    let get_query =
        |line: usize| &queries[line / group * width + (kv_head * group + line % group) * heads.size..][..heads.size];
    let mut scores = compute_scores(gemm, pages, segment, kv_head, (0..segment.positions.len() * group).map(get_query));
    let mut sums = vec![0.0; segment.positions.len() * sentences.len()];
    let lines = scores.chunks_exact_mut(segment.positions.end.next_multiple_of(PAGE_TOKENS)).enumerate();
    dispatch!(gemm.isa.level, simd => for (line, scores) in lines {
        let scale = exponentiate(simd, scores, visible(segment.positions.start + line / group, window));
        for (sum, sentence) in sums[line / group * sentences.len()..].iter_mut().zip(sentences) {
            *sum += (scale * scores[sentence.clone()].iter().sum::<f32>()).powi(2);
        }
    });
    sums
}

/// Turns scores into unnormalised softmax weights, and returns the factor that normalises them.
#[inline(always)]
fn exponentiate<S: Simd>(simd: S, scores: &mut [f32], visible: Span) -> f32 {
    scores[..visible.start].fill(f32::NEG_INFINITY);
    scores[visible.end..].fill(f32::NEG_INFINITY);
    let mut largest = load(simd, scores);
    for scores in scores.chunks_exact(LANES) {
        largest = largest.max(load(simd, scores));
    }
    let largest = largest.reduce_max();
    let mut total = load(simd, &[0.0; LANES]);
    for scores in scores.chunks_exact_mut(LANES) {
        let weights = exp(load(simd, scores) - largest);
        total += weights;
        weights.store_slice(scores);
    }
    total.reduce_sum().recip()
}
