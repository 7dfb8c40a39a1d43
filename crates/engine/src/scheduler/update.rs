//! Applies a step's results: tokens are sent, and prefills continue, are replaced or become running sequences.

use std::collections::HashSet;
use std::time::Duration;

use dsas_method::focus::AttentionFeatures;
use dsas_model_runner::{Evidence, ModelOutput, PrefillId, PrefillOutput, RunnerOutput, SchedulerOutput};

use super::{Prefill, Scheduler, Waiting};
use crate::failure::Failure;
use crate::request::{Continuation, Event, PrefillResult};
use crate::sequence::PendingPrefill;
use crate::tasks::LAYER_COST;

impl Scheduler {
    pub(super) fn apply_output(&mut self, step: &SchedulerOutput, output: RunnerOutput, elapsed: Duration) {
        self.update_decodes(step, output.decodes);
        self.charge_prefills(step, elapsed);
        for (scheduled, output) in step.prefills.iter().zip(output.prefills) {
            let index = self.find_prefill(scheduled.id);
            match output {
                PrefillOutput::InProgress => {}
                PrefillOutput::Paused(features) => self.continue_prefill(index, features),
                PrefillOutput::Finished { evidence, outputs } => self.finish_prefill(index, evidence, outputs),
            }
        }
    }

    fn find_prefill(&self, id: PrefillId) -> usize {
        self.prefills.iter().position(|prefill| prefill.id == id).expect("a scheduled prefill is live")
    }

    fn update_decodes(&mut self, step: &SchedulerOutput, outputs: Vec<Vec<ModelOutput>>) {
        for ((&index, decode), outputs) in self.decode_indexes.iter().zip(&step.decodes).zip(outputs) {
            let draft = &decode.tokens[1..];
            let accepted_count = self.running[index].append_outputs(draft, outputs);
            if !draft.is_empty() {
                self.metrics.count_drafts(accepted_count, draft.len() - accepted_count);
            }
        }
    }

    /// Divides the step's time by cost, for the queue's estimate of the wait.
    fn charge_prefills(&mut self, step: &SchedulerOutput, elapsed: Duration) {
        let prefill_cost: usize = self.prefills.iter().map(|prefill| prefill.step_cost).sum();
        let total_cost = prefill_cost + LAYER_COST * self.estimate_decode_cost(&step.decodes);
        for prefill in &mut self.prefills {
            let share = std::mem::take(&mut prefill.step_cost) as f64 / total_cost.max(1) as f64;
            if let Some(pending) = &mut prefill.sequence.pending {
                pending.permit.add_compute_time(elapsed.mul_f64(share));
            }
        }
    }

    fn continue_prefill(&mut self, index: usize, features: Vec<AttentionFeatures>) {
        let prefill = &mut self.prefills[index];
        let on_pause = prefill.sequence.request.on_pause.as_ref().expect("deferred steering has a handler");
        match on_pause(features) {
            Continuation::Unsteered => prefill.is_unsteered = true,
            Continuation::Gated(gates) => prefill.deferred_gates = Some(gates),
            Continuation::Replaced { prompt, sentences } => {
                let Prefill { mut sequence, plan, .. } = self.prefills.remove(index);
                self.cache.publish(&sequence, sequence.tokens.len(), Some(&plan));
                self.cache.release_plan(&plan);
                self.cache.release_sequence(&mut sequence);
                sequence.replace_prompt(prompt, sentences);
                // It may have overtaken others while its cost looked low, so it returns in arrival order.
                let is_earlier = |waiting: &&Waiting| waiting.sequence.request.arrived < sequence.request.arrived;
                let queue_index = self.waiting.iter().take_while(is_earlier).count();
                self.waiting.insert(queue_index, Waiting { cost: self.cache.estimate_cost(&sequence), sequence });
            }
        }
    }

    fn finish_prefill(&mut self, index: usize, evidence: Evidence, outputs: Vec<ModelOutput>) {
        let Prefill { mut sequence, plan, is_unsteered, .. } = self.prefills.remove(index);
        if is_unsteered {
            // A follow-up that may steer these paragraphs can resume only from their residual stream.
            if sequence.steers_paragraphs() {
                self.cache.publish(&sequence, sequence.tokens.len(), Some(&plan));
            }
            sequence.steering = None;
        }
        self.cache.publish(&sequence, sequence.tokens.len(), Some(&plan));
        self.cache.release_plan(&plan);

        if let Some(PendingPrefill { permit, admission }) = sequence.pending.take() {
            permit.record_prefill();
            let (started, cached_token_count) = admission.expect("it was admitted");
            sequence.request.events.send(Event::Prefilled(Box::new(PrefillResult {
                started,
                cached_token_count,
                evidence,
            })));
        }
        // The choices share the prompt's pages.
        for (mut fork, output) in sequence.fork_choices().into_iter().zip(outputs) {
            self.cache.pool.retain(&fork.block_table);
            fork.append_output(output);
            self.running.push(fork);
        }
        self.cache.release_sequence(&mut sequence);
    }

    /// A sequence that was alone in the step fails. Otherwise its prompts are retried one at a time or, if it had
    /// none, its decodes are.
    pub(super) fn recover_from_failure(&mut self, step: &SchedulerOutput, failure: Failure) {
        let is_alone = step.prefills.len() + step.decodes.len() == 1;
        for scheduled in step.prefills.iter().rev() {
            let Prefill { mut sequence, plan, .. } = self.prefills.remove(self.find_prefill(scheduled.id));
            self.cache.release_plan(&plan);
            if is_alone {
                sequence.request.events.fail(failure.clone());
            }
            sequence.is_isolated = true;
            self.requeue(sequence);
        }
        let copied_pages: HashSet<_> = step.page_copies.iter().map(|&(_, destination)| destination).collect();
        for index in std::mem::take(&mut self.decode_indexes).into_iter().rev() {
            let sequence = &mut self.running[index];
            sequence.is_isolated = step.prefills.is_empty();
            if is_alone {
                sequence.request.events.fail(failure.clone());
            } else if sequence.block_table.iter().any(|page| copied_pages.contains(page)) {
                // Its copy may not have been made. The other decodes wrote only positions that they will write again.
                let sequence = self.running.remove(index);
                self.requeue(sequence);
            }
        }
    }
}
