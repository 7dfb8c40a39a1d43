//! SmolLM2-135M against the results of `tests/reference/dsas_reference.py`.

mod common;

use std::sync::Arc;

use common::{create_decode, create_input, get_logprobs, load_runner};
use dsas_kernels::SamplingInput;
use dsas_method::Spans;
use dsas_model_runner::*;
use serde::Deserialize;

#[derive(Deserialize)]
struct Vectors {
    model: String,
    model_cases: Vec<Case>,
}

#[derive(Deserialize)]
struct Case {
    name: String,
    tokens: Vec<u32>,
    spans: CaseSpans,
    dsas: Option<dsas_method::SteeringParams>,
    expected: Expected,
}

#[derive(Deserialize)]
struct CaseSpans {
    paragraphs: Vec<(usize, usize)>,
    question: (usize, usize),
}

#[derive(Deserialize)]
struct Expected {
    layers: Vec<Layer>,
    top_tokens: Vec<usize>,
    top_logprobs: Vec<f64>,
    greedy: Vec<u32>,
}

#[derive(Deserialize)]
struct Layer {
    layer: usize,
    gates: Vec<f64>,
}

fn load(dtype: DType) -> (Runner, Vec<Case>) {
    let vectors: Vectors = serde_json::from_str(include_str!("../../../tests/reference/vectors.json")).unwrap();
    assert_eq!(vectors.model_cases.len(), 10);
    (load_runner(&vectors.model, dtype), vectors.model_cases)
}

/// The whole prompt in one step.
fn create_prefill(runner: &Runner, case: &Case, pages: &[Page]) -> ScheduledPrefill {
    let CaseSpans { paragraphs, question } = &case.spans;
    let length = case.tokens.len();
    let layer_count = runner.capacity.layer_count;
    let paragraphs = paragraphs.iter().map(|&(start, end)| start..end).collect();
    let steering = Steering {
        spans: Spans { paragraphs, question: question.0..question.1, length },
        mode: case.dsas.map_or(SteeringMode::Plain, SteeringMode::Paper),
        features: FeatureSet::QuestionAttention,
        study_top_k: None,
    };
    let create_segment = |layer| PrefillSegment {
        layers: layer..layer + 1,
        stored: 0..length,
        probes: steering.list_probes(layer, layer_count).collect(),
        advanced: 0..length,
    };
    ScheduledPrefill {
        id: pages[0].into(),
        segments: (0..layer_count).map(create_segment).collect(),
        plan: Arc::new(PrefillPlan {
            tokens: case.tokens.clone(),
            steering: Some(Arc::new(steering)),
            boundary: layer_count,
            ..PrefillPlan::default()
        }),
        block_table: Arc::new(pages.to_vec()),
        deferred_gates: None,
        sampling_inputs: Some(vec![create_input(runner)]),
    }
}

fn unpack_prefill(output: PrefillOutput) -> (Evidence, ModelOutput) {
    let PrefillOutput::Finished { evidence, mut outputs } = output else { panic!("the prefill is not finished") };
    (evidence, outputs.remove(0))
}

fn run_prefill(runner: &mut Runner, case: &Case, pages: &[Page]) -> (Evidence, ModelOutput) {
    let step = SchedulerOutput { prefills: vec![create_prefill(runner, case, pages)], ..SchedulerOutput::default() };
    unpack_prefill(runner.execute(&step).unwrap().prefills.remove(0))
}

fn run_decode(runner: &mut Runner, decode: ScheduledDecode) -> Vec<ModelOutput> {
    runner.execute(&SchedulerOutput { decodes: vec![decode], ..SchedulerOutput::default() }).unwrap().decodes.remove(0)
}

/// The differences from the reference in each gate, and the largest in the top 20 log-probabilities.
fn compute_errors(case: &Case, (evidence, output): &(Evidence, ModelOutput)) -> (Vec<f64>, f64) {
    let layers = &case.expected.layers;
    assert!(evidence.layers.iter().map(|layer| layer.layer).eq(layers.iter().map(|layer| layer.layer)));
    let gates =
        evidence.layers.iter().zip(layers).flat_map(|(actual, expected)| actual.gates.iter().zip(&expected.gates));
    let actual = get_logprobs(output);
    let logprobs = case.expected.top_tokens.iter().zip(&case.expected.top_logprobs);
    let logprobs = logprobs.map(|(&token, expected)| (f64::from(actual[token]) - expected).abs());
    (gates.map(|(actual, expected)| (actual - expected).abs()).collect(), logprobs.fold(0.0, f64::max))
}

#[test]
fn f32_matches_every_case() {
    let (mut runner, cases) = load(DType::F32);
    let pages: Vec<Page> = (0..runner.capacity.page_count as Page).rev().collect();
    for case in &cases {
        let prefilled = run_prefill(&mut runner, case, &pages);
        let (gates, logprobs) = compute_errors(case, &prefilled);
        let gates = gates.into_iter().fold(0.0, f64::max);
        println!("{}: gates {gates:.1e}, log-probabilities {logprobs:.1e}", case.name);
        assert!(gates < 1e-3 && logprobs < 2e-3, "{}", case.name);

        let mut greedy = vec![prefilled.1.token.unwrap().id];
        while greedy.len() < case.expected.greedy.len() {
            let position = case.tokens.len() + greedy.len() - 1;
            let decode = create_decode(&greedy[greedy.len() - 1..], position, &pages, &SamplingInput::GREEDY);
            greedy.push(run_decode(&mut runner, decode).remove(0).token.unwrap().id);
        }
        assert_eq!(greedy, case.expected.greedy, "{}", case.name);
    }
}

#[test]
fn bf16_stays_within_its_tolerance() {
    let (mut runner, cases) = load(DType::BF16);
    let pages: Vec<Page> = (0..runner.capacity.page_count as Page).collect();
    let mut gates = Vec::new();
    for case in &cases {
        let (errors, logprobs) = compute_errors(case, &run_prefill(&mut runner, case, &pages));
        println!(
            "{}: gates {:.1e}, log-probabilities {logprobs:.1e}",
            case.name,
            errors.iter().copied().fold(0.0, f64::max)
        );
        assert!(logprobs < 0.3, "{}", case.name);
        gates.extend(errors);
    }
    // Rounding can swap two close ranks, which moves their gates a long way.
    let flipped = gates.iter().filter(|&&error| error > 0.02).count();
    println!("{flipped} of {} gates are off by more than 0.02", gates.len());
    assert!(flipped * 20 < gates.len());
}

#[test]
fn a_shared_pass_equals_separate_passes() {
    let (mut runner, cases) = load(DType::BF16);
    let pages: Vec<Page> = (0..runner.capacity.page_count as Page).collect();
    let tables: Vec<&[Page]> = pages.chunks(pages.len() / 3).collect();
    let pair = [false, true].map(|is_steered| cases.iter().find(|case| case.dsas.is_some() == is_steered).unwrap());
    let input = create_input(&runner);
    let decode = || create_decode(&pair[0].tokens[9..20], 0, tables[2], &input);
    let expected_prefills = pair.map(|case| run_prefill(&mut runner, case, &pages).1);
    let expected_decode = run_decode(&mut runner, decode());

    let prefills = pair.iter().zip(&tables).map(|(case, pages)| create_prefill(&runner, case, pages)).collect();
    let output =
        runner.execute(&SchedulerOutput { prefills, decodes: vec![decode()], ..SchedulerOutput::default() }).unwrap();
    assert!(output.prefills.into_iter().map(|output| unpack_prefill(output).1).eq(expected_prefills));
    assert!(output.decodes == [expected_decode]);
}
