//! A step as data: what a scheduler asks for, and what the runner returns. No tensor crosses this boundary.

use std::ops::Range;
use std::sync::Arc;

use dsas_kernels::{Page, SampledToken, SamplingInput, Segment};
use dsas_method::Span;
use dsas_method::focus::AttentionFeatures;

use crate::steering::{Evidence, Probe, Steering};

/// A sequence's pages: for each block of [`PAGE_TOKENS`](crate::PAGE_TOKENS) positions, one page for each layer.
pub type BlockTable = Arc<Vec<Page>>;

pub type PrefillId = u64;

#[derive(Default)]
pub struct SchedulerOutput {
    /// Source and destination. They are copied first, in order.
    pub page_copies: Vec<(Page, Page)>,
    /// Every prefill that is under way, whether or not it is scheduled. The runner frees the state of any other.
    pub live_prefills: Vec<PrefillId>,
    pub prefills: Vec<ScheduledPrefill>,
    pub decodes: Vec<ScheduledDecode>,
}

/// What a prefill computes over all of its steps, and what the cache already holds.
#[derive(Default)]
pub struct PrefillPlan {
    /// The prompt, followed by the answer so far if the sequence was preempted.
    pub tokens: Vec<u32>,
    pub steering: Option<Arc<Steering>>,
    /// What the answer may cite.
    pub sentences: Arc<[Span]>,
    /// The first tokens, which have their keys and values in the layers below `boundary`. They end before the last
    /// token and before the question.
    pub cached_token_count: usize,
    /// The layer from which cached tokens are computed again.
    pub boundary: usize,
    /// The pages that hold the cached tokens' residual stream at the boundary.
    pub restore_pages: Vec<Page>,
    /// The pages to save that stream in, from the block where the cached tokens end.
    pub save_pages: Vec<Page>,
    /// A token's rotary position, less its position in the block table.
    pub rope_offset: isize,
    /// Cached positions that no row attends to.
    pub masked: Vec<Span>,
}

/// Positions for the rotary embedding, which reads no pages.
pub(crate) fn create_rope_segment(positions: &Range<usize>, rope_offset: isize) -> Segment<'static> {
    let start = positions.start.strict_add_signed(rope_offset);
    Segment { positions: start..start + positions.len(), pages: &[] }
}

impl PrefillPlan {
    /// The positions that any layer computes, which are the ones that need a residual stream.
    pub fn get_computed_positions(&self, layer_count: usize) -> Range<usize> {
        (if self.boundary < layer_count { 0 } else { self.cached_token_count })..self.tokens.len()
    }
}

pub struct ScheduledPrefill {
    pub id: PrefillId,
    pub plan: Arc<PrefillPlan>,
    pub block_table: BlockTable,
    /// In layer order, and no two share a layer.
    pub segments: Vec<PrefillSegment>,
    /// Set in the step after a pause, if the caller gave gates.
    pub deferred_gates: Option<Vec<f64>>,
    /// Set in the prefill's last step: one input for each token to sample from the final row.
    pub sampling_inputs: Option<Vec<SamplingInput>>,
}

/// In each of `layers`, the runner stores the keys of `stored`, runs `probes`, and then advances `advanced`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PrefillSegment {
    pub layers: Range<usize>,
    pub stored: Range<usize>,
    pub probes: Vec<Probe>,
    pub advanced: Range<usize>,
}

/// Rows that go through every layer, unsteered.
pub struct ScheduledDecode {
    /// The last token, followed by any draft.
    pub tokens: Vec<u32>,
    /// Of the first token.
    pub position: usize,
    pub block_table: BlockTable,
    pub sentences: Arc<[Span]>,
    /// One for each token.
    pub sampling_inputs: Vec<SamplingInput>,
}

impl ScheduledDecode {
    pub(crate) fn to_segment(&self) -> Segment<'_> {
        Segment { positions: self.position..self.position + self.tokens.len(), pages: &self.block_table }
    }
}

/// In the order of the [`SchedulerOutput`].
pub struct RunnerOutput {
    pub prefills: Vec<PrefillOutput>,
    pub decodes: Vec<Vec<ModelOutput>>,
}

pub enum PrefillOutput {
    InProgress,
    /// The features of a [`Deferred`](crate::SteeringMode::Deferred) prefill are complete.
    Paused(Vec<AttentionFeatures>),
    Finished {
        evidence: Evidence,
        outputs: Vec<ModelOutput>,
    },
}

/// The result of one sampling input.
#[derive(Clone, Debug, PartialEq)]
pub struct ModelOutput {
    /// `None` if a logit was not finite.
    pub token: Option<SampledToken>,
    /// The row's attribution to each sentence that may be cited.
    pub sentence_weights: Vec<f32>,
}
