//! Logistic regression with an L2 penalty, for a yes or no and for a choice among several.

use serde::{Deserialize, Serialize};

const NEWTON_STEPS: usize = 30;
const LEAST_PROGRESS: f64 = 1e-3;
const CONJUGATE_STEPS: usize = 40;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Logistic {
    pub bias: f32,
    pub weights: Vec<f32>,
}

/// Options of which at most one is right. Choosing none has a logit of 0.
pub struct Choice<'a> {
    pub rows: &'a [Vec<f32>],
    pub right: Option<usize>,
}

impl<'a> Choice<'a> {
    pub fn yes_or_no(row: &'a Vec<f32>, yes: bool) -> Self {
        Self { rows: std::slice::from_ref(row), right: yes.then_some(0) }
    }
}

/// Each option's probability. What they leave of 1 is that of none.
pub fn compute_probabilities(logits: &[f32]) -> Vec<f64> {
    let total = log_total(logits);
    logits.iter().map(|&logit| (f64::from(logit) - total).exp()).collect()
}

fn log_total(logits: &[f32]) -> f64 {
    let top = logits.iter().copied().fold(0.0, f32::max);
    f64::from(top) + logits.iter().chain([&0.0]).map(|logit| f64::from(logit - top).exp()).sum::<f64>().ln()
}

pub fn sigmoid(logit: f32) -> f32 {
    1.0 / (1.0 + (-logit).exp())
}

/// In lanes, so that the compiler may use vectors.
fn dot(a: &[f32], b: &[f32]) -> f32 {
    let ((a, a_rest), (b, b_rest), mut lanes) = (a.as_chunks::<16>(), b.as_chunks::<16>(), [0.0; 16]);
    for (a, b) in a.iter().zip(b) {
        (0..16).for_each(|lane| lanes[lane] += a[lane] * b[lane]);
    }
    lanes.iter().sum::<f32>() + a_rest.iter().zip(b_rest).map(|(a, b)| a * b).sum::<f32>()
}

fn add(sum: &mut [f32], scale: f32, values: &[f32]) {
    sum.iter_mut().zip(values).for_each(|(sum, value)| *sum += scale * value);
}

impl Logistic {
    pub fn zero(width: usize) -> Self {
        Self { bias: 0.0, weights: vec![0.0; width] }
    }

    pub fn logit(&self, features: &[f32]) -> f32 {
        self.bias + dot(&self.weights, features)
    }

    pub fn logits(&self, rows: &[Vec<f32>]) -> Vec<f32> {
        rows.iter().map(|row| self.logit(row)).collect()
    }

    /// Minimises the summed log loss plus `penalty / 2` times the squared weights of the standardised features.
    pub fn fit(choices: &[Choice], penalty: f32) -> Self {
        let rows = || choices.iter().flat_map(|choice| choice.rows);
        let (width, count) = (choices[0].rows[0].len(), rows().count() as f32);
        let (mut means, mut scales) = (vec![0.0; width], vec![1e-6f32; width]);
        rows().for_each(|row| add(&mut means, 1.0 / count, row));
        for row in rows() {
            (0..width).for_each(|index| scales[index] += (row[index] - means[index]).powi(2) / count);
        }
        scales.iter_mut().for_each(|variance| *variance = variance.sqrt().recip());
        // The bias is the weight of a constant, large enough that the penalty barely holds it back.
        let constant = 10.0 * penalty.sqrt();
        let standardise =
            |row: &Vec<f32>| (0..width).map(|i| (row[i] - means[i]) * scales[i]).chain([constant]).collect();
        let tables: Vec<Vec<Vec<f32>>> =
            choices.iter().map(|choice| choice.rows.iter().map(standardise).collect()).collect();
        let choices: Vec<_> = tables.iter().zip(choices).map(|(rows, choice)| Choice { rows, ..*choice }).collect();

        let mut weights = newton(&choices, penalty);
        let bias = weights.pop().expect("the constant's weight") * constant;
        weights.iter_mut().zip(scales).for_each(|(weight, scale)| *weight *= scale);
        Self { bias: bias - dot(&weights, &means), weights }
    }
}

fn newton(choices: &[Choice], penalty: f32) -> Vec<f32> {
    let along =
        |direction: &[f32], choice: &Choice| choice.rows.iter().map(|row| dot(direction, row)).collect::<Vec<_>>();
    let loss = |weights: &[f32]| {
        let miss = |choice: &Choice| {
            let logits = along(weights, choice);
            log_total(&logits) - choice.right.map_or(0.0, |right| logits[right].into())
        };
        choices.iter().map(miss).sum::<f64>() + f64::from(penalty / 2.0 * dot(weights, weights))
    };
    let mut weights = vec![0.0; choices[0].rows[0].len()];
    for _ in 0..NEWTON_STEPS {
        let predict =
            |choice| compute_probabilities(&along(&weights, choice)).into_iter().map(|chance| chance as f32).collect();
        let predicted: Vec<Vec<f32>> = choices.iter().map(predict).collect();
        let mut descent: Vec<f32> = weights.iter().map(|weight| -penalty * weight).collect();
        for (choice, probabilities) in choices.iter().zip(&predicted) {
            for (index, (row, chance)) in choice.rows.iter().zip(probabilities).enumerate() {
                add(&mut descent, f32::from(choice.right == Some(index)) - chance, row);
            }
        }
        let step = solve(descent, |direction| {
            let mut curved: Vec<f32> = direction.iter().map(|value| penalty * value).collect();
            for (choice, probabilities) in choices.iter().zip(&predicted) {
                let changes = along(direction, choice);
                let mean = dot(probabilities, &changes);
                for ((row, chance), change) in choice.rows.iter().zip(probabilities).zip(changes) {
                    add(&mut curved, chance * (change - mean), row);
                }
            }
            curved
        });
        let before = loss(&weights);
        let mut candidates = (0..10).map(|halvings| {
            let mut candidate = weights.clone();
            add(&mut candidate, 0.5f32.powi(halvings), &step);
            candidate
        });
        match candidates.find(|candidate| loss(candidate) < before - LEAST_PROGRESS) {
            Some(better) => weights = better,
            None => break,
        }
    }
    weights
}

/// The x for which `apply(x)` is about `residual`, by conjugate gradients.
fn solve(mut residual: Vec<f32>, apply: impl Fn(&[f32]) -> Vec<f32>) -> Vec<f32> {
    let (mut solution, mut direction) = (vec![0.0; residual.len()], residual.clone());
    let mut error = dot(&residual, &residual);
    let enough = error * 1e-4;
    for _ in 0..CONJUGATE_STEPS {
        if error <= enough {
            break;
        }
        let applied = apply(&direction);
        let length = error / dot(&direction, &applied);
        add(&mut solution, length, &direction);
        add(&mut residual, -length, &applied);
        let before = std::mem::replace(&mut error, dot(&residual, &residual));
        direction.iter_mut().zip(&residual).for_each(|(value, residual)| *value = residual + error / before * *value);
    }
    solution
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fit_recovers_known_odds() {
        // Of 400 rows, a quarter are true where the feature is 100, and nine tenths where it is 110.
        let (low, high) = (vec![100.0, 7.0], vec![110.0, 7.0]);
        let pair = |i| [Choice::yes_or_no(&low, i % 4 == 0), Choice::yes_or_no(&high, i % 10 != 0)];
        let fitted = Logistic::fit(&(0..400).flat_map(pair).collect::<Vec<_>>(), 0.01);
        let [low, high] = [100.0, 110.0].map(|feature| sigmoid(fitted.logit(&[feature, 7.0])));
        assert!((low - 0.25).abs() < 0.01 && (high - 0.9).abs() < 0.01, "{low} {high}");
    }

    #[test]
    fn the_fit_recovers_the_shares_of_a_choice() {
        let (rows, rights) =
            ([vec![0.0], vec![1.0]], [None, Some(0), Some(0), Some(1), Some(1), Some(1), Some(1), Some(1)]);
        let choices: Vec<_> = rights.repeat(50).into_iter().map(|right| Choice { rows: &rows, right }).collect();
        let found = compute_probabilities(&Logistic::fit(&choices, 0.01).logits(&rows));
        assert!((found[0] - 0.25).abs() < 0.01 && (found[1] - 0.625).abs() < 0.01, "{found:?}");
    }
}
