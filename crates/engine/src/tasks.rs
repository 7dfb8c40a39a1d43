//! A prefill as a queue of short tasks, from which each step takes what its budget allows.
//!
//! A prompt goes layer by layer, because under RAS a paragraph's rows depend on the question's rows in the same
//! layer. In each layer every row's keys are stored, then the probes run, then the rows advance.

use std::collections::VecDeque;
use std::ops::Range;

use dsas_model_runner::{PrefillPlan, PrefillSegment, Probe, SteeringMode, split_evenly};

/// Costs are in eighths of one token's pass through one layer.
pub const LAYER_COST: usize = 8;
const STORE_COST: usize = 1;
/// A paragraph's probe computes the queries of up to 64 rows.
const PARAGRAPH_PROBE_COST: usize = 64 * STORE_COST;

enum Operation {
    Store(Range<usize>),
    Probe(Probe),
    Advance(Range<usize>),
}

struct PrefillTask {
    layer: usize,
    operation: Operation,
    /// Whether a step may end before it.
    is_preemptible: bool,
    /// Whether a step must end after it.
    pauses: bool,
}

impl PrefillTask {
    fn get_cost(&self) -> usize {
        match &self.operation {
            Operation::Store(positions) => positions.len() * STORE_COST,
            Operation::Probe(Probe::Paragraph(_)) => PARAGRAPH_PROBE_COST,
            Operation::Probe(_) => 0,
            Operation::Advance(positions) => positions.len() * (LAYER_COST - STORE_COST),
        }
    }
}

pub struct TaskQueue {
    tasks: VecDeque<PrefillTask>,
    pub remaining_cost: usize,
}

impl TaskQueue {
    pub fn new(plan: &PrefillPlan, layer_count: usize, chunk_size: usize) -> Self {
        let length = plan.tokens.len();
        let steering = plan.steering.as_deref();
        let mode = steering.map_or(SteeringMode::Plain, |steering| steering.mode);
        let mut tasks = VecDeque::new();
        'layers: for layer in 0..layer_count {
            let positions = (if layer < plan.boundary { plan.cached_token_count } else { 0 })..length;
            // Of the last layer's output, only the final row is read.
            let advanced = if layer + 1 == layer_count { length - 1..length } else { positions.clone() };
            let probes = steering.into_iter().flat_map(|steering| steering.list_probes(layer, layer_count));
            let operations = (split_evenly(positions.clone(), chunk_size).map(Operation::Store))
                .chain(probes.map(Operation::Probe))
                .chain(split_evenly(advanced, chunk_size).map(Operation::Advance));
            for (index, operation) in operations.enumerate() {
                let completes_features = matches!(operation, Operation::Probe(Probe::Features))
                    && steering.is_some_and(|steering| steering.get_feature_layers(layer_count).end == layer + 1);
                // A layer of one chunk stays whole, so that prompts in a group stay in the same layer.
                let is_preemptible = match operation {
                    Operation::Probe(probe) => matches!(probe, Probe::Paragraph(_)),
                    _ => index == 0 || positions.len() > chunk_size,
                };
                let pauses = completes_features && matches!(mode, SteeringMode::Deferred(_));
                tasks.push_back(PrefillTask { layer, operation, is_preemptible, pauses });
                if completes_features && mode == SteeringMode::FeaturesOnly {
                    break 'layers;
                }
            }
        }
        Self { remaining_cost: tasks.iter().map(PrefillTask::get_cost).sum(), tasks }
    }

    pub fn is_empty(&self) -> bool {
        self.tasks.is_empty()
    }

    /// Takes tasks until their cost reaches `budget`, which must be above 0, or until a pause.
    pub fn take_segments(&mut self, budget: usize) -> Vec<PrefillSegment> {
        let mut segments: Vec<PrefillSegment> = Vec::new();
        let target_cost = self.remaining_cost.checked_sub(budget);
        while let Some(task) =
            self.tasks.pop_front_if(|task| !task.is_preemptible || Some(self.remaining_cost) > target_cost)
        {
            self.remaining_cost -= task.get_cost();
            if segments.last().is_none_or(|segment| segment.layers.start != task.layer) {
                segments.push(PrefillSegment { layers: task.layer..task.layer + 1, ..PrefillSegment::default() });
            }
            let segment = segments.last_mut().expect("it was just pushed");
            match task.operation {
                Operation::Store(positions) => extend_range(&mut segment.stored, positions),
                Operation::Probe(probe) => segment.probes.push(probe),
                Operation::Advance(positions) => extend_range(&mut segment.advanced, positions),
            }
            if task.pauses {
                break;
            }
        }
        // Consecutive layers with the same work become one segment.
        segments.dedup_by(|next, segment| {
            let is_same =
                (&next.stored, &next.probes, &next.advanced) == (&segment.stored, &segment.probes, &segment.advanced);
            if is_same {
                segment.layers.end = next.layers.end;
            }
            is_same
        });
        segments
    }
}

fn extend_range(range: &mut Range<usize>, next: Range<usize>) {
    *range = (if range.start == range.end { next.start } else { range.start })..next.end;
}
