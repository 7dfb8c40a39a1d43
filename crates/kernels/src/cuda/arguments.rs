//! The structs that kernels take, laid out as in `kernels/*.cuh`.

use candle_core::cuda::cudarc::driver::DeviceRepr;
use candle_core::{DType, Result, Tensor};
use dsas_method::{Gated, Span};

use super::driver::{Address, CudaRuntime};
use crate::{Batch, Gating, KvCache, Segment};

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Segments {
    all: Address,
    count: i32,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Paged {
    pages: Address,
    tables: Address,
    segments: Segments,
    layer: i32,
    layers: i32,
    kv_heads: i32,
    head_size: i32,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Factors {
    table: Address,
    width: i32,
    logarithms: i32,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Attention {
    pub queries: Address,
    pub output: Address,
    pub partial: Address,
    pub factors: Factors,
    pub group: i32,
    pub window: i32,
    pub splits: i32,
    pub scale: f32,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Spans {
    paragraphs: Address,
    count: i32,
    length: i32,
    question: [i32; 2],
}

// SAFETY: plain C structs of numbers.
unsafe impl DeviceRepr for Paged {}
// SAFETY: likewise.
unsafe impl DeviceRepr for Segments {}
// SAFETY: likewise.
unsafe impl DeviceRepr for Attention {}
// SAFETY: likewise.
unsafe impl DeviceRepr for Spans {}
// SAFETY: likewise.
unsafe impl DeviceRepr for Factors {}

pub fn window(window: Option<usize>) -> i32 {
    window.and_then(|window| window.try_into().ok()).unwrap_or(i32::MAX)
}

impl CudaRuntime {
    /// The batch's segments, followed by their page tables. They are uploaded once for all layers.
    pub fn segments(&self, batch: &Batch) -> Result<Segments> {
        if batch.uploaded.get().is_none() {
            let (mut segments, mut tables) = (Vec::new(), Vec::new());
            for (first_row, Segment { positions, pages }) in batch.offsets() {
                segments.extend([first_row, positions.len(), positions.start, tables.len()].map(|field| field as u32));
                tables.extend(*pages);
            }
            let _ = batch.uploaded.set(Tensor::new([segments, tables].concat(), &self.device)?);
        }
        let all = self.address(batch.uploaded.get().expect("it was just set"), DType::U32)?;
        Ok(Segments { all, count: batch.segments.len() as i32 })
    }

    pub fn paged(&self, cache: &KvCache, layer: usize, batch: &Batch) -> Result<Paged> {
        let segments = self.segments(batch)?;
        Ok(Paged {
            pages: self.address(&cache.pages, DType::F32)?,
            tables: segments.all + (size_of::<[u32; 4]>() * batch.segments.len()) as u64,
            segments,
            layer: layer as i32,
            layers: batch.layers as i32,
            kv_heads: cache.heads.count as i32,
            head_size: cache.heads.size as i32,
        })
    }

    pub fn factors(&self, gating: Option<&Gating>) -> Result<Factors> {
        Ok(Factors {
            table: self.optional_f32(gating.map(|gating| &gating.factors))?,
            width: gating.map_or(Ok(0), |gating| gating.factors.dim(1))? as i32,
            logarithms: gating.is_some_and(|gating| gating.gated == Gated::Weight).into(),
        })
    }

    pub fn edges(&self, spans: &[Span]) -> Result<Tensor> {
        Tensor::from_iter(spans.iter().flat_map(|span| [span.start as u32, span.end as u32]), &self.device)
    }

    /// The tensor must be kept until the kernels are launched.
    pub fn spans(&self, spans: &dsas_method::Spans) -> Result<(Spans, Tensor)> {
        let edges = self.edges(&spans.paragraphs)?;
        let (count, question) =
            (spans.paragraphs.len() as i32, [spans.question.start as i32, spans.question.end as i32]);
        Ok((
            Spans { paragraphs: self.address(&edges, DType::U32)?, count, length: spans.length as i32, question },
            edges,
        ))
    }
}
