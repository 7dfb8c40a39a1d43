//! Decides what each step computes: every running sequence's next token, and a budget of prefill work.

#[cfg(test)]
mod simulation;
mod update;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use dsas_model_runner::{
    Capacity, MAX_RUNNING, PrefillId, PrefillPlan, RunnerOutput, ScheduledDecode, ScheduledPrefill, SchedulerOutput,
    StepLimits,
};
use rayon::prelude::*;

use crate::cache::KvCacheManager;
use crate::failure::Failure;
use crate::metrics::EngineMetrics;
use crate::sequence::Sequence;
use crate::tasks::{LAYER_COST, TaskQueue};
use crate::worker::{Load, StepScheduler};

/// The maximum `cost` excludes a requeued sequence from short-prompt priority.
const REQUEUED_COST: usize = usize::MAX / 4;

struct Waiting {
    sequence: Sequence,
    /// In tokens times layers, as estimated on arrival.
    cost: usize,
}

struct Prefill {
    id: PrefillId,
    /// The id of the first prefill that was admitted with it. A group shares its steps.
    group: PrefillId,
    sequence: Sequence,
    plan: Arc<PrefillPlan>,
    tasks: TaskQueue,
    /// The positions that have a residual stream.
    row_count: usize,
    /// The cost of its tasks in the current step.
    step_cost: usize,
    deferred_gates: Option<Vec<f64>>,
    /// Whether it continued unsteered after a pause.
    is_unsteered: bool,
}

pub struct Scheduler {
    pub cache: KvCacheManager,
    pub metrics: EngineMetrics,
    capacity: Capacity,
    limits: StepLimits,
    allows_drafts: bool,
    waiting: VecDeque<Waiting>,
    /// The first group came in arrival order. Each later one overtook the queue by being much shorter.
    prefills: Vec<Prefill>,
    running: Vec<Sequence>,
    /// For each decode of the current step, its index in `running`.
    decode_indexes: Vec<usize>,
    /// The oldest group and the newest take turns.
    serves_newest: bool,
    /// Whether the last step was an isolated prefill's.
    was_isolated: bool,
    next_id: PrefillId,
}

impl Scheduler {
    pub fn new(capacity: Capacity, limits: StepLimits, allows_drafts: bool) -> Self {
        Self {
            cache: KvCacheManager::new(capacity),
            metrics: EngineMetrics::new(),
            capacity,
            limits,
            allows_drafts,
            waiting: VecDeque::new(),
            prefills: Vec::new(),
            running: Vec::new(),
            decode_indexes: Vec::new(),
            serves_newest: false,
            was_isolated: false,
            next_id: 0,
        }
    }
}

impl StepScheduler for Scheduler {
    type Request = Sequence;

    fn enqueue(&mut self, sequence: Sequence) {
        self.waiting.push_back(Waiting { cost: self.cache.estimate_cost(&sequence), sequence });
    }

    fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.prefills.is_empty() && self.running.is_empty()
    }

    fn get_load(&self) -> Load {
        Load::new(self.waiting.len(), self.prefills.len() + self.running.len(), &self.cache.pool)
    }

    #[tracing::instrument(level = "debug", skip_all)]
    fn schedule(&mut self) -> SchedulerOutput {
        self.remove_inactive();
        let list_ids = |prefills: &[Prefill]| prefills.iter().map(|prefill| prefill.id).collect();
        if let Some(decode) = self.schedule_isolated_decode() {
            return SchedulerOutput {
                decodes: vec![decode],
                live_prefills: list_ids(&self.prefills),
                ..SchedulerOutput::default()
            };
        }
        // An isolated prefill alternates with steps that only decode.
        let is_decode_turn = std::mem::take(&mut self.was_isolated) && !self.running.is_empty();
        let group = if is_decode_turn { None } else { self.select_group() };
        self.was_isolated =
            self.prefills.iter().any(|prefill| Some(prefill.group) == group && prefill.sequence.is_isolated);
        self.decode_indexes.clear();
        let decodes = if self.was_isolated { Vec::new() } else { self.schedule_decodes() };
        SchedulerOutput {
            prefills: group
                .map_or_else(Vec::new, |group| self.schedule_prefills(group, self.get_token_budget(&decodes))),
            decodes,
            page_copies: std::mem::take(&mut self.cache.page_copies),
            live_prefills: list_ids(&self.prefills),
        }
    }

    #[tracing::instrument(level = "debug", skip_all)]
    fn update(&mut self, step: &SchedulerOutput, result: Result<RunnerOutput, Failure>, elapsed: Duration) {
        self.metrics.observe_step(step, elapsed);
        match result {
            Ok(output) => self.apply_output(step, output, elapsed),
            Err(failure) => self.recover_from_failure(step, failure),
        }
    }
}

impl Scheduler {
    /// Removes every sequence that has finished, failed or been cancelled.
    fn remove_inactive(&mut self) {
        self.waiting.retain(|waiting| waiting.sequence.is_active());
        for mut prefill in self.prefills.extract_if(.., |prefill| !prefill.sequence.is_active()) {
            self.cache.release_sequence(&mut prefill.sequence);
            self.cache.release_plan(&prefill.plan);
        }
        for mut sequence in self.running.extract_if(.., |sequence| !sequence.is_active()) {
            // The chat's next turn will start with this answer.
            if !sequence.request.events.has_failed() {
                self.cache.publish(&sequence, sequence.tokens.len() - 1, None);
            }
            self.cache.release_sequence(&mut sequence);
        }
    }

    /// A group is admitted only on the newest's turn, so that it runs in the step that makes its page copies.
    fn select_group(&mut self) -> Option<PrefillId> {
        self.serves_newest = !self.serves_newest || self.prefills.is_empty();
        if self.serves_newest {
            self.admit_group();
        }
        (if self.serves_newest { self.prefills.last() } else { self.prefills.first() }).map(|prefill| prefill.group)
    }

    fn admit_group(&mut self) {
        let Capacity { layer_count, max_model_len, .. } = self.capacity;
        let groups = self.prefills.chunk_by(|a, b| a.group == b.group);
        let least_cost =
            groups.map(|group| group.iter().map(|prefill| prefill.tasks.remaining_cost / LAYER_COST).sum()).min();
        // Overtaking takes under half the cost, so a chain of groups ends and the queue's head gets its turn.
        let mut cost_limit = least_cost.map(|cost: usize| cost.div_ceil(2));
        // The memory budget has room for the residual streams of two full contexts.
        let mut max_row_count =
            2 * max_model_len - self.prefills.iter().map(|prefill| prefill.row_count).sum::<usize>();
        let mut group_row_limit = self.limits.max_group_rows;
        let mut sequence_count =
            self.running.len() + self.prefills.iter().map(|prefill| prefill.sequence.choices.len()).sum::<usize>();
        let group = self.next_id;
        while let Some(index) =
            self.waiting.iter().position(|waiting| cost_limit.is_none_or(|limit| waiting.cost < limit))
        {
            let sequence = &mut self.waiting[index].sequence;
            // A request with more choices than the cap runs alone, and decodes that many at a time.
            let exceeds_cap = sequence_count > 0 && sequence_count + sequence.choices.len() > MAX_RUNNING;
            if exceeds_cap || sequence.is_isolated && self.next_id != group {
                return;
            }
            // Each running sequence may need a block in this step.
            let Some(plan) = self.cache.allocate_prefill(sequence, self.running.len() * layer_count, max_row_count)
            else {
                return;
            };
            let Waiting { sequence, cost } = self.waiting.remove(index).expect("the index was just used");
            sequence_count += sequence.choices.len();
            cost_limit = cost_limit.map(|limit| limit - cost);
            let prefill = self.start_prefill(sequence, plan, group);
            group_row_limit =
                if prefill.sequence.is_isolated { 0 } else { group_row_limit.saturating_sub(prefill.row_count) };
            max_row_count = group_row_limit.min(max_row_count - prefill.row_count);
            self.prefills.push(prefill);
            if max_row_count == 0 {
                return;
            }
        }
    }

    fn start_prefill(&mut self, mut sequence: Sequence, plan: PrefillPlan, group: PrefillId) -> Prefill {
        if let Some(pending) = &mut sequence.pending {
            pending.admission.get_or_insert((Instant::now(), plan.cached_token_count));
        }
        self.next_id += 1;
        Prefill {
            id: self.next_id - 1,
            group,
            sequence,
            tasks: TaskQueue::new(&plan, self.capacity.layer_count, self.limits.prefill_chunk_size),
            row_count: plan.get_computed_positions(self.capacity.layer_count).len(),
            plan: Arc::new(plan),
            step_cost: 0,
            deferred_gates: None,
            is_unsteered: false,
        }
    }

    /// Retries one decode of a batch that failed. Its pages were allocated for that step.
    fn schedule_isolated_decode(&mut self) -> Option<ScheduledDecode> {
        let index = self.running.iter_mut().position(|sequence| std::mem::take(&mut sequence.is_isolated))?;
        self.decode_indexes = vec![index];
        self.running[index].schedule_decode(&[])
    }

    fn schedule_decodes(&mut self) -> Vec<ScheduledDecode> {
        let max_draft_length = (self.limits.max_speculative_tokens / self.running.len().max(1)).saturating_sub(1);
        let mut drafts = Vec::new();
        while let Some(sequence) = self.running.iter_mut().take(MAX_RUNNING).nth(drafts.len()) {
            // A draft is not worth a preemption.
            let has_spare_pages = self.cache.pool.count_available() >= 2 * self.capacity.layer_count;
            let draft =
                sequence.propose_draft(if self.allows_drafts && has_spare_pages { max_draft_length } else { 0 });
            if self.cache.allocate_decode(sequence, draft.len()) {
                drafts.push(draft);
            } else if self.prefills.is_empty() {
                let newest = self.running.pop().expect("a running sequence asked for pages");
                self.metrics.preemptions.inc();
                self.requeue(newest);
            } else {
                // A prefill has all its pages, so it will end. Waiting for that wastes less than undoing it.
                break;
            }
        }
        // In parallel, because a grammar's mask can take a millisecond.
        let decodes = self.running.par_iter_mut().zip(&drafts).map(|(sequence, draft)| sequence.schedule_decode(draft));
        let decodes = decodes.collect::<Vec<_>>().into_iter().enumerate();
        let (indexes, decodes) = decodes.filter_map(|(index, decode)| Some((index, decode?))).unzip();
        self.decode_indexes = indexes;
        decodes
    }

    /// Frees a sequence's pages. It goes first in the queue, to be computed again.
    fn requeue(&mut self, mut sequence: Sequence) {
        self.cache.release_sequence(&mut sequence);
        self.waiting.push_front(Waiting { sequence, cost: REQUEUED_COST });
    }

    /// In tokens times layers. Few rows take as long as reading the weights does.
    fn estimate_decode_cost(&self, decodes: &[ScheduledDecode]) -> usize {
        let row_count: usize = decodes.iter().map(|decode| decode.tokens.len()).sum();
        if row_count == 0 { 0 } else { row_count.max(self.limits.max_speculative_tokens) * self.capacity.layer_count }
    }

    /// A large batch decodes slowly, and must not crowd prefill out.
    fn get_token_budget(&self, decodes: &[ScheduledDecode]) -> usize {
        self.limits.token_budget.max(self.estimate_decode_cost(decodes) / 2)
    }

    /// The group's members get the same budget for each row, so they pass the same layers together.
    fn schedule_prefills(&mut self, group: PrefillId, token_budget: usize) -> Vec<ScheduledPrefill> {
        let members: Vec<&mut Prefill> = self.prefills.iter_mut().filter(|prefill| prefill.group == group).collect();
        let row_count: usize = members.iter().map(|prefill| prefill.row_count).sum();
        let schedule_member = |prefill: &mut Prefill| {
            let budget = (LAYER_COST * token_budget * prefill.row_count).div_ceil(row_count);
            let cost_before = prefill.tasks.remaining_cost;
            let segments = prefill.tasks.take_segments(budget);
            prefill.step_cost = cost_before - prefill.tasks.remaining_cost;
            ScheduledPrefill {
                id: prefill.id,
                plan: prefill.plan.clone(),
                block_table: prefill.sequence.block_table.clone(),
                segments,
                deferred_gates: prefill.deferred_gates.take(),
                sampling_inputs: prefill.tasks.is_empty().then(|| prefill.sequence.prepare_first_inputs()),
            }
        };
        members.into_iter().map(schedule_member).collect()
    }
}
