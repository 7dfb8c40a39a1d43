//! Results that are written as they come, so that a long run can stop and resume.

use std::collections::HashMap;
use std::fs::File;
use std::io::{Read, Write};
use std::path::Path;

use anyhow::{Result, anyhow, bail};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Line<T> {
    version: u32,
    /// A digest of all that the result depends on.
    key: String,
    result: T,
}

/// A file of JSON Lines that only grows.
pub struct ResultCache<T> {
    file: File,
    results: HashMap<String, T>,
}

pub fn compute_key(inputs: &impl Serialize) -> String {
    format!("{:.32x}", Sha256::digest(serde_json::to_vec(inputs).expect("inputs serialise")))
}

/// The key of a result that a model computes. A qualifier is part of it only where it differs from the default (the
/// CPU, and version 1 of the method), so adding one invalidates no stored result.
pub fn compute_model_key(accelerator: Option<&String>, qualifiers: &[String], inputs: &impl Serialize) -> String {
    let method_version = (dsas_method::VERSION != 1).then(|| format!("method {}", dsas_method::VERSION));
    let qualifiers: Vec<_> = accelerator.into_iter().chain(&method_version).chain(qualifiers).collect();
    if qualifiers.is_empty() { compute_key(inputs) } else { compute_key(&(inputs, qualifiers)) }
}

impl<T: Serialize + DeserializeOwned> ResultCache<T> {
    pub fn open(path: &Path) -> Result<Self> {
        Self::load(path).map_err(|error| anyhow!("cannot go on from {}: {error}", path.display()))
    }

    fn load(path: &Path) -> Result<Self> {
        let mut file = File::options().read(true).append(true).create(true).open(path)?;
        file.try_lock().map_err(|_| anyhow!("another run is writing to it"))?;
        let mut bytes = Vec::new();
        let mut results = HashMap::new();
        let mut valid_length = 0;
        file.read_to_end(&mut bytes)?;
        for (number, line) in (1..).zip(bytes.split_inclusive(|&byte| byte == b'\n')) {
            // A run that was killed may have left half a line.
            if !line.ends_with(b"\n") && line.iter().zip(b"{\"version\":").all(|(a, b)| a == b) {
                file.set_len(valid_length)?;
                break;
            }
            match serde_json::from_slice(line) {
                Ok(Line { version: VERSION, key, result }) => results.insert(key, result),
                _ => bail!("line {number} is not a result of this command and version"),
            };
            valid_length += line.len() as u64;
        }
        Ok(Self { file, results })
    }

    pub fn get(&self, key: &str) -> Option<&T> {
        self.results.get(key)
    }

    pub fn add(&mut self, key: String, result: T) -> Result<()> {
        let line = Line { version: VERSION, key, result };
        self.file.write_all((serde_json::to_string(&line)? + "\n").as_bytes())?;
        self.results.insert(line.key, line.result);
        Ok(())
    }
}
