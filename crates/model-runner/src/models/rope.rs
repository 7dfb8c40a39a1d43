//! Rotary frequencies, with the scalings of the supported families.

use std::f32::consts::TAU;

use serde_json::Value;

#[derive(Clone, Debug)]
pub struct Rotary {
    pub frequencies: Vec<f32>,
    pub scale: f32,
    /// The positions that the scaling covers.
    pub context: usize,
}

impl Rotary {
    /// Reads `rope_scaling`, or `rope_parameters` as transformers 5 writes it. A GGUF file adds `divisors`, one a frequency.
    pub fn parse(config: &Value, head_size: usize, default_theta: f32, context: usize) -> Result<Self, String> {
        let settings = &config[if config["rope_scaling"].is_null() { "rope_parameters" } else { "rope_scaling" }];
        let sources = [settings, &config["rope_parameters"], config];
        let number = |key: &str| sources.iter().find_map(|source| source[key].as_f64()).map(|value| value as f32);
        let kind = settings["rope_type"].as_str().or(settings["type"].as_str()).unwrap_or("default");
        let required = |key: &str| number(key).ok_or_else(|| format!("rope scaling {kind} lacks {key}"));
        if let Some(factor) = number("partial_rotary_factor").filter(|&factor| factor != 1.0) {
            return Err(format!("partial_rotary_factor ({factor}) must be 1"));
        }
        for key in ["rope_theta", "factor"] {
            if let Some(value) = number(key).filter(|&value| value <= 0.0) {
                return Err(format!("{key} ({value}) must be above 0"));
            }
        }

        let theta = number("rope_theta").unwrap_or(default_theta);
        let divisor = |pair: usize| settings["divisors"][pair].as_f64().unwrap_or(1.0) as f32;
        let plain =
            (0..head_size / 2).map(|pair| 1.0 / theta.powf((2 * pair) as f32 / head_size as f32) / divisor(pair));
        let trained = number("original_max_position_embeddings").unwrap_or(context as f32);
        // Every scaling slows some frequencies by a factor; `share` says how far, from 0 to 1.
        let slowed = |factor: f32, share: &dyn Fn(usize, f32) -> f32| {
            let blend = |(pair, frequency): (usize, f32)| {
                let share = share(pair, frequency).clamp(0.0, 1.0);
                frequency / factor * share + frequency * (1.0 - share)
            };
            plain.clone().enumerate().map(blend).collect()
        };
        let unscaled = |frequencies| Self { frequencies, scale: 1.0, context };
        match kind {
            "default" => Ok(unscaled(plain.clone().collect())),
            "linear" => Ok(unscaled(slowed(required("factor")?, &|_, _| 1.0))),
            "llama3" => {
                let low = required("low_freq_factor")?;
                let high = required("high_freq_factor")?;
                let share = |_, frequency: f32| (high - trained * frequency / TAU) / (high - low);
                Ok(unscaled(slowed(required("factor")?, &share)))
            }
            "yarn" => {
                let factor = number("factor").unwrap_or(context as f32 / trained);
                let pair_turning = |turns: f32| head_size as f32 * (trained / (turns * TAU)).ln() / (2.0 * theta.ln());
                let mut first = pair_turning(number("beta_fast").unwrap_or(32.0));
                let mut last = pair_turning(number("beta_slow").unwrap_or(1.0));
                if settings["truncate"] != false {
                    (first, last) = (first.floor(), last.ceil());
                }
                (first, last) = (first.max(0.0), last.min(head_size as f32 - 1.0));
                let gain = |weight: f32| 0.1 * weight * factor.max(1.0).ln() + 1.0;
                let scale = match (number("mscale"), number("mscale_all_dim")) {
                    (Some(own), Some(all)) if own != 0.0 && all != 0.0 => gain(own) / gain(all),
                    _ => gain(1.0),
                };
                Ok(Self {
                    frequencies: slowed(factor, &|pair, _| (pair as f32 - first) / (last - first).max(0.001)),
                    scale: number("attention_factor").unwrap_or(scale),
                    context: context.max((trained * factor) as usize),
                })
            }
            _ => Err(format!("unsupported rope scaling {kind}; the supported ones are linear, llama3 and yarn")),
        }
    }
}
