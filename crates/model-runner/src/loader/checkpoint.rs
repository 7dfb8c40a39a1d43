//! A model: a directory of files, a repository on the hub, or a GGUF file and its splits.

use std::collections::BTreeSet;
use std::path::{Component, Path, PathBuf};

use serde::de::IgnoredAny;
use serde_json::Value;

use crate::loader::gguf::{Gguf, GgufFile, get_split_names};
use crate::loader::hub::Hub;
use crate::loader::safetensors::{Shard, Shards};
use crate::loader::weights::Weights;
use crate::{Config, LoadError};

const WEIGHTS_FILE: &str = "model.safetensors";
const INDEX_FILE: &str = "model.safetensors.index.json";

pub struct Checkpoint {
    name: String,
    storage: Storage,
    /// It stands in for all other files.
    gguf: Option<Gguf>,
}

enum Storage {
    Directory(PathBuf),
    Hub(Box<Hub>),
}

impl Checkpoint {
    /// `name` is a directory or a `.gguf` file or, failing that, `owner/name` or `owner/name/file.gguf` on the hub.
    pub fn open(name: &str, revision: Option<&str>) -> Result<Self, LoadError> {
        let path = Path::new(name);
        let is_gguf = name.ends_with(".gguf") && !path.is_dir();
        let is_on_hub = is_inside(path) && !path.exists();
        let open_hub = |model_id: &str| Storage::Hub(Hub::new(model_id, revision.unwrap_or("main")).into());
        let (storage, gguf_name) = match name.splitn(3, '/').collect::<Vec<_>>()[..] {
            _ if path.is_dir() => (Storage::Directory(path.into()), None),
            [owner, model, file] if is_gguf && is_on_hub => (open_hub(&format!("{owner}/{model}")), Some(file)),
            _ if is_gguf => (Storage::Directory(PathBuf::new()), Some(name)),
            [_] | [_, _] if is_on_hub => (open_hub(name), None),
            _ => {
                let problem = format!("model {name} is neither a folder nor a hub id such as owner/name");
                return Err(LoadError::Missing(problem));
            }
        };
        if let Some(revision) = revision {
            if matches!(storage, Storage::Directory(_)) {
                return Err(LoadError::Missing(format!(
                    "--revision {revision} needs a hub id, but {name} is a local path"
                )));
            } else if revision.is_empty() || !is_inside(Path::new(revision)) {
                return Err(LoadError::Missing(format!("--revision `{revision}` is not a branch, a tag or a commit")));
            }
        }
        let mut checkpoint = Self { name: name.into(), storage, gguf: None };
        if let Some(gguf_name) = gguf_name {
            let files = get_split_names(gguf_name).map(|name| checkpoint.open_required(&name, GgufFile::open));
            checkpoint.gguf = Some(Gguf::new(files.collect::<Result<_, _>>()?)?);
        }
        Ok(checkpoint)
    }

    pub fn config(&self) -> Result<Config, LoadError> {
        let (json, path) = match &self.gguf {
            Some(gguf) => (gguf.json("config.json")?, gguf.path.clone()),
            None => self.open_required("config.json", |path| Ok((read_json(path)?, path.into())))?,
        };
        let quantised_size = self.gguf.as_ref().and_then(Gguf::quantised_size);
        Ok(Config { quantised_size, ..Config::parse(&json).map_err(|problem| LoadError::file(&path, problem))? })
    }

    /// The text of `tokenizer.json`, and its path for error messages.
    pub fn tokenizer(&self) -> Result<(String, PathBuf), LoadError> {
        if let Some(gguf) = &self.gguf {
            return Ok((gguf.json("tokenizer.json")?.to_string(), gguf.path.clone()));
        }
        self.open_required("tokenizer.json", |path| {
            let text = read_text(path)?;
            parse_json::<IgnoredAny>(path, &text)?;
            Ok((text, path.into()))
        })
    }

    /// An optional text file.
    pub fn text(&self, name: &str) -> Result<Option<String>, LoadError> {
        if self.gguf.is_some() { Ok(None) } else { self.open_optional(name, read_text) }
    }

    /// An optional JSON file, null if absent.
    pub fn json(&self, name: &str) -> Result<Value, LoadError> {
        match &self.gguf {
            Some(gguf) => gguf.json(name),
            None => Ok(self.open_optional(name, read_json)?.unwrap_or_default()),
        }
    }

    pub(crate) fn weights(&self) -> Result<Box<dyn Weights + '_>, LoadError> {
        match &self.gguf {
            Some(gguf) => Ok(Box::new(gguf)),
            None => Ok(Box::new(Shards(self.open_shards()?))),
        }
    }

    fn open_shards(&self) -> Result<Vec<Shard>, LoadError> {
        if self.find_local(INDEX_FILE).is_none()
            && let Some(shard) = self.open_file(WEIGHTS_FILE, Shard::open)?
        {
            return Ok(vec![shard]);
        }
        let missing = || LoadError::Missing(format!("model {} has neither {WEIGHTS_FILE} nor {INDEX_FILE}", self.name));
        let names = self.open_file(INDEX_FILE, read_shard_names)?.ok_or_else(missing)?;
        names.iter().map(|name| self.open_required(name, Shard::open)).collect()
    }

    fn open_required<T>(&self, name: &str, open: impl Fn(&Path) -> Result<T, LoadError>) -> Result<T, LoadError> {
        self.open_file(name, open)?.ok_or_else(|| LoadError::Missing(format!("model {} has no {name}", self.name)))
    }

    /// A hub that cannot be reached does not stop a cached model from starting.
    fn open_optional<T>(
        &self,
        name: &str,
        open: impl Fn(&Path) -> Result<T, LoadError>,
    ) -> Result<Option<T>, LoadError> {
        match self.open_file(name, open) {
            Err(LoadError::Missing(cause))
                if self.find_local(WEIGHTS_FILE).or(self.find_local(INDEX_FILE)).is_some() =>
            {
                tracing::warn!("continuing without {name}: {cause}");
                Ok(None)
            }
            result => result,
        }
    }

    fn open_file<T>(&self, name: &str, open: impl Fn(&Path) -> Result<T, LoadError>) -> Result<Option<T>, LoadError> {
        match &self.storage {
            Storage::Directory(_) => self.find_local(name).map(|path| open(&path)).transpose(),
            Storage::Hub(hub) => hub.open_file(name, open),
        }
    }

    fn find_local(&self, name: &str) -> Option<PathBuf> {
        match &self.storage {
            Storage::Directory(directory) => Some(directory.join(name)).filter(|path| path.is_file()),
            Storage::Hub(hub) => hub.find_cached(name),
        }
    }
}

fn is_inside(path: &Path) -> bool {
    path.components().all(|component| matches!(component, Component::Normal(_)))
}

fn read_text(path: &Path) -> Result<String, LoadError> {
    std::fs::read_to_string(path).map_err(|error| LoadError::file(path, error))
}

fn parse_json<T: serde::de::DeserializeOwned>(path: &Path, text: &str) -> Result<T, LoadError> {
    serde_json::from_str(text).map_err(|error| LoadError::file(path, format!("not valid JSON: {error}")))
}

fn read_json(path: &Path) -> Result<Value, LoadError> {
    parse_json(path, &read_text(path)?)
}

fn read_shard_names(path: &Path) -> Result<BTreeSet<String>, LoadError> {
    let index = read_json(path)?;
    let weight_map = index["weight_map"].as_object().ok_or_else(|| LoadError::file(path, "weight_map is missing"))?;
    let names: BTreeSet<String> = weight_map.values().filter_map(Value::as_str).map(String::from).collect();
    match names.iter().find(|name| !is_inside(Path::new(name))) {
        Some(name) => Err(LoadError::file(path, format!("the shard {name} is outside the model's directory"))),
        None => Ok(names),
    }
}
