//! What [`Backend::sample`](crate::Backend::sample) takes and returns, and its implementation on the host.

use std::borrow::Cow;

use candle_core::{DType, Device, Result, Tensor};
use candle_transformers::generation::LogitsProcessor;

pub use crate::host::logits::Truncation;
use crate::host::logits::{are_all_finite, compute_log_sum_exp, find_top_token, find_top_tokens, sample_token};

/// Below this, dividing by the temperature overflows, and sampling is greedy.
const MIN_TEMPERATURE: f32 = 1e-4;

/// All that one token depends on besides its logits. It holds no state, so a device can sample from it.
#[derive(Clone, Debug)]
pub struct SamplingInput {
    pub temperature: f32,
    pub truncation: Truncation,
    pub seed: u64,
    /// It applies to `repeated_tokens`, before `logit_offsets`.
    pub repetition_penalty: f32,
    pub repeated_tokens: Vec<u32>,
    pub logit_offsets: Vec<(u32, f32)>,
    /// One bit for each token.
    pub allowed_tokens: Option<Vec<u32>>,
    /// How many alternatives to report, if log-probabilities are requested.
    pub logprob_count: Option<usize>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct SampledToken {
    pub id: u32,
    pub logprobs: Option<Logprobs>,
}

/// The model's own log-probabilities, before any sampling setting.
#[derive(Clone, Debug, PartialEq)]
pub struct Logprobs {
    pub chosen: f32,
    pub top: Vec<(u32, f32)>,
}

impl SamplingInput {
    pub const GREEDY: Self = Self {
        temperature: 0.0,
        truncation: Truncation { top_k: 0, top_p: 1.0, min_p: 0.0 },
        seed: 0,
        repetition_penalty: 1.0,
        repeated_tokens: Vec::new(),
        logit_offsets: Vec::new(),
        allowed_tokens: None,
        logprob_count: None,
    };

    pub fn allows(&self, token: u32) -> bool {
        let word = self.allowed_tokens.as_ref().and_then(|words| words.get((token / u32::BITS) as usize));
        word.is_none_or(|bits| bits >> (token % u32::BITS) & 1 == 1)
    }

    /// `None` if a logit is not finite.
    pub fn sample_on_host(&self, logits: &[f32]) -> Result<Option<SampledToken>> {
        if !are_all_finite(logits) {
            return Ok(None);
        }
        let id = self.draw_token(&self.adjust_logits(logits))?;
        let logprobs = self.logprob_count.map(|count| {
            let normaliser = compute_log_sum_exp(logits);
            let top =
                find_top_tokens(logits, count).iter().map(|&(token, logit)| (token, logit - normaliser)).collect();
            Logprobs { chosen: logits[id as usize] - normaliser, top }
        });
        Ok(Some(SampledToken { id, logprobs }))
    }

    fn adjust_logits<'a>(&self, logits: &'a [f32]) -> Cow<'a, [f32]> {
        let mut logits = Cow::from(logits);
        for &token in &self.repeated_tokens {
            let logit = &mut logits.to_mut()[token as usize];
            *logit *= if *logit > 0.0 { self.repetition_penalty.recip() } else { self.repetition_penalty };
        }
        for &(token, offset) in &self.logit_offsets {
            logits.to_mut()[token as usize] += offset;
        }
        if let Some(allowed_tokens) = &self.allowed_tokens {
            for (logits, &bits) in logits.to_mut().chunks_mut(u32::BITS as usize).zip(allowed_tokens) {
                match bits {
                    0 => logits.fill(f32::NEG_INFINITY),
                    u32::MAX => {}
                    _ => (0..logits.len())
                        .filter(|bit| bits >> bit & 1 == 0)
                        .for_each(|bit| logits[bit] = f32::NEG_INFINITY),
                }
            }
        }
        logits
    }

    fn draw_token(&self, logits: &[f32]) -> Result<u32> {
        if self.temperature < MIN_TEMPERATURE {
            return Ok(find_top_token(logits));
        }
        let mut processor = LogitsProcessor::new(self.seed, Some(1.0), None);
        sample_token(logits, self.temperature, self.truncation, |weights| {
            let placeholder = Tensor::zeros(weights.len(), DType::F32, &Device::Cpu)?;
            Ok(processor.sample_f(&placeholder, |probabilities| probabilities.copy_from_slice(weights))? as usize)
        })
    }
}
