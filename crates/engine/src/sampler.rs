//! A choice's sampling state, and the stateless inputs that the backend samples from.

use std::collections::{HashMap, HashSet};

use dsas_kernels::{SamplingInput, Truncation};
use llguidance::Matcher;

use crate::failure::{Failure, get_first_line};

/// An odd stride between the seeds of a choice's tokens.
const SEED_STRIDE: u64 = 0xd1b5_4a32_d192_ed03;

#[derive(Clone, Debug)]
pub struct SamplingParams {
    pub temperature: f32,
    pub top_p: f32,
    /// 0 keeps every token.
    pub top_k: usize,
    pub min_p: f32,
    pub presence_penalty: f32,
    pub frequency_penalty: f32,
    /// Unlike the other two penalties, this one counts the prompt too.
    pub repetition_penalty: f32,
    /// Token ids inside the vocabulary, and what to add to their logits.
    pub logit_bias: Vec<(u32, f32)>,
    /// How many alternatives to report, if log-probabilities are requested.
    pub logprobs: Option<usize>,
}

impl SamplingParams {
    pub const GREEDY: Self = Self {
        temperature: 0.0,
        top_p: 1.0,
        top_k: 0,
        min_p: 0.0,
        presence_penalty: 0.0,
        frequency_penalty: 0.0,
        repetition_penalty: 1.0,
        logit_bias: Vec::new(),
        logprobs: None,
    };
}

pub struct Sampler {
    params: SamplingParams,
    state: SamplerState,
    /// The distinct tokens among the first `history_length` of the history, for `repetition_penalty`.
    history_tokens: HashSet<u32>,
    history_length: usize,
}

/// What each generated token changes.
#[derive(Clone)]
struct SamplerState {
    /// A token's seed depends only on its index, so a draft samples what plain decoding would.
    seed: u64,
    grammar: Option<Matcher>,
    /// Empty unless a presence or frequency penalty is set.
    generated_counts: HashMap<u32, f32>,
}

impl SamplerState {
    fn accept_token(&mut self, token: u32, params: &SamplingParams) -> Result<(), Failure> {
        self.seed = self.seed.wrapping_add(SEED_STRIDE);
        if params.presence_penalty != 0.0 || params.frequency_penalty != 0.0 {
            *self.generated_counts.entry(token).or_default() += 1.0;
        }
        match self.grammar.as_mut().filter(|grammar| !grammar.is_stopped()) {
            Some(grammar) => grammar.consume_token(token).map_err(|error| Failure::Grammar(get_first_line(error))),
            None => Ok(()),
        }
    }

    fn create_input(&mut self, params: &SamplingParams, repeated_tokens: Vec<u32>) -> Result<SamplingInput, Failure> {
        let &SamplingParams { temperature, top_k, top_p, min_p, presence_penalty, frequency_penalty, .. } = params;
        let mask = self.grammar.as_mut().map(Matcher::compute_mask_or_eos).transpose();
        let mask = mask.map_err(|error| Failure::Grammar(get_first_line(error)))?;
        let penalties = self
            .generated_counts
            .iter()
            .map(|(&token, count)| (token, -(presence_penalty + frequency_penalty * count)));
        Ok(SamplingInput {
            temperature,
            truncation: Truncation { top_k, top_p, min_p },
            seed: self.seed,
            repetition_penalty: params.repetition_penalty,
            repeated_tokens,
            logit_offsets: penalties.chain(params.logit_bias.iter().copied()).collect(),
            allowed_tokens: mask.map(|mask| mask.as_slice().to_vec()),
            logprob_count: params.logprobs,
        })
    }
}

impl Sampler {
    pub fn new(params: SamplingParams, seed: u64, grammar: Option<Matcher>) -> Self {
        let state = SamplerState { seed, grammar, generated_counts: HashMap::new() };
        Self { params, state, history_tokens: HashSet::new(), history_length: 0 }
    }

    /// The input for the token after `history`, and one after each token of `draft` for as long as the grammar allows
    /// them. `history` must extend that of the previous call.
    pub fn prepare_inputs(&mut self, history: &[u32], draft: &[u32]) -> Result<Vec<SamplingInput>, Failure> {
        let penalises_repetition = self.params.repetition_penalty != 1.0;
        if penalises_repetition {
            self.history_tokens.extend(&history[self.history_length..]);
            self.history_length = history.len();
        }
        let mut repeated_tokens = Vec::from_iter(self.history_tokens.iter().copied());
        let mut inputs = vec![self.state.create_input(&self.params, repeated_tokens.clone())?];
        let mut draft_state = None;
        for &token in draft {
            if !inputs[inputs.len() - 1].allows(token) {
                break;
            }
            if penalises_repetition && !repeated_tokens.contains(&token) {
                repeated_tokens.push(token);
            }
            let state = draft_state.get_or_insert_with(|| self.state.clone());
            let input = state
                .accept_token(token, &self.params)
                .and_then(|()| state.create_input(&self.params, repeated_tokens.clone()));
            let Ok(input) = input else { break };
            inputs.push(input);
        }
        Ok(inputs)
    }

    pub fn accept_token(&mut self, token: u32) -> Result<(), Failure> {
        self.state.accept_token(token, &self.params)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sample(sampler: &mut Sampler, logits: &[f32], history: &[u32]) -> Option<u32> {
        let token = sampler.prepare_inputs(history, &[]).unwrap()[0].sample_on_host(logits).unwrap()?.id;
        sampler.accept_token(token).unwrap();
        Some(token)
    }

    /// How often each of four tokens, of probabilities 0.1, 0.5, 0.25 and 0.15, is drawn in 4,000 tries.
    fn shares(settings: SamplingParams) -> [f32; 4] {
        let mut sampler = Sampler::new(settings, 1, None);
        let mut shares = [0.0; 4];
        for _ in 0..4000 {
            shares[sample(&mut sampler, &[0.1, 0.5, 0.25, 0.15].map(f32::ln), &[1]).unwrap() as usize] += 1.0 / 4000.0;
        }
        shares
    }

    #[test]
    fn each_setting_shapes_the_distribution() {
        let warm = || SamplingParams { temperature: 1.0, ..SamplingParams::GREEDY };
        let best_two = [0.0, 0.667, 0.333, 0.0];
        let cases = [
            (warm(), [0.1, 0.5, 0.25, 0.15]),
            (SamplingParams { temperature: 0.5, ..warm() }, [0.029, 0.725, 0.181, 0.065]),
            (SamplingParams { temperature: 1e-5, ..warm() }, [0.0, 1.0, 0.0, 0.0]),
            (SamplingParams { top_k: 2, ..warm() }, best_two),
            (SamplingParams { top_p: 0.7, ..warm() }, best_two),
            (SamplingParams { top_p: 0.0, ..warm() }, [0.0, 1.0, 0.0, 0.0]),
            (SamplingParams { min_p: 0.4, ..warm() }, best_two),
            (SamplingParams { logit_bias: vec![(1, -100.0)], ..warm() }, [0.2, 0.0, 0.5, 0.3]),
            (SamplingParams { repetition_penalty: 2.0, ..warm() }, [0.133, 0.333, 0.333, 0.2]),
            (SamplingParams { frequency_penalty: 1.0, ..SamplingParams::GREEDY }, [0.25; 4]),
        ];
        for (settings, expected) in cases {
            let actual = shares(settings.clone());
            assert!(actual.iter().zip(expected).all(|(a, b)| (a - b).abs() < 0.025), "{settings:?}: {actual:?}");
        }
    }

    #[test]
    fn a_presence_penalty_applies_once() {
        let mut sampler = Sampler::new(SamplingParams { presence_penalty: 1.0, ..SamplingParams::GREEDY }, 0, None);
        let tokens = [(); 4].map(|()| sample(&mut sampler, &[1.0, 0.5], &[]).unwrap());
        assert_eq!(tokens, [0, 1, 0, 0]);
    }

    #[test]
    fn nan_logits_give_no_token() {
        assert!(sample(&mut Sampler::new(SamplingParams::GREEDY, 0, None), &[0.0, f32::NAN], &[]).is_none());
    }
}
