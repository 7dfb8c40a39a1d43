//! One stream of tokens, from the queue to its last token.

use std::sync::Arc;
use std::time::Instant;

use dsas_kernels::SamplingInput;
use dsas_method::Span;
use dsas_model_runner::{BlockTable, ModelOutput, ScheduledDecode, Steering, SteeringMode};
use rayon::prelude::*;

use crate::draft::Drafter;
use crate::failure::Failure;
use crate::queue::QueuePermit;
use crate::request::{CacheScope, Event, EventSender, Finish, PauseHandler, Request};
use crate::sampler::Sampler;

/// How many of the sentences behind a token are reported.
const MAX_SOURCES: usize = 8;

/// What the choices of one request share.
pub struct SharedRequest {
    pub scope: CacheScope,
    pub events: EventSender,
    pub on_pause: Option<PauseHandler>,
    pub arrived: Instant,
    end_tokens: Vec<u32>,
}

/// What a request holds until its first token.
pub struct PendingPrefill {
    pub permit: QueuePermit,
    /// When the request's own prompt was admitted, and its cached token count.
    pub admission: Option<(Instant, usize)>,
}

pub struct Sequence {
    pub request: Arc<SharedRequest>,
    /// The prompt and the answer so far. In decode, all but the last have their keys and values cached.
    pub tokens: Vec<u32>,
    /// `None` once it is known that the tokens are unsteered and their features are no longer needed.
    pub steering: Option<Arc<Steering>>,
    pub sentences: Arc<[Span]>,
    pub block_table: BlockTable,
    /// Every choice until the prompt is prefilled, and one from then on.
    pub choices: Vec<(usize, Sampler)>,
    pub pending: Option<PendingPrefill>,
    /// Set after a shared step has failed: its next prefill shares no step, so that a failure can be attributed.
    pub is_isolated: bool,
    max_length: usize,
    drafter: Drafter,
}

impl Sequence {
    pub fn new(request: Request, events: EventSender, permit: QueuePermit, max_model_len: usize) -> Self {
        let Request { prompt, steering, on_pause, sentences, samplers, max_tokens, end_tokens, scope } = request;
        Self {
            request: Arc::new(SharedRequest { scope, events, on_pause, arrived: Instant::now(), end_tokens }),
            max_length: max_model_len.min(prompt.len().saturating_add(max_tokens)),
            tokens: prompt,
            steering: steering.map(Arc::new),
            sentences: sentences.into(),
            block_table: BlockTable::default(),
            choices: samplers.into_iter().enumerate().collect(),
            pending: Some(PendingPrefill { permit, admission: None }),
            is_isolated: false,
            drafter: Drafter::default(),
        }
    }

    /// One sequence for each choice. They list the same pages, which the caller must retain for each.
    pub fn fork_choices(&mut self) -> Vec<Self> {
        let choices = std::mem::take(&mut self.choices);
        let fork = |choice| Self {
            request: self.request.clone(),
            tokens: self.tokens.clone(),
            steering: self.steering.clone(),
            sentences: self.sentences.clone(),
            block_table: self.block_table.clone(),
            choices: vec![choice],
            pending: None,
            is_isolated: false,
            max_length: self.max_length,
            drafter: Drafter::default(),
        };
        choices.into_iter().map(fork).collect()
    }

    pub fn replace_prompt(&mut self, prompt: Vec<u32>, sentences: Vec<Span>) {
        self.max_length -= self.tokens.len() - prompt.len();
        self.tokens = prompt;
        self.sentences = sentences.into();
        self.steering = None;
    }

    pub fn is_active(&self) -> bool {
        self.choices.iter().any(|&(choice, _)| self.request.events.is_active(choice))
    }

    pub fn get_mode(&self) -> SteeringMode {
        self.steering.as_ref().map_or(SteeringMode::Plain, |steering| steering.mode)
    }

    /// The layer below which the paragraphs' rows are unsteered, and sure to be computed.
    pub fn get_boundary(&self, layer_count: usize) -> usize {
        self.steering.as_ref().map_or(layer_count, |steering| steering.get_boundary(layer_count))
    }

    pub fn steers_paragraphs(&self) -> bool {
        self.steering.as_ref().is_some_and(|steering| steering.steers_paragraphs())
    }

    /// The tokens that need not be computed again. The question's rows always are, because they give the features.
    pub fn get_reusable_tokens(&self) -> &[u32] {
        &self.tokens[..match &self.steering {
            None => self.tokens.len() - 1,
            Some(steering) if steering.study_top_k.is_some() => 0,
            Some(steering) => steering.spans.question.start,
        }]
    }

    /// Of the first `computed_count` tokens, those that other requests may reuse.
    pub fn get_publishable_tokens(&self, computed_count: usize) -> &[u32] {
        if self.get_mode() == SteeringMode::Plain { &self.tokens[..computed_count] } else { self.get_reusable_tokens() }
    }

    /// One input for each choice. None if nothing is generated, or if the grammar has failed the request.
    pub fn prepare_first_inputs(&mut self) -> Vec<SamplingInput> {
        if self.get_mode() == SteeringMode::FeaturesOnly {
            return Vec::new();
        }
        let inputs = self.choices.par_iter_mut().map(|(_, sampler)| sampler.prepare_inputs(&self.tokens, &[]));
        let inputs: Result<Vec<_>, Failure> = inputs.collect();
        inputs.map_err(|failure| self.request.events.fail(failure)).unwrap_or_default().concat()
    }

    pub fn propose_draft(&self, max_length: usize) -> Vec<u32> {
        let max_length = max_length.min(self.max_length - self.tokens.len() - 1);
        if max_length > 0 { self.drafter.draft(&self.tokens, max_length).to_vec() } else { Vec::new() }
    }

    /// `None` if the grammar has failed the request.
    pub fn schedule_decode(&mut self, draft: &[u32]) -> Option<ScheduledDecode> {
        let inputs = self.choices.first_mut()?.1.prepare_inputs(&self.tokens, draft);
        let sampling_inputs = inputs.map_err(|failure| self.request.events.fail(failure)).ok()?;
        let position = self.tokens.len() - 1;
        Some(ScheduledDecode {
            tokens: [&self.tokens[position..], &draft[..sampling_inputs.len() - 1]].concat(),
            position,
            block_table: self.block_table.clone(),
            sentences: self.sentences.clone(),
            sampling_inputs,
        })
    }

    /// Appends a decode step's outputs for as long as they match its `draft`. Returns how many draft tokens did.
    pub fn append_outputs(&mut self, draft: &[u32], outputs: Vec<ModelOutput>) -> usize {
        let mut accepted_count = 0;
        for output in outputs {
            self.append_output(output);
            if !self.is_active() || self.tokens.last() != draft.get(accepted_count) {
                break;
            }
            accepted_count += 1;
        }
        if !draft.is_empty() {
            self.drafter.learn(accepted_count > 0);
        }
        accepted_count
    }

    /// Appends and sends one token. The sequence is no longer active if that was its last.
    pub fn append_output(&mut self, ModelOutput { token, sentence_weights }: ModelOutput) {
        let Some((choice, sampler)) = self.choices.first_mut() else { return };
        let token = token.ok_or_else(|| Failure::Model("the model produced logits that are not finite".into()));
        let token = match token.and_then(|token| sampler.accept_token(token.id).map(|()| token)) {
            Ok(token) => token,
            Err(failure) => return self.request.events.fail(failure),
        };
        self.tokens.push(token.id);
        let finish = if self.request.end_tokens.contains(&token.id) {
            Some(Finish::EndToken)
        } else {
            (self.tokens.len() >= self.max_length).then_some(Finish::Length)
        };
        let sources = find_top_sources(sentence_weights);
        self.request.events.send(Event::Token {
            choice: *choice,
            id: token.id,
            logprobs: token.logprobs,
            sources,
            finish,
        });
        if finish.is_some() {
            self.choices.clear();
        }
    }
}

fn find_top_sources(sentence_weights: Vec<f32>) -> Vec<(usize, f32)> {
    let mut sources: Vec<_> = sentence_weights.into_iter().enumerate().filter(|&(_, weight)| weight > 0.0).collect();
    let compare = |a: &(usize, f32), b: &(usize, f32)| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0));
    if sources.len() > MAX_SOURCES {
        sources = sources.select_nth_unstable_by(MAX_SOURCES, compare).0.to_vec();
    }
    sources.sort_by(compare);
    sources
}
