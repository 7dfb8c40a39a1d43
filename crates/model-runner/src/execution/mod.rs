//! Executes one step: the work that a scheduler has chosen, in one loop over the layers.

mod forward;
mod limits;
mod prefill;
mod runner;
mod step;

pub use limits::{Capacity, StepLimits, get_prefill_chunk_size, split_evenly};
pub use runner::Runner;
pub(crate) use step::create_rope_segment;
pub use step::{
    BlockTable, ModelOutput, PrefillId, PrefillOutput, PrefillPlan, PrefillSegment, RunnerOutput, ScheduledDecode,
    ScheduledPrefill, SchedulerOutput,
};
