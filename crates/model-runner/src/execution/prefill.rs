//! What a prefill keeps on the device between steps.

use candle_core::{Result, Tensor};
use dsas_kernels::{Gating, KvCache, PAGE_TOKENS, Page};

use super::limits::Capacity;
use super::step::PrefillPlan;
use crate::models::Decoder;
use crate::steering::ProbeState;

pub struct PrefillState {
    /// Of the plan's computed positions, which start at `first_position`.
    pub residual: Tensor,
    pub first_position: usize,
    pub probes: ProbeState,
    /// The final row's queries in the layers that citations read.
    pub final_queries: Vec<Tensor>,
}

impl PrefillState {
    pub fn new(plan: &PrefillPlan, decoder: &Decoder, cache: &KvCache, capacity: &Capacity) -> Result<Self> {
        let positions = plan.get_computed_positions(capacity.layer_count);
        let residual = decoder.embed(&plan.tokens[positions.clone()])?;
        if !plan.restore_pages.is_empty() {
            let rows = residual.narrow(0, 0, plan.cached_token_count)?;
            let pairs = pair_rows_with_pages(&rows, &plan.restore_pages, cache, capacity)?;
            decoder.backend.copy(&pairs.into_iter().map(|(rows, page)| (page, rows)).collect::<Vec<_>>())?;
        }
        let mut probes = ProbeState::default();
        if !plan.masked.is_empty() {
            probes.mask = Some(Gating::mask(&plan.masked, positions.clone(), decoder.backend.device())?);
        }
        Ok(Self { residual, first_position: positions.start, probes, final_queries: Vec::new() })
    }

    /// Must run at the boundary layer, before any row advances.
    pub fn save_residual(
        &self,
        plan: &PrefillPlan,
        decoder: &Decoder,
        cache: &KvCache,
        capacity: &Capacity,
    ) -> Result<()> {
        let first_row = plan.cached_token_count / PAGE_TOKENS * PAGE_TOKENS;
        let rows = self.residual.narrow(0, first_row, plan.tokens.len() - first_row)?;
        decoder.backend.copy(&pair_rows_with_pages(&rows, &plan.save_pages, cache, capacity)?)
    }
}

/// Pairs each piece of `rows`, which start on a block, with the part of a page that holds it.
fn pair_rows_with_pages(
    rows: &Tensor,
    pages: &[Page],
    cache: &KvCache,
    capacity: &Capacity,
) -> Result<Vec<(Tensor, Tensor)>> {
    let words = rows.flatten_all()?;
    let page_size = cache.pages.dim(1)?;
    let block_size = PAGE_TOKENS * rows.dim(1)?;
    let mut pairs = Vec::new();
    for (block, pages) in pages.chunks(capacity.residual_pages_per_block).enumerate() {
        let end = words.elem_count().min((block + 1) * block_size);
        for (start, &page) in (block * block_size..end).step_by(page_size).zip(pages) {
            let length = page_size.min(end - start);
            pairs.push((words.narrow(0, start, length)?, cache.pages.get(page as usize)?.narrow(0, 0, length)?));
        }
    }
    Ok(pairs)
}
