//! Flash attention over pages, with the steering factors applied to each page's scores as they appear.

use std::cell::Cell;
use std::mem::MaybeUninit;
use std::ops::Range;

use dsas_method::{Factors, Gated};
use fearless_simd::prelude::*;
use fearless_simd::{dispatch, f32x16};
use rayon::prelude::*;

use super::gemm::GemmKernel;
use super::packed_panel::{GemmJob, ROW_STRIDE, ROW_WORDS, Scaling, Strided, WIDTH, following};
use super::pages::{Pages, visible};
use crate::host::memory::{Shared, aligned};
use crate::host::vector::{LANES, exp, load, prefetch_all};
use crate::{PAGE_TOKENS, Segment};

/// Query rows that pass each page together. Their scores, weights and sums fit the L1 and L2 caches.
const TILE_ROWS: usize = 36;

thread_local! {
    /// Kept from tile to tile, because few of its words are used and clearing would touch them all.
    static WEIGHTS: Cell<Vec<u32>> = Cell::default();
}

/// Some positions of one segment, for all the query heads that share one key head.
struct Tile<'a> {
    segment: &'a Segment<'a>,
    positions: Range<usize>,
    first_row: usize,
    kv_head: usize,
}

/// A row's softmax so far.
#[derive(Clone)]
struct OnlineSoftmax<'a> {
    visible: Range<usize>,
    factors: Option<(Gated, (f32, &'a [f32]))>,
    largest: f32,
    total: [f32; LANES],
}

/// Writes all of `output`, which has the shape of `queries`.
pub fn attend(
    gemm: GemmKernel,
    queries: &[f32],
    pages: &Pages,
    window: Option<usize>,
    factors: Option<Factors>,
    output: &mut [MaybeUninit<f32>],
) {
    let heads = pages.layout.heads;
    let width = queries.len() / pages.batch.rows().count();
    let group = width / heads.width();
    let step = (TILE_ROWS / group).max(1);
    let mut tiles = Vec::new();
    for (first_row, segment) in pages.batch.offsets() {
        let Range { start, end } = segment.positions;
        for kv_head in 0..heads.count {
            tiles.extend((start..end).step_by(step).map(|first| Tile {
                segment,
                positions: first..end.min(first + step),
                first_row: first_row + first - start,
                kv_head,
            }));
        }
    }

    let shared = Shared::new(output);
    tiles.par_iter().with_max_len(2).for_each(|tile| {
        let place =
            |row: usize| (tile.first_row + row / group) * width + (tile.kv_head * group + row % group) * heads.size;
        let mut rows = Vec::with_capacity(tile.positions.len() * group);
        for position in tile.positions.clone() {
            let factors = factors.and_then(|factors| Some((factors.gated, factors.row(position)?)));
            let row =
                OnlineSoftmax { visible: visible(position, window), factors, largest: f32::MIN, total: [0.0; LANES] };
            rows.extend(std::iter::repeat_n(row, group));
        }
        (0..rows.len()).for_each(|row| prefetch_all(&raw const queries[place(row)], heads.size));
        let encoded = encode_queries(gemm, pages, (0..rows.len()).map(|row| &queries[place(row)..][..heads.size]));
        let mut sums = Vec::new();
        let sums = aligned(&mut sums, rows.len() * heads.size.next_multiple_of(WIDTH));
        dispatch!(gemm.isa.level, simd => sweep(simd, gemm, pages, tile, &encoded, &mut rows, sums));
        for (index, (row, sums)) in rows.iter().zip(sums.chunks_exact(sums.len() / rows.len())).enumerate() {
            let scale = row.total.iter().sum::<f32>().recip();
            // SAFETY: each tile has its own rows and heads.
            let out = unsafe { shared.piece(place(index), heads.size) };
            out.iter_mut().zip(sums).for_each(|(out, sum)| *out = MaybeUninit::new(sum * scale));
        }
    });
}

/// Queries in the form that [`score_page`] takes, with the scores' scale folded in.
pub fn encode_queries<'a>(
    gemm: GemmKernel,
    pages: &Pages,
    queries: impl ExactSizeIterator<Item = &'a [f32]>,
) -> Vec<u32> {
    let heads = pages.layout.heads;
    assert!(heads.size <= ROW_WORDS, "a head must fit one multiplication");
    let (mut encoded, mut scaled) = (vec![0; queries.len() * ROW_STRIDE], vec![0.0; heads.size]);
    let scale = heads.score_scale();
    for (query, words) in queries.zip(encoded.chunks_exact_mut(ROW_STRIDE)) {
        scaled.iter_mut().zip(query).for_each(|(scaled, value)| *scaled = value * scale);
        gemm.encode(&scaled, words);
    }
    encoded
}

/// Writes each query's scores against one page's keys, and fetches the words `ahead` meanwhile.
pub fn score_page(gemm: GemmKernel, queries: &[u32], keys: &[u32], ahead: *const [u32], scores: Strided) {
    gemm.multiply(GemmJob {
        count: queries.len() / ROW_STRIDE,
        rows: queries,
        packed_panel: keys,
        scaling: Scaling::default(),
        sums: scores,
        accumulate: false,
        ahead,
    });
}

/// Passes every visible page, and adds up each row's weighted values in its part of `sums`, which start at zero.
#[inline(always)]
fn sweep<S: Simd>(
    simd: S,
    gemm: GemmKernel,
    pages: &Pages,
    tile: &Tile,
    queries: &[u32],
    rows: &mut [OnlineSoftmax],
    sums: &mut [f32],
) {
    let (count, sum_stride, mut scores) = (rows.len(), sums.len() / rows.len(), Vec::new());
    let scores = aligned(&mut scores, count * PAGE_TOKENS);
    let mut buffer = WEIGHTS.take();
    let weights = aligned(&mut buffer, count * ROW_STRIDE);
    let blocks = rows[0].visible.start / PAGE_TOKENS..tile.positions.end.div_ceil(PAGE_TOKENS);
    for block in blocks.clone() {
        let first = block * PAGE_TOKENS;
        let keys = pages.keys(tile.segment, block, tile.kv_head);
        // The page's values come next.
        score_page(gemm, queries, keys, following(keys), Strided { values: scores, stride: PAGE_TOKENS });
        let buffers = scores.as_chunks_mut().0.iter_mut().zip(sums.chunks_exact_mut(sum_stride));
        // In passes over all the rows, whose long chains of arithmetic then overlap.
        for (row, (scores, sums)) in rows.iter_mut().zip(buffers) {
            row.meet(simd, first, scores, sums);
        }
        for (row, scores) in rows.iter_mut().zip(scores.as_chunks_mut().0) {
            row.weigh(simd, scores);
        }
        for (scores, weights) in scores.as_chunks::<PAGE_TOKENS>().0.iter().zip(weights.chunks_exact_mut(ROW_STRIDE)) {
            gemm.encode(scores, weights);
        }
        let ahead = pages.keys(tile.segment, (block + 1).min(blocks.end - 1), tile.kv_head).as_ptr();
        let tokens = PAGE_TOKENS.min(tile.positions.end - first);
        for (index, packed_panel) in pages.values(tile.segment, block, tile.kv_head, tokens).enumerate() {
            gemm.multiply(GemmJob {
                count,
                rows: weights,
                packed_panel,
                scaling: Scaling::default(),
                sums: Strided { values: &mut sums[index * WIDTH..], stride: sum_stride },
                accumulate: true,
                ahead: std::ptr::slice_from_raw_parts(
                    ahead.wrapping_add(index * packed_panel.len()),
                    packed_panel.len(),
                ),
            });
        }
    }
    WEIGHTS.set(buffer);
}

impl OnlineSoftmax<'_> {
    /// Steers and masks the scores of the page at position `first`, and rescales what was summed before.
    #[inline(always)]
    fn meet<S: Simd>(&mut self, simd: S, first: usize, scores: &mut [f32; PAGE_TOKENS], sums: &mut [f32]) {
        // Steer before masking, as 0 × −∞ is NaN. A page past the table is past this row too.
        if let Some((gated, (floor, view))) = self.factors
            && let Some(view) = view.get(first..first + PAGE_TOKENS)
        {
            for (scores, view) in scores.chunks_exact_mut(LANES).zip(view.chunks_exact(LANES)) {
                let (plain, factors) = (load(simd, scores), load(simd, view).max(floor));
                (if gated == Gated::Score { plain * factors } else { plain + factors }).store_slice(scores);
            }
        }
        if first < self.visible.start || first + PAGE_TOKENS > self.visible.end {
            let slot = |position: usize| position.saturating_sub(first).min(PAGE_TOKENS);
            scores[..slot(self.visible.start)].fill(f32::NEG_INFINITY);
            scores[slot(self.visible.end)..].fill(f32::NEG_INFINITY);
        }

        let mut largest = f32x16::splat(simd, self.largest);
        for scores in scores.chunks_exact(LANES) {
            largest = largest.max(load(simd, scores));
        }
        let largest = largest.reduce_max();
        if largest > self.largest {
            let shrink = exp(f32x16::splat(simd, self.largest - largest));
            self.total = (load(simd, &self.total) * shrink).to_array();
            for sums in sums.chunks_exact_mut(LANES) {
                (load(simd, sums) * shrink).store_slice(sums);
            }
            self.largest = largest;
        }
    }

    /// Turns the scores that it has met into weights.
    #[inline(always)]
    fn weigh<S: Simd>(&mut self, simd: S, scores: &mut [f32; PAGE_TOKENS]) {
        let mut total = load(simd, &self.total);
        for scores in scores.chunks_exact_mut(LANES) {
            let weights = exp(load(simd, scores) - self.largest);
            total += weights;
            weights.store_slice(scores);
        }
        self.total = total.to_array();
    }
}
