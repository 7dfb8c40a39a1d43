//! Profiles as files.

use std::path::Path;

use anyhow::{Result, anyhow};
use dsas_method::focus::Profile;
use dsas_pipeline::{ProfileFile, parse_profile};

pub fn read_profile(path: &Path) -> Result<ProfileFile> {
    let profile = parse_profile(&crate::text::read(path)?);
    Ok((path.into(), profile.map_err(|error| anyhow!("cannot use the profile {}: {error}", path.display()))?))
}

/// Replaces the file in one step, so that no reader finds half of it.
pub fn write_profile(path: &Path, profile: &Profile) -> Result<()> {
    let temporary_path = path.with_added_extension("part");
    let written = std::fs::write(&temporary_path, serde_json::to_string(profile)? + "\n")
        .and_then(|()| std::fs::rename(&temporary_path, path));
    written.map_err(|error| anyhow!("cannot write {}: {error}", path.display()))
}
