//! The CUDA backend, for sm_80 and later. Weights, activations, keys and values are bf16.

mod arguments;
mod attribution;
mod driver;
mod loader;
mod tiling;

use candle_core::DType::{BF16, F32, F64, U32};
use candle_core::cuda::WrapErr;
use candle_core::{DType, Device, Result, Tensor, bail};
use dsas_method::{Factors, Gated, Span, Spans, SteeringParams};

use self::arguments::Attention;
use self::driver::{CudaRuntime, launch};
use self::tiling::Tiling;
use crate::{Attribution, Backend, Batch, Gating, Heads, KvCache, Linear, Matrix, Norm, PAGE_TOKENS, Rope};

const THREADS: usize = 256;
const WARP: usize = 32;
/// The values that a thread takes at once.
const CHUNK: usize = 8;

pub struct Cuda {
    runtime: CudaRuntime,
    wgmma: bool,
}

impl Cuda {
    pub fn is_available() -> bool {
        CudaRuntime::count() > 0
    }

    /// If `portable`, it uses only the features that every supported GPU has.
    pub fn new(ordinal: usize, head_size: usize, portable: bool) -> Result<Self> {
        if !matches!(head_size, 64 | 128) {
            bail!("the CUDA kernels take heads of size 64 or 128, not {head_size}");
        }
        let runtime = CudaRuntime::open(ordinal, portable)?;
        Ok(Self { wgmma: runtime.capability == (9, 0), runtime })
    }
}

impl Backend for Cuda {
    fn name(&self) -> String {
        let context = self.runtime.stream.context();
        let instruction = if self.wgmma { "wgmma" } else { "mma.sync" };
        format!("cuda:{} ({}, {instruction})", context.ordinal(), context.name().unwrap_or_default())
    }

    fn device(&self) -> &Device {
        &self.runtime.device
    }

    fn dtype(&self) -> DType {
        BF16
    }

    fn free_memory(&self) -> Result<Option<u64>> {
        Ok(Some(self.runtime.stream.context().mem_get_info().w()?.0 as u64))
    }

    fn pack(&self, parts: &[Matrix], gated: bool, bias: Option<&Tensor>) -> Result<Linear> {
        let (_, inputs) = parts[0].shape()?;
        if !inputs.is_multiple_of(CHUNK) {
            bail!("the CUDA kernels take only widths that are multiples of {CHUNK}, not {inputs}");
        }
        Linear::stacked(parts, gated, bias, |weight| weight.to_dtype(BF16)?.to_device(self.device()))
    }

    fn embed(&self, table: &Linear, tokens: &[u32]) -> Result<Tensor> {
        table.check_tokens(tokens)?;
        let runtime = &self.runtime;
        let (ids, rows) = (Tensor::new(tokens, self.device())?, runtime.output((tokens.len(), table.inputs), F32)?);
        // SAFETY: every token has a row in the table.
        unsafe {
            launch!(runtime, "embed", [tokens.len(), 1, 1], THREADS, 0;
                runtime.address(&table.weight, BF16)?, runtime.address(&ids, U32)?, runtime.address(&rows, F32)?, table.inputs as i32);
        }
        Ok(rows)
    }

    fn rms_norm(&self, residual: &Tensor, norm: &Norm) -> Result<Tensor> {
        let (runtime, (rows, width)) = (&self.runtime, residual.dims2()?);
        assert!(norm.weight.elem_count() == width && width.is_multiple_of(CHUNK));
        let normed = runtime.output((rows, width), BF16)?;
        // SAFETY: all three tensors have this width.
        unsafe {
            launch!(runtime, "rms_norm", [rows, 1, 1], 2 * THREADS, 0; runtime.address(residual, F32)?,
                runtime.address(&norm.weight, F32)?, runtime.address(&normed, BF16)?, width as i32, norm.epsilon);
        }
        Ok(normed)
    }

    fn project(&self, x: &Tensor, linear: &Linear) -> Result<Tensor> {
        let (runtime, rows) = (&self.runtime, x.dim(0)?);
        let product = runtime.output((rows, linear.weight.dim(0)?), BF16)?;
        runtime.multiply(x, linear, &product)?;
        if linear.bias.is_none() && !linear.gated {
            return Ok(product);
        }
        assert!(linear.outputs.is_multiple_of(CHUNK), "it feeds a layer, whose inputs `pack` checked");
        let y = if linear.gated { runtime.output((rows, linear.outputs), BF16)? } else { product.clone() };
        // SAFETY: the product and the bias are as wide as the kernel takes them to be.
        unsafe {
            launch!(runtime, "finish_projection", [rows, linear.outputs.div_ceil(CHUNK * THREADS), 1], THREADS, 0;
                runtime.address(&product, BF16)?, runtime.optional_f32(linear.bias.as_ref())?, runtime.address(&y, BF16)?,
                linear.outputs as i32, i32::from(linear.gated));
        }
        Ok(y)
    }

    fn project_add(&self, x: &Tensor, linear: &Linear, sum: &Tensor) -> Result<()> {
        let runtime = &self.runtime;
        runtime.multiply(x, linear, sum)?;
        if let Some(bias) = &linear.bias {
            // SAFETY: `multiply` checked the sum's shape.
            unsafe {
                launch!(runtime, "add_bias", [x.dim(0)?, 1, 1], THREADS, 0;
                    runtime.address(sum, F32)?, runtime.address(bias, F32)?, linear.outputs as i32);
            }
        }
        Ok(())
    }

    fn apply_rope(
        &self,
        x: &Tensor,
        heads: Heads,
        norm: Option<&Norm>,
        rope: Option<&Rope>,
        batch: &Batch,
    ) -> Result<()> {
        let (runtime, (rows, width)) = (&self.runtime, x.dims2()?);
        assert!(heads.width() <= width && heads.size <= 128);
        // SAFETY: the heads lie inside each row, and the batch describes every row.
        unsafe {
            launch!(runtime, "apply_rope", [rows, heads.width().div_ceil(2 * CHUNK * THREADS), 1], THREADS, 0;
                runtime.address(x, BF16)?, runtime.segments(batch)?, width as i32, heads.count as i32, heads.size as i32,
                runtime.optional_f32(norm.map(|norm| &norm.weight))?, norm.map_or(0.0, |norm| norm.epsilon),
                runtime.optional_f32(rope.map(|rope| &rope.frequencies))?, rope.map_or(1.0, |rope| rope.scale));
        }
        Ok(())
    }

    fn page_words(&self, heads: Heads) -> usize {
        PAGE_TOKENS * heads.width()
    }

    fn store(&self, keys_values: &Tensor, cache: &KvCache, layer: usize, batch: &Batch) -> Result<()> {
        let runtime = &self.runtime;
        // SAFETY: the batch has a page for each row.
        unsafe {
            launch!(runtime, "store", [keys_values.dim(0)?, 1, 1], THREADS, 0;
                runtime.address(keys_values, BF16)?, runtime.paged(cache, layer, batch)?);
        }
        Ok(())
    }

    fn attend(
        &self,
        queries: &Tensor,
        cache: &KvCache,
        layer: usize,
        batch: &Batch,
        window: Option<usize>,
        gating: Option<&Gating>,
    ) -> Result<Tensor> {
        let (runtime, Heads { count, size }, segments) = (&self.runtime, cache.heads, &batch.segments);
        let group = queries.dim(1)? / cache.heads.width();
        let lines = group * segments.iter().map(|segment| segment.positions.len()).max().unwrap_or(1);
        let tiling = Tiling::choose(lines, size, self.wgmma);
        let tiles = lines.div_ceil(tiling.lines);
        let longest = segments.iter().map(|segment| segment.positions.end).max().unwrap_or(1);
        let keys = longest.min(window.unwrap_or(longest));
        let splits = tiling.splits(count * tiles * segments.len(), keys, runtime.multiprocessors);

        let (output, heads) = (runtime.output(queries.shape(), BF16)?, queries.elem_count() / size);
        let partial = (splits > 1).then(|| runtime.output((heads, splits, size + 2), F32)).transpose()?;
        let job = Attention {
            queries: runtime.address(queries, BF16)?,
            output: runtime.address(&output, BF16)?,
            partial: runtime.optional_f32(partial.as_ref())?,
            factors: runtime.factors(gating)?,
            group: group as i32,
            window: arguments::window(window),
            splits: splits as i32,
            scale: cache.heads.score_scale() * std::f32::consts::LOG2_E,
        };
        // SAFETY: the batch has a page for every position up to its rows', and the outputs were sized above.
        unsafe {
            launch!(runtime, tiling.kernel, [count, tiles, segments.len() * splits], tiling.threads, tiling.shared_bytes;
                job, runtime.paged(cache, layer, batch)?);
            if splits > 1 {
                launch!(runtime, "merge_splits", [heads, 1, 1], size, 0; job);
            }
        }
        Ok(output)
    }

    fn gate(
        &self,
        queries: &Tensor,
        cache: &KvCache,
        layer: usize,
        question_batch: &Batch,
        spans: &Spans,
        params: &SteeringParams,
    ) -> Result<Gating> {
        assert!(spans.is_valid() && queries.dim(0)? == spans.question.len() + 1);
        let (runtime, heads, (device_spans, _edges)) = (&self.runtime, cache.heads, self.runtime.spans(spans)?);
        let (count, columns, width) = (spans.paragraphs.len(), spans.question.start, Gating::table_width(spans));
        let scratch = [runtime.output(heads.width(), F32)?, runtime.output(columns, F32)?, runtime.output(1, F64)?];
        let gating = Gating {
            figures: runtime.output((2, count), F64)?,
            factors: runtime.output((Factors::LINES, width), F32)?,
            gated: Gated::Score,
        };
        let (pooled, sums, mean) = (
            runtime.address(&scratch[0], F32)?,
            runtime.address(&scratch[1], F32)?,
            runtime.address(&scratch[2], F64)?,
        );
        let figures = runtime.address(&gating.figures, F64)?;
        // SAFETY: valid spans lie before the question, and each kernel's output was sized above.
        unsafe {
            launch!(runtime, "pool_queries", [heads.count, 1, 1], heads.size, 0; runtime.address(queries, BF16)?, pooled,
                spans.question.len() as i32, (queries.dim(1)? / heads.width()) as i32, heads.score_scale());
            launch!(runtime, "column_sums", [columns.div_ceil(THREADS / WARP), 1, 1], THREADS, 0;
                pooled, sums, columns as i32, runtime.paged(cache, layer, question_batch)?);
            launch!(runtime, "flows", [count, 1, 1], WARP, 0; sums, figures, device_spans, params.top_k.min(columns) as i32);
            launch!(runtime, "gates", [1, 1, 1], THREADS, 0; figures, mean, device_spans, params.alpha, params.beta);
            launch!(runtime, "factors", [width.div_ceil(THREADS), 1, 1], THREADS, 0; figures, mean,
                runtime.address(&gating.factors, F32)?, width as i32, device_spans, i32::from(params.cgw), i32::from(params.ras));
        }
        Ok(gating)
    }

    fn compute_attention_probabilities(
        &self,
        queries: &Tensor,
        cache: &KvCache,
        layer: usize,
        batch: &Batch,
        window: Option<usize>,
        gating: Option<&Gating>,
    ) -> Result<Tensor> {
        let (runtime, (rows, width)) = (&self.runtime, queries.dims2()?);
        let (heads, columns) = (width / cache.heads.size, batch.segments[0].positions.end);
        let scores = runtime.output((rows, heads, columns), F32)?;
        // Each share of the rows reads the keys again, so there are just enough to fill the GPU.
        let (threads, blocks) = (4 * WARP, columns.div_ceil(4 * WARP));
        let shares = (4 * runtime.multiprocessors).div_ceil(blocks * cache.heads.count).min(rows);
        // SAFETY: the batch has a page for every column, and the output was sized above.
        unsafe {
            launch!(runtime, "score_rows", [blocks, cache.heads.count, shares], threads, 0;
                runtime.address(queries, BF16)?, runtime.address(&scores, F32)?, columns as i32, (heads / cache.heads.count) as i32,
                arguments::window(window), cache.heads.score_scale(), runtime.factors(gating)?, runtime.paged(cache, layer, batch)?);
            launch!(runtime, "softmax_lines", [rows * heads, 1, 1], THREADS, 0; runtime.address(&scores, F32)?, columns as i32);
        }
        let weights = runtime.output((heads, columns), F32)?;
        // SAFETY: `weights` is the size of one row of `scores`.
        unsafe {
            launch!(runtime, "sum_rows", [(heads * columns).div_ceil(THREADS), 1, 1], THREADS, 0;
                runtime.address(&scores, F32)?, runtime.address(&weights, F32)?, (heads * columns) as i32, rows as i32);
        }
        Ok(weights)
    }

    fn attribute(&self, cache: &KvCache, attribution: &Attribution) -> Result<Vec<Vec<f32>>> {
        attribution::attribute(&self.runtime, cache, attribution)
    }

    fn copy(&self, pairs: &[(Tensor, Tensor)]) -> Result<()> {
        if pairs.is_empty() {
            return Ok(());
        }
        let runtime = &self.runtime;
        let piece = |(from, to): &(Tensor, Tensor)| {
            assert_eq!(from.dims(), to.dims());
            Ok([runtime.address(from, F32)? as i64, runtime.address(to, F32)? as i64, from.elem_count() as i64])
        };
        let pieces = Tensor::new(pairs.iter().map(piece).collect::<Result<Vec<_>>>()?.concat(), self.device())?;
        // SAFETY: both sides of each piece have its length.
        unsafe {
            launch!(runtime, "copy_pieces", [pairs.len(), 16, 1], THREADS, 0; runtime.address(&pieces, DType::I64)?);
        }
        Ok(())
    }

    fn pool(&self, weights: &Tensor, spans: &[Span], top_k: usize) -> Result<Tensor> {
        let (runtime, (lines, columns)) = (&self.runtime, weights.dims2()?);
        assert!(spans.iter().all(|span| span.start <= span.end && span.end <= columns));
        let (edges, pooled) = (runtime.edges(spans)?, runtime.output((lines, spans.len()), F32)?);
        // SAFETY: the spans lie inside the columns, and the output was sized above.
        unsafe {
            launch!(runtime, "pool", [spans.len(), lines, 1], WARP, 0; runtime.address(weights, F32)?, runtime.address(&pooled, F32)?,
                columns as i32, runtime.address(&edges, DType::U32)?, top_k.min(columns) as i32);
        }
        Ok(pooled)
    }
}
