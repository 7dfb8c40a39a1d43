//! A request's choice of mode and parameters.

use dsas_method::SteeringParams;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::error::PipelineError;
use crate::model::LoadedModel;

/// Why a model lacks [`Mode::Focus`].
pub const FOCUS_UNAVAILABLE: &str =
    "the model has no profile for --scorer self; leave that flag out, or pass --profile from `dsas calibrate`";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    Off,
    Paper,
    Focus,
}

impl Mode {
    pub const ALL: [Self; 3] = [Self::Off, Self::Paper, Self::Focus];

    pub fn name(self) -> &'static str {
        match self {
            Self::Off => "off",
            Self::Paper => "paper",
            Self::Focus => "focus",
        }
    }
}

#[derive(Clone, Copy)]
pub struct SelectionOptions {
    pub mode: Mode,
    pub params: SteeringParams,
    /// Whether to report each steered layer.
    pub explain: bool,
    /// Whether to report where attention went.
    pub attention: bool,
}

impl SelectionOptions {
    pub(super) fn validate_params(&self) -> Result<(), PipelineError> {
        self.params.validate().map_err(|error| {
            PipelineError::invalid(format!("dsas.{}", error.name), format!("must be {}", error.expected))
        })
    }

    pub(crate) fn validate(&self, model: &LoadedModel) -> Result<(), PipelineError> {
        self.validate_params()?;
        if !model.list_modes().contains(&self.mode) {
            return Err(PipelineError::invalid("dsas.mode", format!("is `focus`, but {FOCUS_UNAVAILABLE}")));
        }
        Ok(())
    }
}

impl LoadedModel {
    pub fn list_modes(&self) -> Vec<Mode> {
        let has_focus = self.scorer.is_some() || self.profile.is_some();
        Mode::ALL.into_iter().filter(|&mode| mode != Mode::Focus || has_focus).collect()
    }

    pub fn get_default_mode(&self) -> Mode {
        let gain = self.profile.as_ref().and_then(|profile| profile.gain);
        if gain.is_some_and(|gain| gain > 0.0) { Mode::Focus } else { Mode::Paper }
    }
}
