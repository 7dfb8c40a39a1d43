//! The environment variables of huggingface_hub.

use std::path::PathBuf;
use std::{env, fs};

pub const PUBLIC_ENDPOINT: &str = "https://huggingface.co";

pub struct Settings {
    pub endpoint: String,
    pub token: Option<String>,
    pub cache_directory: PathBuf,
    pub is_offline: bool,
}

/// The first of `names` that is set and not blank.
fn read_variable(names: &[&str]) -> Option<String> {
    names.iter().find_map(|name| trim_to_option(env::var(name).ok()?))
}

fn trim_to_option(text: String) -> Option<String> {
    Some(text.trim().to_owned()).filter(|text| !text.is_empty())
}

fn read_flag(names: &[&str]) -> bool {
    read_variable(names).is_some_and(|value| ["1", "ON", "YES", "TRUE"].contains(&&*value.to_uppercase()))
}

fn read_path(names: &[&str], default: PathBuf) -> PathBuf {
    let path = read_variable(names).map_or(default, PathBuf::from);
    path.strip_prefix("~").map_or(path.clone(), |rest| env::home_dir().unwrap_or_default().join(rest))
}

impl Settings {
    pub fn from_environment() -> Self {
        let home = read_path(&["HF_HOME"], read_path(&["XDG_CACHE_HOME"], "~/.cache".into()).join("huggingface"));
        let token_path = read_path(&["HF_TOKEN_PATH"], home.join("token"));
        let token = read_variable(&["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"])
            .or_else(|| trim_to_option(fs::read_to_string(token_path).ok()?));
        Self {
            endpoint: read_variable(&["HF_ENDPOINT"]).unwrap_or(PUBLIC_ENDPOINT.into()),
            token: token.filter(|_| !read_flag(&["HF_HUB_DISABLE_IMPLICIT_TOKEN"])),
            cache_directory: read_path(&["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"], home.join("hub")),
            is_offline: read_flag(&["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"]),
        }
    }
}
