//! One GGUF file, which may be one split of a model.

use std::collections::HashMap;
use std::fs::File;
use std::io::BufReader;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use candle_core::quantized::gguf_file::{self, Content, TensorInfo};
use serde_json::Value;

use crate::LoadError;
use crate::loader::weights::describe_damage;

pub struct GgufFile {
    pub path: PathBuf,
    pub metadata: Value,
    pub tensors: HashMap<String, TensorInfo>,
    file: File,
    data_start: u64,
}

/// The names of all splits if `name` ends like `-00001-of-00003.gguf`, or else `name` alone.
pub fn get_split_names(name: &str) -> impl Iterator<Item = String> {
    let parse_number = |digits: &str| digits.parse::<u16>().ok().filter(|&number| digits.len() == 5 && number > 0);
    let split = name.strip_suffix(".gguf").and_then(|stem| {
        let (rest, count) = stem.rsplit_once("-of-")?;
        let (prefix, index) = rest.rsplit_once('-')?;
        parse_number(index).and(Some(prefix)).zip(parse_number(count))
    });
    (1..=split.map_or(1, |(_, count)| count)).map(move |index| match split {
        Some((prefix, count)) => format!("{prefix}-{index:05}-of-{count:05}.gguf"),
        None => name.into(),
    })
}

pub fn get_stored_size(info: &TensorInfo) -> usize {
    info.shape.elem_count() / info.ggml_dtype.block_size() * info.ggml_dtype.type_size()
}

impl GgufFile {
    pub fn open(path: &Path) -> Result<Self, LoadError> {
        let file = File::open(path).map_err(|error| LoadError::file(path, error))?;
        let content = Content::read(&mut BufReader::new(&file)).map_err(|error| {
            // candle has no error type for these causes.
            let cause = error.to_string().lines().next().unwrap_or_default().to_owned();
            let problem = match cause.strip_prefix("unknown dtype for tensor ") {
                Some(id) => format!("tensor type {id} is unsupported; use a Q4_0 to Q8_0 or a K quantisation, not IQ"),
                None if cause.contains("magic") => format!("it is not a GGUF file of version 1 to 3 ({cause})"),
                None => describe_damage(cause),
            };
            LoadError::file(path, problem)
        })?;
        let Content { metadata, tensor_infos: tensors, tensor_data_offset: data_start, .. } = content;
        let size = file.metadata().map_err(|error| LoadError::file(path, error))?.len();
        // A split that holds only metadata need not be padded to `data_start`.
        let expected_size = tensors.values().map(|info| data_start + info.offset + get_stored_size(info) as u64).max();
        if let Some(expected_size) = expected_size.filter(|&expected_size| size < expected_size) {
            return Err(LoadError::file(path, describe_damage(format!("it has {size} bytes of {expected_size}"))));
        }
        let metadata = metadata.into_iter().map(|(key, value)| (key, to_json(value))).collect();
        Ok(Self { path: path.into(), metadata, tensors, file, data_start })
    }

    pub fn read_bytes(&self, info: &TensorInfo) -> Result<Vec<u8>, LoadError> {
        let mut bytes = vec![0; get_stored_size(info)];
        let result = self.file.read_exact_at(&mut bytes, self.data_start + info.offset);
        result.map(|()| bytes).map_err(|error| LoadError::file(&self.path, error))
    }
}

fn to_json(value: gguf_file::Value) -> Value {
    use gguf_file::Value::*;
    match value {
        U8(value) => value.into(),
        I8(value) => value.into(),
        U16(value) => value.into(),
        I16(value) => value.into(),
        U32(value) => value.into(),
        I32(value) => value.into(),
        U64(value) => value.into(),
        I64(value) => value.into(),
        F32(value) => value.into(),
        F64(value) => value.into(),
        Bool(value) => value.into(),
        String(value) => value.into(),
        Array(values) => values.into_iter().map(to_json).collect(),
    }
}
