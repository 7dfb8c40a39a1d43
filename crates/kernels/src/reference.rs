//! The reference backend: every operation spelt out in candle, in f32, with the whole score matrix in memory.

use candle_core::{DType, Device, Result, Tensor};
use candle_nn::ops::{rms_norm_slow, softmax};
use dsas_method::{Factors, Gated, Spans, SteeringParams};

use crate::{Attribution, Backend, Batch, Gating, Heads, KvCache, Linear, Matrix, Norm, PAGE_TOKENS, Rope, Segment};

pub struct ReferenceBackend {
    /// Weights, keys and values are rounded to this type, as a fast backend stores them.
    pub dtype: DType,
}

impl ReferenceBackend {
    fn round(&self, tensor: &Tensor) -> Result<Tensor> {
        tensor.to_dtype(self.dtype)?.to_dtype(DType::F32)
    }
}

/// A segment's keys (`part` 0) or values (1), as `[query heads, positions, size]`.
fn gather(
    cache: &KvCache,
    layer: usize,
    batch: &Batch,
    segment: &Segment,
    part: usize,
    heads: usize,
) -> Result<Tensor> {
    let Heads { count, size } = cache.heads;
    let length = segment.positions.end;
    let pages = (0..length.div_ceil(PAGE_TOKENS)).map(|block| batch.page(segment, block, layer) as u32);
    let sources = (0..heads).map(|head| (part * count + head * count / heads) as u32);
    let rows = cache.pages.index_select(&Tensor::from_iter(pages, &Device::Cpu)?, 0)?.reshape(((), 2 * count, size))?;
    rows.index_select(&Tensor::from_iter(sources, &Device::Cpu)?, 1)?
        .narrow(0, 0, length)?
        .transpose(0, 1)?
        .contiguous()
}

/// Each segment's scaled scores, `[heads, rows, positions]`.
fn scores(queries: &Tensor, cache: &KvCache, layer: usize, batch: &Batch) -> Result<Vec<Tensor>> {
    let of = |(first, segment): (usize, &Segment)| {
        let rows = segment.positions.len();
        let queries = queries.narrow(0, first, rows)?.reshape((rows, (), cache.heads.size))?.transpose(0, 1)?;
        let keys = gather(cache, layer, batch, segment, 0, queries.dim(0)?)?;
        queries.contiguous()?.matmul(&keys.t()?)? * f64::from(cache.heads.score_scale())
    };
    batch.offsets().map(of).collect()
}

fn matrix(segment: &Segment, value: impl Fn(usize, usize) -> f32) -> Result<Tensor> {
    let (rows, value) = (segment.positions.clone(), &value);
    let values = rows.clone().flat_map(|row| (0..rows.end).map(move |column| value(row, column)));
    Tensor::from_iter(values, &Device::Cpu)?.reshape((rows.len(), rows.end))
}

fn weights(scores: &Tensor, segment: &Segment, window: Option<usize>, gating: Option<&Gating>) -> Result<Tensor> {
    let mut scores = scores.clone();
    if let Some(gating) = gating {
        let table = gating.factors.flatten_all()?.to_vec1()?;
        let steered = |score: f32| {
            let mut rows = vec![vec![score; segment.positions.end]; segment.positions.len()];
            for (row, position) in rows.iter_mut().zip(segment.positions.clone()) {
                Factors::new(&table, gating.gated).steer_row(row, position);
            }
            Tensor::new(rows, &Device::Cpu)
        };
        scores = match gating.gated {
            Gated::Score => scores.broadcast_mul(&steered(1.0)?)?,
            Gated::Weight => scores.broadcast_add(&steered(0.0)?)?,
        };
    }
    let visible = |row, column| column <= row && row - column < window.unwrap_or(usize::MAX);
    let mask = matrix(segment, |row, column| if visible(row, column) { 0.0 } else { f32::NEG_INFINITY })?;
    softmax(&scores.broadcast_add(&mask)?, 2)
}

impl Backend for ReferenceBackend {
    fn name(&self) -> String {
        "cpu (reference)".into()
    }

    fn device(&self) -> &Device {
        &Device::Cpu
    }

    fn dtype(&self) -> DType {
        self.dtype
    }

    fn pack(&self, parts: &[Matrix], gated: bool, bias: Option<&Tensor>) -> Result<Linear> {
        Linear::stacked(parts, gated, bias, |weight| self.round(weight))
    }

    fn embed(&self, table: &Linear, tokens: &[u32]) -> Result<Tensor> {
        table.weight.index_select(&Tensor::new(tokens, &Device::Cpu)?, 0)
    }

    fn rms_norm(&self, residual: &Tensor, norm: &Norm) -> Result<Tensor> {
        rms_norm_slow(residual, &norm.weight, norm.epsilon)
    }

    fn project(&self, x: &Tensor, linear: &Linear) -> Result<Tensor> {
        let mut y = x.matmul(&linear.weight.t()?)?;
        if let Some(bias) = &linear.bias {
            y = y.broadcast_add(bias)?;
        }
        let half = |index: usize| y.narrow(1, index * linear.outputs, linear.outputs);
        if linear.gated { half(0)?.silu()? * half(1)? } else { Ok(y) }
    }

    fn project_add(&self, x: &Tensor, linear: &Linear, sum: &Tensor) -> Result<()> {
        sum.slice_set(&(self.project(x, linear)? + sum)?, 0, 0)
    }

    fn apply_rope(
        &self,
        x: &Tensor,
        heads: Heads,
        norm: Option<&Norm>,
        rope: Option<&Rope>,
        batch: &Batch,
    ) -> Result<()> {
        let mut y = x.narrow(1, 0, heads.width())?.force_contiguous()?.reshape(((), heads.count, heads.size))?;
        if let Some(norm) = norm {
            y = self.rms_norm(&y, norm)?;
        }
        if let Some(rope) = rope {
            let positions = Tensor::from_iter(batch.rows().map(|(_, position)| position as f32), &Device::Cpu)?;
            let angles = positions.reshape(((), 1, 1))?.broadcast_mul(&rope.frequencies)?;
            let (cos, sin, halves) = (angles.cos()?, angles.sin()?, y.chunk(2, 2)?);
            let first = (halves[0].broadcast_mul(&cos)? - halves[1].broadcast_mul(&sin)?)?;
            let second = (halves[1].broadcast_mul(&cos)? + halves[0].broadcast_mul(&sin)?)?;
            y = (Tensor::cat(&[first, second], 2)? * f64::from(rope.scale))?;
        }
        x.slice_set(&y.flatten_from(1)?.contiguous()?, 1, 0)
    }

    fn page_words(&self, heads: Heads) -> usize {
        PAGE_TOKENS * 2 * heads.width()
    }

    fn store(&self, keys_values: &Tensor, cache: &KvCache, layer: usize, batch: &Batch) -> Result<()> {
        let rows = self.round(keys_values)?;
        let slots = cache.pages.reshape(((), rows.dim(1)?))?;
        batch.rows().enumerate().try_for_each(|(row, (segment, position))| {
            let slot = batch.page(segment, position / PAGE_TOKENS, layer) * PAGE_TOKENS + position % PAGE_TOKENS;
            slots.slice_set(&rows.narrow(0, row, 1)?, 0, slot)
        })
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
        let mut outputs = Vec::new();
        for (scores, segment) in scores(queries, cache, layer, batch)?.into_iter().zip(&batch.segments) {
            let values = gather(cache, layer, batch, segment, 1, scores.dim(0)?)?;
            outputs.push(weights(&scores, segment, window, gating)?.matmul(&values)?.transpose(0, 1)?.flatten_from(1)?);
        }
        Tensor::cat(&outputs, 0)?.contiguous()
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
        let scores = scores(queries, cache, layer, question_batch)?;
        let columns = |segment: usize| scores[segment].sum((0, 1))?.narrow(0, 0, spans.question.start);
        let sums = (columns(0)? + columns(1)? * spans.question.len() as f64)?;
        Gating::from_column_sums(&sums.to_vec1()?, spans, params, &Device::Cpu)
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
        weights(&scores(queries, cache, layer, batch)?[0], &batch.segments[0], window, gating)?.sum(1)
    }

    fn attribute(&self, cache: &KvCache, attribution: &Attribution) -> Result<Vec<Vec<f32>>> {
        let mut rows = Vec::new();
        for query in attribution.queries {
            for (row, position) in query.segment.positions.clone().enumerate() {
                let segment = Segment { positions: position..position + 1, pages: query.segment.pages };
                let batch = Batch::new(vec![segment], attribution.layer_count);
                let mut shares = Vec::new();
                for (&(layer, window), queries) in attribution.layers.iter().zip(query.layer_queries) {
                    let queries = queries.narrow(0, row, 1)?;
                    let probabilities =
                        self.compute_attention_probabilities(&queries, cache, layer, &batch, window, None)?;
                    shares.push(self.pool(&probabilities, query.sentences, usize::MAX)?);
                }
                rows.push(Tensor::cat(&shares, 0)?.sqr()?.mean(0)?.to_vec1()?);
            }
        }
        Ok(rows)
    }
}
