use dsas_method::{Factors, Gated, Spans, SteeringParams, flows, gates, key_paragraphs};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, from_value};

#[test]
fn gates_match_the_reference_vectors() {
    let vectors: Value = serde_json::from_str(include_str!("../../../tests/reference/vectors.json")).unwrap();
    let cases = vectors["gate_cases"].as_array().unwrap();
    assert!(cases.len() >= 5);
    for case in cases {
        let numbers = |name: &str| from_value::<Vec<f64>>(case[name].clone()).unwrap();
        let paragraphs: Vec<(usize, usize)> = from_value(case["paragraphs"].clone()).unwrap();
        let length = case["length"].as_u64().unwrap() as usize;
        let spans =
            Spans { paragraphs: paragraphs.iter().map(|&(a, b)| a..b).collect(), question: length - 1..length, length };
        let actual = gates(&numbers("flows"), &spans, &from_value(case.clone()).unwrap());
        assert_eq!(actual.len(), paragraphs.len());
        for (actual, expected) in actual.iter().zip(numbers("gates")) {
            assert!((actual - expected).abs() < 1e-7, "{actual} against {expected}");
        }
    }
}

#[test]
fn a_flow_is_the_mean_of_the_largest_sums() {
    assert_eq!(flows(&[9.0, 1.0, 5.0, 3.0, -2.0], &[1..4, 4..5], 2), [4.0, -2.0]);
}

#[test]
fn the_first_steered_layer_survives_rounding() {
    let steered = |layer_fraction| SteeringParams { layer_fraction, ..SteeringParams::default() }.steered_layers(10);
    assert_eq!([steered(0.9), steered(0.0), steered(1.0), steered(0.25)], [1..10, 10..10, 0..10, 7..10]);
}

fn cases() -> impl Strategy<Value = (Vec<f64>, Spans, SteeringParams)> {
    let flow = prop_oneof![-1e6..1e6, -1e-3..1e-3, Just(0.1), Just(f64::NAN), Just(1e300)];
    let paragraphs = prop::collection::vec((prop_oneof![9 => -1e3..1e3, 1 => flow], 0..3usize, 1..9usize), 1..12);
    (paragraphs, 0.0..=16.0, 0.0..=1.0, any::<[bool; 2]>()).prop_map(|(paragraphs, alpha, beta, [cgw, ras])| {
        let mut end = 0;
        let mut place = |gap: usize, tokens: usize| {
            end += gap + tokens;
            end - tokens..end
        };
        let spans = paragraphs.iter().map(|&(_, gap, tokens)| place(gap, tokens)).collect();
        let question = place(1, 3);
        let spans = Spans { paragraphs: spans, length: question.end + 2, question };
        (
            paragraphs.iter().map(|p| p.0).collect(),
            spans,
            SteeringParams { alpha, beta, cgw, ras, ..SteeringParams::default() },
        )
    })
}

fn get_factor(factors: Factors, row: usize, column: usize) -> f32 {
    let mut scores = vec![1.0; column + 1];
    factors.steer_row(&mut scores, row);
    scores[column]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn gates_lie_between_beta_and_one((flows, spans, params) in cases()) {
        for gate in gates(&flows, &spans, &params) {
            prop_assert!((params.beta..=1.0).contains(&gate), "{gate}");
        }
    }

    #[test]
    fn beta_one_changes_no_score((flows, spans, params) in cases()) {
        let params = SteeringParams { beta: 1.0, ..params };
        let table = Factors::table(&gates(&flows, &spans, &params), &spans, &params, Gated::Score, spans.length);
        let factors = Factors::new(&table, Gated::Score);
        prop_assert!((0..spans.length).all(|row| (0..=row).all(|column| get_factor(factors, row, column) == 1.0)));
    }

    #[test]
    fn the_table_follows_the_papers_rules((flows, spans, params) in cases()) {
        let gates = gates(&flows, &spans, &params);
        let key = key_paragraphs(&gates);
        let table = Factors::table(&gates, &spans, &params, Gated::Score, spans.length);
        let paragraph = |position| spans.paragraphs.iter().position(|span| span.contains(&position));
        for row in 0..spans.length + 2 {
            let asks = spans.question.contains(&row) || row == spans.target();
            for column in 0..=row {
                let expected = match (paragraph(row), paragraph(column)) {
                    (None, Some(c)) if asks && params.cgw => gates[c],
                    (Some(r), Some(c)) if params.ras && key[r] != key[c] => gates[r].min(gates[c]),
                    _ => 1.0,
                };
                prop_assert_eq!(get_factor(Factors::new(&table, Gated::Score), row, column), expected as f32);
            }
        }
    }
}
