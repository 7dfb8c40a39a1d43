//! Lays out and launches the kernels of `kernels/attribution.cuh`.

use candle_core::DType::{BF16, F32, I64, U32};
use candle_core::{Result, Tensor};

use super::arguments::window;
use super::driver::{self, CudaRuntime, launch};
use super::{THREADS, WARP};
use crate::{Attribution, AttributionQuery, Batch, KvCache};

/// The columns in each piece of a row's normaliser.
const PIECE_SIZE: usize = 256;
/// Bounds the scratch memory of one launch to 256 MiB.
const MAX_SUM_COUNT: usize = 1 << 26;
/// The fields of `AttributedSpan`.
type SpanEntry = [u32; 5];

pub fn attribute(runtime: &CudaRuntime, cache: &KvCache, attribution: &Attribution) -> Result<Vec<Vec<f32>>> {
    let line_count = attribution.layers.len() * attribution.get_head_count(cache)?;
    let count_sums = |query: &AttributionQuery| {
        let positions = &query.segment.positions;
        line_count * positions.len() * (query.sentences.len() + positions.end.div_ceil(PIECE_SIZE))
    };
    let largest_count = attribution.queries.iter().map(count_sums).max().unwrap_or(1);
    let mut weights = Vec::new();
    for queries in attribution.queries.chunks((MAX_SUM_COUNT / largest_count).max(1)) {
        weights.extend(attribute_in_one_pass(runtime, cache, &Attribution { queries, ..*attribution })?);
    }
    Ok(weights)
}

fn attribute_in_one_pass(runtime: &CudaRuntime, cache: &KvCache, attribution: &Attribution) -> Result<Vec<Vec<f32>>> {
    let &Attribution { layers, layer_count, queries } = attribution;
    let mut spans: Vec<SpanEntry> = Vec::new();
    let mut rows: Vec<[u32; 3]> = Vec::new();
    let mut addresses = Vec::new();
    let mut table = 0;
    for query in queries {
        for (index, position) in query.segment.positions.clone().enumerate() {
            let first_span = spans.len();
            let pieces = (0..=position).step_by(PIECE_SIZE).map(|start| start..start + PIECE_SIZE);
            for span in query.sentences.iter().cloned().chain(pieces) {
                spans.push(
                    [rows.len(), position, table, span.start, span.end.min(position + 1)].map(|field| field as u32),
                );
            }
            rows.push([first_span, query.sentences.len(), spans.len() - first_span].map(|field| field as u32));
            for layer_queries in query.layer_queries {
                addresses.push(runtime.address(&layer_queries.get(index)?, BF16)? as i64);
            }
        }
        table += query.segment.pages.len();
    }
    let layer_entries = layers.iter().flat_map(|&(index, layer_window)| [index as u32, window(layer_window) as u32]);

    let device = &runtime.device;
    let batch = Batch::new(queries.iter().map(|query| query.segment.clone()).collect(), layer_count);
    let device_spans = Tensor::new(spans.as_flattened(), device)?;
    let device_rows = Tensor::new(rows.as_flattened(), device)?;
    let device_layers = Tensor::from_iter(layer_entries, device)?;
    let device_queries = Tensor::new(addresses, device)?;
    let head_count = attribution.get_head_count(cache)?;
    let line_count = layers.len() * head_count;
    let sums = runtime.output((line_count, spans.len()), F32)?;
    let weights = runtime.output(spans.len(), F32)?;
    // SAFETY: each span ends at its row's position, for which the batch has pages, and the outputs were sized above.
    unsafe {
        launch!(runtime, "span_log_sums", [spans.len(), layers.len(), cache.heads.count], WARP, 0;
            runtime.address(&device_spans, U32)?, runtime.address(&device_layers, U32)?, runtime.address(&device_queries, I64)?,
            runtime.address(&sums, F32)?, (head_count / cache.heads.count) as i32, cache.heads.score_scale(),
            runtime.paged(cache, 0, &batch)?);
        launch!(runtime, "square_shares", [rows.len(), line_count, 1], WARP, 0;
            runtime.address(&device_rows, U32)?, runtime.address(&sums, F32)?, spans.len() as i32);
        launch!(runtime, "sum_rows", [spans.len().div_ceil(THREADS), 1, 1], THREADS, 0;
            runtime.address(&sums, F32)?, runtime.address(&weights, F32)?, spans.len() as i32, line_count as i32);
    }
    let weights: Vec<f32> = weights.to_vec1()?;
    Ok(rows.iter().map(|&[first_span, count, _]| weights[first_span as usize..][..count as usize].to_vec()).collect())
}
