//! Submits a request's prompts, and converts the engine's events.

use std::sync::Arc;
use std::time::Instant;

use dsas_engine::{CacheScope, Event, EventReceiver, Logprobs, QueuePermit, Request, Sampler};
use dsas_model_runner::MAX_RUNNING;
use dsas_prompt::{AnswerStyle, Constraint, Matcher, OutputParser, PromptFormat};
use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};

use super::choice::ChoiceState;
use super::event::{ChosenToken, GenerationEvent, PromptEvent, TokenLogprob};
use super::prepare::{PreparedPrompt, PreparedRequest};
use super::request::GenerationOptions;
use crate::attribution::CitationBuilder;
use crate::error::PipelineError;
use crate::model::LoadedModel;
use crate::selection::{DocumentSelector, ScorerSession, ScorerUsage};

/// A request's further prompts wait here, so that no one request takes every sequence of the engine.
const MAX_SEQUENCES_PER_REQUEST: usize = MAX_RUNNING / 2;
/// Large and odd, so that the second choice of seed 1 is not the first choice of seed 2.
const CHOICE_SEED_STRIDE: u64 = 0x9e37_79b9_7f4a_7c15;

type EventStream = BoxStream<'static, Result<GenerationEvent, PipelineError>>;

impl LoadedModel {
    /// The stream ends when every choice has finished. Dropping it cancels the request, as a caller should on an error.
    pub async fn generate(
        self: &Arc<Self>,
        request: PreparedRequest,
        permit: QueuePermit,
    ) -> Result<EventStream, PipelineError> {
        let grammar = self.compile_grammar(&request).await?;
        let style = request.get_style();
        let PreparedRequest { options, prompts, constraint, .. } = request;
        let concurrency = (MAX_SEQUENCES_PER_REQUEST / options.choice_count).max(1);
        let mut submitter = Submitter { model: self.clone(), options, constraint, style, grammar, submitted_count: 0 };
        let shared_permit = permit.share();
        let mut prompts = prompts.into_iter();
        // Only the first prompt can be refused as overload, so it is admitted before the response starts.
        let first = prompts.next().map(|prompt| submitter.submit(prompt, permit)).transpose()?;
        let others = prompts.map(move |prompt| submitter.submit(prompt, shared_permit.share()));
        Ok(stream::iter(first.map(Ok).into_iter().chain(others)).try_flatten_unordered(concurrency).boxed())
    }
}

/// What the prompts of one request share.
struct Submitter {
    model: Arc<LoadedModel>,
    options: GenerationOptions,
    constraint: Arc<Constraint>,
    style: AnswerStyle,
    grammar: Option<Matcher>,
    submitted_count: usize,
}

impl Submitter {
    fn submit(&mut self, prompt: PreparedPrompt, mut permit: QueuePermit) -> Result<EventStream, PipelineError> {
        let Self { model, options, constraint, grammar, .. } = &*self;
        let create_sampler = |choice: u64| {
            let seed = options.seed.wrapping_add(choice.wrapping_mul(CHOICE_SEED_STRIDE));
            Sampler::new(options.sampling.clone(), seed, grammar.as_ref().map(Matcher::deep_clone))
        };
        let token_count = prompt.tokens.len();
        permit.reserve_tokens(token_count)?;
        let mut request = Request {
            sentences: prompt.sources.as_ref().map(|sources| sources.list_spans()).unwrap_or_default(),
            samplers: (0..options.choice_count as u64).map(create_sampler).collect(),
            max_tokens: options.max_tokens.unwrap_or(usize::MAX),
            // A finished grammar allows nothing but an end token.
            end_tokens: if options.ignore_eos && grammar.is_none() {
                Vec::new()
            } else {
                model.format.end_tokens.clone()
            },
            ..Request::new(prompt.tokens, None, options.scope)
        };
        let create_choice = |choice| {
            let tool_names = constraint.list_tool_names();
            let parser = OutputParser::new(
                model.format.clone(),
                self.style,
                options.stops.clone(),
                tool_names,
                constraint.requires_call(),
            );
            let index = self.submitted_count * options.choice_count + choice;
            Some(ChoiceState::new(
                index,
                parser,
                prompt.sources.clone().map(CitationBuilder::new),
                constraint.parallel_calls,
            ))
        };
        let choices = (0..options.choice_count).map(create_choice).collect();
        let grammar_param = constraint.get_param();
        let model = model.clone();
        self.submitted_count += 1;
        // Inside the stream, so that keep-alives are sent while the scorer loads and runs.
        let start = async move {
            let selector = prompt.selector;
            let mut scoring = None;
            if let Some(selector) = &selector {
                scoring = run_scorer(&model, selector, &mut permit, request.scope).await?;
                selector.add_steering(&mut request);
            }
            let events = model.engine.submit(permit, request)?;
            let format = model.format.clone();
            let state = PromptState { events, format, choices, selector, scoring, token_count, grammar_param };
            Ok::<_, PipelineError>(stream::unfold(state, async |mut state| Some((state.receive_event().await?, state))))
        };
        Ok(stream::once(start).try_flatten().boxed())
    }
}

/// What a separate scorer did before the prefill.
struct Scoring {
    started: Instant,
    usage: ScorerUsage,
    /// In the served model's tokens.
    cached_token_count: usize,
}

async fn run_scorer(
    model: &LoadedModel,
    selector: &DocumentSelector,
    permit: &mut QueuePermit,
    scope: CacheScope,
) -> Result<Option<Scoring>, PipelineError> {
    let Some(scorer) = model.scorer.as_ref().filter(|_| selector.needs_scorer()) else { return Ok(None) };
    let scorer = scorer.load_for_request().await?;
    let started = Instant::now();
    let mut session = ScorerSession::new(&scorer, permit, scope);
    let cached_token_count = selector.run_scorer(&mut session).await?;
    Ok(Some(Scoring { started, usage: session.usage, cached_token_count }))
}

/// A prompt that the engine is working on.
struct PromptState {
    events: EventReceiver,
    format: Arc<PromptFormat>,
    /// `None` once finished.
    choices: Vec<Option<ChoiceState>>,
    selector: Option<Arc<DocumentSelector>>,
    scoring: Option<Scoring>,
    token_count: usize,
    grammar_param: &'static str,
}

impl PromptState {
    async fn receive_event(&mut self) -> Option<Result<GenerationEvent, PipelineError>> {
        while self.choices.iter().any(Option::is_some) {
            match self.events.receive().await {
                Event::Prefilled(result) => {
                    let unscored =
                        Scoring { started: result.started, usage: ScorerUsage::default(), cached_token_count: 0 };
                    let scoring = self.scoring.take().unwrap_or(unscored);
                    return Some(Ok(GenerationEvent::Prefilled(PromptEvent {
                        prefill_start: scoring.started,
                        scorer_usage: scoring.usage,
                        token_count: self.token_count,
                        cached_token_count: result.cached_token_count.max(scoring.cached_token_count),
                        report: self.selector.take().map(|selector| selector.create_report(result.evidence)),
                    })));
                }
                Event::Token { choice, id, logprobs, sources, finish } => {
                    // A token may already have been sent when its choice stopped.
                    let Some(state) = &mut self.choices[choice] else { continue };
                    let logprobs = logprobs.map(|logprobs| describe_token(&self.format, id, logprobs));
                    let event = state.push_token(id, logprobs, sources, finish);
                    if event.finish_reason.is_some() {
                        self.choices[choice] = None;
                        self.events.stop_choice(choice);
                    }
                    return Some(Ok(GenerationEvent::Token(event)));
                }
                Event::Failed(failure) => {
                    self.choices.clear();
                    return Some(Err(PipelineError::from_failure(failure, self.grammar_param)));
                }
            }
        }
        None
    }
}

fn describe_token(format: &PromptFormat, id: u32, Logprobs { chosen, top }: Logprobs) -> ChosenToken {
    let create_entry = |(id, logprob)| {
        let bytes = format.token_bytes(id);
        TokenLogprob { token: String::from_utf8_lossy(bytes).into(), logprob, bytes: bytes.to_vec() }
    };
    ChosenToken { chosen: create_entry((id, chosen)), top_logprobs: top.into_iter().map(create_entry).collect() }
}
