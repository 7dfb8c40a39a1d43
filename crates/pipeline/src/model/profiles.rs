//! The profile format, and the profiles that are built in.

use std::path::PathBuf;

use anyhow::{Result, anyhow, bail};
use dsas_method::focus::{Identity, Profile};
use serde_json::Value;

const BUILT_IN: [&str; 2] =
    [include_str!("../../profiles/SmolLM2-1.7B-Instruct.json"), include_str!("../../profiles/SmolLM3-3B.json")];
const BUILT_IN_SCORERS: [&str; 2] = [
    include_str!("../../profiles/SmolLM2-360M-Instruct.scorer.json"),
    include_str!("../../profiles/SmolLM2-135M-Instruct.scorer.json"),
];

/// A profile, and its path for messages.
pub type ProfileFile = (PathBuf, Profile);

pub fn parse_profile(text: &str) -> Result<Profile> {
    let json: Value = serde_json::from_str(text)?;
    match json["version"].as_u64() {
        Some(version) if version == u64::from(Profile::VERSION) => Ok(serde_path_to_error::deserialize(json)?),
        Some(version) => bail!("it has format version {version}, and this dsas reads {}", Profile::VERSION),
        None => bail!("it has no `version`, so it is not a profile"),
    }
}

/// A profile that is `given` must fit the model and its role. Otherwise the result is a built-in one that does.
pub fn select_profile(given: Option<ProfileFile>, model: &Identity, is_scorer: bool) -> Result<Option<Profile>> {
    if let Some((path, profile)) = given {
        let checked = match profile.scorer {
            true if !is_scorer => Err("it is a scorer's, so it belongs in --scorer-profile".into()),
            false if is_scorer => Err("it was fitted without --as-scorer, so it belongs in --profile".into()),
            _ => profile.check(model),
        };
        checked.map_err(|error| anyhow!("cannot use the profile {}: {error}", path.display()))?;
        return Ok(Some(profile));
    }
    let texts = if is_scorer { &BUILT_IN_SCORERS[..] } else { &BUILT_IN };
    let profiles = texts.iter().map(|text| parse_profile(text)).collect::<Result<Vec<_>>>()?;
    Ok(profiles.into_iter().find(|profile| profile.check(model).is_ok()))
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_built_in_profiles_are_valid_and_credit_their_data() {
        for text in super::BUILT_IN.into_iter().chain(super::BUILT_IN_SCORERS) {
            let profile = super::parse_profile(text).unwrap();
            assert_eq!(profile.check(&profile.model), Ok(()));
            assert!(profile.fitted_on.contains("CC BY"));
            assert_eq!(profile.scorer, super::BUILT_IN_SCORERS.contains(&text));
            assert!(profile.scorer || profile.gain.is_some(), "focus is the default of {}", profile.model.name);
        }
    }
}
