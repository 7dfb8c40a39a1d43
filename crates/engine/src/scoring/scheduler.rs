//! Decides what a scorer's steps compute: a group of chunks and queries at a time, from every request in turn.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use dsas_model_runner::{
    BlockTable, Capacity, Page, PrefillId, PrefillOutput, PrefillPlan, RunnerOutput, ScheduledPrefill, SchedulerOutput,
    StepLimits,
};
use tokio::sync::oneshot;

use super::cache::{ChunkCache, ChunkKey};
use super::request::{ScoringRequest, ScoringResult};
use crate::failure::Failure;
use crate::tasks::{LAYER_COST, TaskQueue};
use crate::worker::{Load, StepScheduler};

/// A step takes a full group through at least this many layers, because a scorer's layers are small.
const MIN_STEP_LAYERS: usize = 8;

pub struct Submission {
    pub request: ScoringRequest,
    pub reply: oneshot::Sender<Result<ScoringResult, Failure>>,
}

/// A request that holds all of its pages.
struct Job {
    submission: Submission,
    keys: Vec<ChunkKey>,
    query_pages: Vec<Page>,
    was_cached: Vec<bool>,
    compute_time: Duration,
    outcome: Option<Result<ScoringResult, Failure>>,
}

struct Prefill {
    id: PrefillId,
    job_index: usize,
    /// `None` for the job's query.
    key: Option<ChunkKey>,
    plan: Arc<PrefillPlan>,
    block_table: BlockTable,
    tasks: TaskQueue,
    row_count: usize,
}

pub struct ScoringScheduler {
    cache: ChunkCache,
    capacity: Capacity,
    limits: StepLimits,
    waiting: VecDeque<Submission>,
    /// It changes only between groups.
    jobs: VecDeque<Job>,
    group: Vec<Prefill>,
    next_id: PrefillId,
}

impl ScoringScheduler {
    pub fn new(capacity: Capacity, limits: StepLimits) -> Self {
        Self {
            cache: ChunkCache::new(capacity),
            capacity,
            limits,
            waiting: VecDeque::new(),
            jobs: VecDeque::new(),
            group: Vec::new(),
            next_id: 0,
        }
    }

    fn remove_finished(&mut self) {
        self.waiting.retain(|submission| !submission.reply.is_closed());
        for job in std::mem::take(&mut self.jobs) {
            if job.outcome.is_none() && !job.submission.reply.is_closed() {
                self.jobs.push_back(job);
                continue;
            }
            self.cache.release(&job.keys, &job.query_pages);
            // A request that was cancelled has no receiver.
            let _ = job.outcome.map(|outcome| job.submission.reply.send(outcome));
        }
    }

    /// In arrival order, so that a large request does not starve.
    fn admit_jobs(&mut self) {
        while let Some(Submission { request, .. }) = self.waiting.front() {
            let keys: Vec<_> = request.chunks.iter().map(|chunk| ChunkKey::new(request.scope, chunk)).collect();
            let Some(query_pages) = self.cache.acquire(&keys, request.query.len()) else { return };
            self.jobs.push_back(Job {
                submission: self.waiting.pop_front().expect("it was just read"),
                was_cached: keys.iter().map(|key| self.cache.get_entry(key).is_encoded).collect(),
                keys,
                query_pages,
                compute_time: Duration::ZERO,
                outcome: None,
            });
        }
    }

    /// Takes what fits the row limit, or else one prefill. A job's query is ready once all of its chunks are encoded.
    fn form_group(&mut self) {
        let layer_count = self.capacity.layer_count;
        let mut row_count = 0;
        for (job_index, job) in self.jobs.iter().enumerate() {
            let request = &job.submission.request;
            let chunks = job.keys.iter().zip(&request.chunks);
            let missing: Vec<_> = chunks.filter(|(key, _)| !self.cache.get_entry(key).is_encoded).map(Some).collect();
            for chunk in if missing.is_empty() { vec![None] } else { missing } {
                let key = chunk.map(|(key, _)| key);
                let own_row_count = chunk.map_or(request.query.len(), |(_, chunk)| chunk.tokens.len());
                if row_count > 0 && row_count + own_row_count > self.limits.max_group_rows
                    || key.is_some() && self.group.iter().any(|prefill| prefill.key.as_ref() == key)
                {
                    continue;
                }
                let (plan, block_table) = match chunk {
                    Some((key, chunk)) => {
                        (chunk.create_plan(layer_count), self.cache.get_entry(key).block_table.clone())
                    }
                    None => {
                        let tables = job.keys.iter().map(|key| self.cache.get_entry(key).block_table.to_vec());
                        let pages = tables.flatten().chain(job.query_pages.iter().copied());
                        (request.create_plan(layer_count), Arc::new(pages.collect()))
                    }
                };
                row_count += own_row_count;
                self.next_id += 1;
                self.group.push(Prefill {
                    id: self.next_id,
                    job_index,
                    key: key.cloned(),
                    tasks: TaskQueue::new(&plan, layer_count, self.limits.prefill_chunk_size),
                    plan: Arc::new(plan),
                    block_table,
                    row_count: own_row_count,
                });
            }
        }
    }

    fn count_group_rows(&self) -> usize {
        self.group.iter().map(|prefill| prefill.row_count).sum()
    }
}

impl StepScheduler for ScoringScheduler {
    type Request = Submission;

    fn enqueue(&mut self, submission: Submission) {
        self.waiting.push_back(submission);
    }

    fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.jobs.is_empty()
    }

    fn get_load(&self) -> Load {
        Load::new(self.waiting.len(), self.jobs.len(), &self.cache.pool)
    }

    fn schedule(&mut self) -> SchedulerOutput {
        if self.group.is_empty() {
            self.jobs.rotate_left(self.jobs.len().min(1));
            self.admit_jobs();
            self.form_group();
        }
        let token_budget = self.limits.token_budget.max(MIN_STEP_LAYERS * self.limits.max_group_rows);
        let row_count = self.count_group_rows();
        let schedule_member = |prefill: &mut Prefill| ScheduledPrefill {
            id: prefill.id,
            plan: prefill.plan.clone(),
            block_table: prefill.block_table.clone(),
            segments: prefill.tasks.take_segments((LAYER_COST * token_budget * prefill.row_count).div_ceil(row_count)),
            deferred_gates: None,
            sampling_inputs: prefill.tasks.is_empty().then(Vec::new),
        };
        SchedulerOutput {
            prefills: self.group.iter_mut().map(schedule_member).collect(),
            live_prefills: self.group.iter().map(|prefill| prefill.id).collect(),
            ..SchedulerOutput::default()
        }
    }

    fn update(&mut self, _: &SchedulerOutput, result: Result<RunnerOutput, Failure>, elapsed: Duration) {
        let row_count = self.count_group_rows();
        let mut outputs = result.map(|output| output.prefills.into_iter());
        for prefill in std::mem::take(&mut self.group) {
            let job = &mut self.jobs[prefill.job_index];
            job.compute_time += elapsed.mul_f64(prefill.row_count as f64 / row_count as f64);
            match (outputs.as_mut().map(Iterator::next), &prefill.key) {
                (Err(failure), _) => job.outcome = Some(Err(failure.clone())),
                (Ok(Some(PrefillOutput::Finished { .. })), Some(key)) => self.cache.mark_encoded(key),
                (Ok(Some(PrefillOutput::Finished { evidence, .. })), None) => {
                    job.outcome = Some(Ok(ScoringResult {
                        features: evidence.features,
                        was_cached: std::mem::take(&mut job.was_cached),
                        compute_time: job.compute_time,
                    }));
                }
                (Ok(_), _) => self.group.push(prefill),
            }
        }
        if self.group.is_empty() {
            self.remove_finished();
        }
    }
}
