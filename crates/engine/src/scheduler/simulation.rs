//! The scheduler against a fake runner whose pages hold hashes of all that their contents depend on.
//! A stale, shared or wrongly reused page then changes the answer, and so does a skipped or repeated row.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;
use std::time::Duration;

use dsas_kernels::SamplingInput;
use dsas_method::focus::AttentionFeatures;
use dsas_method::{Spans, SteeringParams};
use dsas_model_runner::{
    Capacity, Evidence, FeatureSet, MAX_RUNNING, ModelOutput, PAGE_TOKENS, Page, PrefillId, PrefillOutput, PrefillPlan,
    Probe, RunnerOutput, ScheduledPrefill, SchedulerOutput, Steering, SteeringMode, StepLimits,
};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::Scheduler;
use crate::queue::Queue;
use crate::request::create_channel;
use crate::sequence::Sequence;
use crate::worker::StepScheduler;
use crate::{Continuation, Event, EventReceiver, Failure, QueueLimits, Request, Sampler, SamplingParams};

const LAYER_COUNT: usize = 4;
const FEATURE_LAYER_COUNT: usize = 3;
const VOCAB_SIZE: usize = 50;
const MAX_MODEL_LEN: usize = 6 * PAGE_TOKENS;
const LIMITS: StepLimits =
    StepLimits { prefill_chunk_size: 150, max_group_rows: 150, token_budget: 200, max_speculative_tokens: 12 };
/// A step fails if any of its prompts has this token.
const POISON: u32 = 99;

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

#[derive(Default)]
struct FakeRunner {
    pages: Vec<[u64; PAGE_TOKENS]>,
    prefills: HashMap<PrefillId, FakePrefill>,
    /// Steps in which several prompts were in one layer, beside decode rows.
    shared_pass_count: usize,
    /// A step fails if it decodes from this position.
    failing_position: Option<usize>,
}

struct FakePrefill {
    /// By position. Cached positions are used only from the boundary on.
    residual: Vec<u64>,
    is_gated: bool,
}

fn sample_row(row: u64, input: &SamplingInput) -> ModelOutput {
    // Two tokens are favoured, so that text repeats and drafts both hit and miss.
    let get_logit = |token| (hash((row, token)) % 1000) as f32 / 300.0 + if token < 2 { 4.0 } else { 0.0 };
    let logits: Vec<f32> = (0..VOCAB_SIZE).map(get_logit).collect();
    ModelOutput { token: input.sample_on_host(&logits).unwrap(), sentence_weights: Vec::new() }
}

/// What steering mixes into a row.
fn get_steering_hash(plan: &PrefillPlan, is_gated: bool, layer: usize, position: usize) -> u64 {
    let Some(Steering { spans, mode, .. }) = plan.steering.as_deref() else { return 0 };
    let params = match mode {
        SteeringMode::Paper(params) => params,
        SteeringMode::Deferred(params) if is_gated => params,
        _ => return 0,
    };
    let is_steered = params.steered_layers(LAYER_COUNT).contains(&layer)
        && position < spans.length
        && (params.ras || position >= spans.question.start);
    if is_steered { hash(&plan.tokens[..spans.length]) } else { 0 }
}

impl FakeRunner {
    fn get_slot(&mut self, block_table: &[Page], layer: usize, position: usize) -> &mut u64 {
        &mut self.pages[block_table[position / PAGE_TOKENS * LAYER_COUNT + layer] as usize][position % PAGE_TOKENS]
    }

    /// For each of `positions`, a hash of all keys up to it.
    fn attend(&mut self, block_table: &[Page], layer: usize, positions: Range<usize>) -> Vec<u64> {
        let mut sum = 0u64;
        let mut add_key = |position| {
            sum = sum.wrapping_mul(0x9e37_79b9_7f4a_7c15).wrapping_add(*self.get_slot(block_table, layer, position));
            sum
        };
        (0..positions.end).map(&mut add_key).skip(positions.start).collect()
    }

    fn execute(&mut self, step: &SchedulerOutput) -> Result<RunnerOutput, Failure> {
        self.prefills.retain(|id, _| step.live_prefills.contains(id));
        assert!(step.decodes.len() <= MAX_RUNNING);
        if step.prefills.iter().any(|prefill| prefill.plan.tokens.contains(&POISON)) {
            return Err(Failure::Model("poisoned".into()));
        }
        if step.decodes.iter().any(|decode| Some(decode.position) == self.failing_position) {
            return Err(Failure::Model("a decode failed".into()));
        }
        let count_prompts = |layer| {
            step.prefills
                .iter()
                .filter(|prefill| prefill.segments.iter().any(|segment| segment.layers.contains(&layer)))
                .count()
        };
        self.shared_pass_count +=
            usize::from(!step.decodes.is_empty() && (0..LAYER_COUNT).any(|layer| count_prompts(layer) > 1));
        for &(source, destination) in &step.page_copies {
            self.pages[destination as usize] = self.pages[source as usize];
        }
        let mut decodes = Vec::new();
        for decode in &step.decodes {
            let positions = decode.position..decode.position + decode.tokens.len();
            let mut rows: Vec<u64> = decode.tokens.iter().map(hash).collect();
            for layer in 0..LAYER_COUNT {
                positions
                    .clone()
                    .zip(&rows)
                    .for_each(|(position, &row)| *self.get_slot(&decode.block_table, layer, position) = row);
                let attended = self.attend(&decode.block_table, layer, positions.clone());
                rows.iter_mut().zip(attended).for_each(|(row, attended)| *row = hash((*row, attended, 0u64)));
            }
            decodes.push(
                rows.into_iter().zip(&decode.sampling_inputs).map(|(row, input)| sample_row(row, input)).collect(),
            );
        }
        Ok(RunnerOutput { prefills: step.prefills.iter().map(|prefill| self.run_prefill(prefill)).collect(), decodes })
    }

    fn run_prefill(&mut self, scheduled: &ScheduledPrefill) -> PrefillOutput {
        let ScheduledPrefill { id, plan, block_table, .. } = scheduled;
        let mut state = self.prefills.remove(id).unwrap_or_else(|| {
            let mut residual: Vec<u64> = plan.tokens.iter().map(hash).collect();
            for (rows, &page) in residual[..plan.cached_token_count].chunks_mut(PAGE_TOKENS).zip(&plan.restore_pages) {
                rows.copy_from_slice(&self.pages[page as usize][..rows.len()]);
            }
            FakePrefill { residual, is_gated: false }
        });
        state.is_gated |= scheduled.deferred_gates.is_some();
        let mut output = PrefillOutput::InProgress;
        for (layer, segment) in
            scheduled.segments.iter().flat_map(|segment| segment.layers.clone().map(move |layer| (layer, segment)))
        {
            segment
                .stored
                .clone()
                .for_each(|position| *self.get_slot(block_table, layer, position) = state.residual[position]);
            if layer == plan.boundary && segment.stored.end == plan.tokens.len() {
                let blocks = state.residual.chunks(PAGE_TOKENS).skip(plan.cached_token_count / PAGE_TOKENS);
                blocks
                    .zip(&plan.save_pages)
                    .for_each(|(rows, &page)| self.pages[page as usize][..rows.len()].copy_from_slice(rows));
            }
            if let Some(Steering { mode: SteeringMode::Deferred(_), spans, .. }) = plan.steering.as_deref()
                && layer + 1 == FEATURE_LAYER_COUNT
                && segment.probes.contains(&Probe::Features)
            {
                let share = (state.residual[spans.question.start] % 3) as f32;
                output = PrefillOutput::Paused(vec![AttentionFeatures { paragraphs: 2, shares: vec![share] }]);
            }
            for (position, attended) in
                segment.advanced.clone().zip(self.attend(block_table, layer, segment.advanced.clone()))
            {
                let steering = get_steering_hash(plan, state.is_gated, layer, position);
                state.residual[position] = hash((state.residual[position], attended, steering));
            }
        }
        if let Some(inputs) = &scheduled.sampling_inputs {
            let outputs = inputs.iter().map(|input| sample_row(state.residual[plan.tokens.len() - 1], input)).collect();
            return PrefillOutput::Finished { evidence: Evidence::default(), outputs };
        }
        self.prefills.insert(*id, state);
        output
    }
}

struct Simulation {
    scheduler: Scheduler,
    runner: FakeRunner,
}

impl Simulation {
    fn new(page_count: usize, limits: StepLimits) -> Self {
        let capacity = Capacity {
            layer_count: LAYER_COUNT,
            page_count,
            residual_pages_per_block: 1,
            max_model_len: MAX_MODEL_LEN,
            vocab_size: VOCAB_SIZE,
        };
        let runner = FakeRunner { pages: vec![[0; PAGE_TOKENS]; page_count], ..FakeRunner::default() };
        Self { scheduler: Scheduler::new(capacity, limits, limits.max_speculative_tokens > 0), runner }
    }

    fn run_step(&mut self) -> SchedulerOutput {
        let step = self.scheduler.schedule();
        let row_count: usize = self.scheduler.prefills.iter().map(|prefill| prefill.row_count).sum();
        assert!(row_count <= 2 * MAX_MODEL_LEN, "the residual streams exceed their budget");
        let result = self.runner.execute(&step);
        self.scheduler.update(&step, result, Duration::ZERO);
        step
    }

    fn send(&mut self, seed: u64, request: Request) -> Client {
        let choice_count = request.samplers.len();
        let expects_answer =
            request.steering.as_ref().is_none_or(|steering| steering.mode != SteeringMode::FeaturesOnly);
        let (sender, events) = create_channel(choice_count);
        let permit = Queue::new(QueueLimits::NONE).acquire_permit().unwrap();
        self.scheduler.enqueue(Sequence::new(request, sender, permit, MAX_MODEL_LEN));
        let answers = vec![Vec::new(); choice_count];
        Client { seed, events, answers, open_count: choice_count, cached_token_count: 0, expects_answer }
    }

    fn run_until_done(&mut self, client: &mut Client) {
        for _ in 0..10_000 {
            if client.is_done() {
                return;
            }
            self.run_step();
        }
        panic!("the scheduler is stuck");
    }
}

/// A request over one of a few shared documents, all decided by `seed`.
fn generate_request(seed: u64) -> Request {
    let mut rng = StdRng::seed_from_u64(seed);
    let document = rng.random_range(0..3u64);
    let max_length = if rng.random() { 60 } else { 260 };
    let mut prompt: Vec<u32> =
        (0..rng.random_range(2..max_length)).map(|i| (hash((document, i)) % 50) as u32).collect();
    let start = prompt.len();
    prompt.extend((0..rng.random_range(1..20)).map(|_| rng.random_range(0..2)));
    if rng.random_ratio(1, 30) {
        prompt[start] = POISON;
    }
    let spans =
        Spans { paragraphs: vec![0..start / 2, start / 2..start], question: start..start + 1, length: prompt.len() };
    let layer_fraction = f64::from(rng.random_range(0..=4)) / 4.0;
    let params = SteeringParams { ras: rng.random(), layer_fraction, ..SteeringParams::default() };
    let beta = if rng.random_ratio(1, 3) { 0.5 } else { 0.0 };
    let mode = match rng.random_range(0..9) {
        0 => Some(SteeringMode::Plain),
        1 => Some(SteeringMode::FeaturesOnly),
        2..4 => Some(SteeringMode::Paper(params)),
        4..7 => Some(SteeringMode::Deferred(SteeringParams { beta, ..params })),
        _ => None,
    };
    let features = FeatureSet::PerHead { layer_count: FEATURE_LAYER_COUNT, top_ks: vec![1] };
    let pruned_prompt = [&prompt[..start / 2], &prompt[start..]].concat();
    let on_pause = move |features: Vec<AttentionFeatures>| match (features[0].shares[0], beta) {
        (0.0, _) => Continuation::Unsteered,
        (_, 0.0) => Continuation::Replaced { prompt: pruned_prompt.clone(), sentences: Vec::new() },
        _ => Continuation::Gated(vec![1.0, beta]),
    };
    let penalty = if rng.random() { 0.1 } else { 0.0 };
    let sampling = SamplingParams {
        temperature: 1.0,
        frequency_penalty: penalty / 10.0,
        repetition_penalty: 1.0 + penalty,
        ..SamplingParams::GREEDY
    };
    Request {
        on_pause: Some(Box::new(on_pause)),
        samplers: (0..rng.random_range(1..4))
            .map(|choice| Sampler::new(sampling.clone(), seed + choice, None))
            .collect(),
        max_tokens: rng.random_range(1..200),
        end_tokens: vec![7],
        ..Request::new(
            prompt,
            mode.map(|mode| Steering { spans, mode, features, study_top_k: None }),
            [rng.random_range(0..2); 32],
        )
    }
}

struct Client {
    seed: u64,
    events: EventReceiver,
    answers: Vec<Vec<u32>>,
    open_count: usize,
    cached_token_count: usize,
    expects_answer: bool,
}

impl Client {
    fn is_done(&mut self) -> bool {
        while let Some(event) = self.events.try_receive() {
            match event {
                Event::Prefilled(result) => {
                    self.cached_token_count = result.cached_token_count;
                    self.open_count *= usize::from(self.expects_answer);
                }
                Event::Token { choice, id, finish, .. } => {
                    self.answers[choice].push(id);
                    self.open_count -= usize::from(finish.is_some());
                }
                Event::Failed(_) => self.open_count = 0,
            }
        }
        self.open_count == 0
    }
}

/// Cold, undrafted and unchunked.
fn answer_alone(seed: u64) -> Vec<Vec<u32>> {
    let limits = StepLimits { prefill_chunk_size: 999, token_budget: 9999, max_speculative_tokens: 0, ..LIMITS };
    let mut simulation = Simulation::new(200, limits);
    let mut client = simulation.send(seed, generate_request(seed));
    simulation.run_until_done(&mut client);
    client.answers
}

#[test]
fn random_traffic_changes_no_answer_and_leaks_no_page() {
    let [mut hit_count, mut preemption_count, mut draft_count, mut shared_pass_count] = [0; 4];
    // The smallest pool holds one full context and the spare block.
    for (run, page_count) in [28, 28, 31, 40, 40, 64, 64, 400].into_iter().enumerate() {
        let mut rng = StdRng::seed_from_u64(run as u64);
        let mut simulation = Simulation::new(page_count, LIMITS);
        let mut seeds = (0..150).map(|index| 1000 * run as u64 + index).peekable();
        let mut clients: Vec<Client> = Vec::new();
        for step in 0.. {
            assert!(step < 100_000, "the scheduler is stuck");
            let arrival_count = if rng.random_ratio(1, 24) { rng.random_range(1..4) } else { 0 };
            clients
                .extend(seeds.by_ref().take(arrival_count).map(|seed| simulation.send(seed, generate_request(seed))));
            if !clients.is_empty() && rng.random_ratio(1, 60) {
                clients.swap_remove(rng.random_range(0..clients.len()));
            }
            simulation.run_step();
            for client in clients.extract_if(.., Client::is_done) {
                assert_eq!(client.answers, answer_alone(client.seed), "request {}", client.seed);
                hit_count += u64::from(client.cached_token_count > 0);
            }
            if seeds.peek().is_none() && simulation.scheduler.is_idle() {
                break;
            }
        }
        assert!(clients.is_empty(), "a request never ended");
        let Simulation { scheduler: Scheduler { mut cache, metrics, .. }, runner } = simulation;
        cache.evict_all();
        assert_eq!((cache.pool.count_in_use(), cache.pool.count_free()), (0, page_count));
        assert!(runner.prefills.is_empty(), "a prefill's state was leaked");
        draft_count += metrics.get_draft_count("accepted").min(metrics.get_draft_count("rejected"));
        preemption_count += metrics.preemptions.get();
        shared_pass_count += runner.shared_pass_count as u64;
    }
    let counts = [hit_count, preemption_count, draft_count, shared_pass_count];
    assert!(
        counts.iter().zip([100, 20, 100, 20]).all(|(&count, least)| count > least),
        "too little was tried: {counts:?}"
    );
}

fn create_plain_request(token: u32, length: usize) -> Request {
    Request::new(vec![token; length], None, [0; 32])
}

#[test]
fn short_prompts_and_decode_rows_share_one_pass() {
    let mut simulation = Simulation::new(200, LIMITS);
    let _running = simulation.send(0, Request { max_tokens: 99, ..create_plain_request(1, 5) });
    simulation.run_step();
    let mut clients = [2, 3, 4].map(|token| simulation.send(0, create_plain_request(token, 16)));
    let step = simulation.run_step();
    assert_eq!((step.prefills.len(), step.decodes.len()), (3, 1));
    assert!(clients.iter_mut().all(Client::is_done));
}

#[test]
fn a_short_prompt_overtakes_long_ones() {
    let mut simulation = Simulation::new(200, LIMITS);
    let mut clients =
        [(1, 300), (2, 300), (3, 5)].map(|(token, length)| simulation.send(0, create_plain_request(token, length)));
    simulation.run_until_done(&mut clients[2]);
    assert!(!clients[1].is_done());
}

#[test]
fn endless_short_prompts_do_not_starve_a_long_one() {
    let mut simulation = Simulation::new(28, LIMITS);
    let mut others = vec![simulation.send(0, create_plain_request(1, 100))];
    let mut long = simulation.send(0, create_plain_request(2, MAX_MODEL_LEN - 1));
    for _ in 0..60 {
        others.push(simulation.send(0, create_plain_request(3, 5)));
        simulation.run_step();
    }
    assert!(long.is_done());
}

#[test]
fn every_choice_counts_against_the_cap() {
    let mut simulation = Simulation::new(4000, LIMITS);
    let create_request = |_| {
        let samplers = (0..15).map(|seed| Sampler::new(SamplingParams::GREEDY, seed, None)).collect();
        Request { samplers, max_tokens: 30, ..create_plain_request(1, 5) }
    };
    let mut clients: Vec<Client> = (0..20).map(create_request).map(|request| simulation.send(0, request)).collect();
    let mut peak_count = 0;
    while !clients.iter_mut().all(Client::is_done) {
        simulation.run_step();
        peak_count = peak_count.max(simulation.scheduler.running.len());
    }
    assert_eq!(peak_count, MAX_RUNNING / 15 * 15);
}

#[test]
fn suffixes_of_a_cached_prefix_need_only_their_own_rows() {
    let mut simulation = Simulation::new(400, LIMITS);
    let mut first = simulation.send(0, create_plain_request(1, 320));
    simulation.run_until_done(&mut first);
    let create_request = |token| Request::new([vec![1; 320], vec![token; 4]].concat(), None, [0; 32]);
    let _clients: Vec<Client> = (2..9).map(|token| simulation.send(0, create_request(token))).collect();
    let step = simulation.run_step();
    let row_counts: Vec<_> =
        step.prefills.iter().map(|prefill| prefill.plan.get_computed_positions(LAYER_COUNT).len()).collect();
    assert_eq!(row_counts, [4; 7]);
}

#[test]
fn a_failed_step_recomputes_no_other_sequence() {
    let create_request = |prompt| Request { max_tokens: 60, ..Request::new(prompt, None, [0; 32]) };
    let mut simulation = Simulation::new(200, StepLimits { max_speculative_tokens: 0, ..LIMITS });
    simulation.runner.failing_position = Some(110);
    let mut healthy = simulation.send(0, create_request(vec![3; 10]));
    let mut faulty = simulation.send(0, create_request(vec![4; 100]));
    while healthy.answers[0].len() < 20 {
        assert!(!healthy.is_done());
        simulation.run_step();
    }
    assert!(faulty.is_done() && faulty.answers[0].len() == 11);
    let mut poisoned = simulation.send(0, create_request(vec![POISON; 10]));
    while !healthy.is_done() {
        assert!(simulation.run_step().prefills.iter().all(|prefill| prefill.plan.tokens[0] == POISON));
    }
    assert!(poisoned.is_done() && healthy.answers[0].len() == 60);
    assert_eq!(simulation.scheduler.next_id, 4, "only the poisoned prompt is prefilled twice");
}
