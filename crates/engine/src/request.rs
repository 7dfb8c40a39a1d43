//! What goes into the engine, and what comes out.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use dsas_kernels::Logprobs;
use dsas_method::Span;
use dsas_method::focus::AttentionFeatures;
use dsas_model_runner::{Evidence, Steering};
use tokio::sync::mpsc;

use crate::failure::Failure;
use crate::sampler::{Sampler, SamplingParams};

/// Requests share cached prefixes only within one scope.
pub type CacheScope = [u8; 32];

/// Decides how a paused prefill continues. It runs on the engine's thread, and again if the sequence is preempted.
pub type PauseHandler = Box<dyn Fn(Vec<AttentionFeatures>) -> Continuation + Send + Sync>;

pub enum Continuation {
    Unsteered,
    /// One gate for each paragraph.
    Gated(Vec<f64>),
    /// The prefill ends, and an unsteered prompt that is no longer takes its place.
    Replaced {
        prompt: Vec<u32>,
        sentences: Vec<Span>,
    },
}

pub struct Request {
    /// Shorter than the context, and not empty.
    pub prompt: Vec<u32>,
    pub steering: Option<Steering>,
    /// Needed if the steering is deferred.
    pub on_pause: Option<PauseHandler>,
    /// What the answer may cite.
    pub sentences: Vec<Span>,
    /// One for each choice.
    pub samplers: Vec<Sampler>,
    pub max_tokens: usize,
    pub end_tokens: Vec<u32>,
    pub scope: CacheScope,
}

impl Request {
    /// A request for one greedy token, or for none if its steering reads only features.
    pub fn new(prompt: Vec<u32>, steering: Option<Steering>, scope: CacheScope) -> Self {
        Self {
            prompt,
            steering,
            on_pause: None,
            sentences: Vec::new(),
            samplers: vec![Sampler::new(SamplingParams::GREEDY, 0, None)],
            max_tokens: 1,
            end_tokens: Vec::new(),
            scope,
        }
    }
}

#[derive(Debug)]
pub struct PrefillResult {
    /// This and `cached_token_count` are of the request's own prompt, even if it was replaced.
    pub started: Instant,
    pub cached_token_count: usize,
    pub evidence: Evidence,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finish {
    EndToken,
    Length,
}

#[derive(Debug)]
pub enum Event {
    /// Comes once, before any token.
    Prefilled(Box<PrefillResult>),
    Token {
        choice: usize,
        id: u32,
        logprobs: Option<Logprobs>,
        /// The index and the weight of the few sentences with the largest weights.
        sources: Vec<(usize, f32)>,
        finish: Option<Finish>,
    },
    /// The whole request has failed.
    Failed(Failure),
}

/// A request in flight. Dropping it cancels the request.
pub struct EventReceiver {
    /// Unbounded, so that a slow reader blocks nobody. The context bounds its length.
    events: mpsc::UnboundedReceiver<Event>,
    stopped_choices: Arc<[AtomicBool]>,
}

pub(crate) struct EventSender {
    events: mpsc::UnboundedSender<Event>,
    stopped_choices: Arc<[AtomicBool]>,
    has_failed: AtomicBool,
}

pub(crate) fn create_channel(choice_count: usize) -> (EventSender, EventReceiver) {
    let (sender, receiver) = mpsc::unbounded_channel();
    let stopped_choices: Arc<[AtomicBool]> = (0..choice_count).map(|_| AtomicBool::new(false)).collect();
    let sender = EventSender { events: sender, stopped_choices: stopped_choices.clone(), has_failed: false.into() };
    (sender, EventReceiver { events: receiver, stopped_choices })
}

impl EventReceiver {
    /// Must not be called after every choice has finished.
    pub async fn receive(&mut self) -> Event {
        self.events.recv().await.unwrap_or_else(|| Event::Failed(Failure::Model("the engine stopped".into())))
    }

    pub async fn wait_for_prefill(&mut self) -> Result<PrefillResult, Failure> {
        match self.receive().await {
            Event::Prefilled(result) => Ok(*result),
            Event::Failed(failure) => Err(failure),
            Event::Token { .. } => unreachable!("the prefill is reported first"),
        }
    }

    #[cfg(test)]
    pub(crate) fn try_receive(&mut self) -> Option<Event> {
        self.events.try_recv().ok()
    }

    /// Tokens of the choice that were already sent still arrive.
    pub fn stop_choice(&self, choice: usize) {
        self.stopped_choices[choice].store(true, Ordering::Relaxed);
    }
}

impl EventSender {
    pub fn send(&self, event: Event) {
        // `is_active` notices a receiver that was dropped.
        let _ = self.events.send(event);
    }

    pub fn fail(&self, failure: Failure) {
        self.has_failed.store(true, Ordering::Relaxed);
        self.send(Event::Failed(failure));
    }

    pub fn has_failed(&self) -> bool {
        self.has_failed.load(Ordering::Relaxed)
    }

    pub fn is_active(&self, choice: usize) -> bool {
        !self.has_failed() && !self.events.is_closed() && !self.stopped_choices[choice].load(Ordering::Relaxed)
    }
}
