//! A checkpoint's tensors, under the names and in the order that transformers gives them.

use candle_core::Tensor;
use dsas_kernels::Matrix;

use crate::LoadError;

/// Tensors are read one at a time. Mapping the files would count them twice in resident memory.
pub trait Weights {
    /// `None` if there is no such tensor; an error if it has another shape.
    fn find(&self, name: &str, shape: &[usize]) -> Result<Option<Matrix>, LoadError>;

    fn get(&self, name: &str, shape: &[usize]) -> Result<Matrix, LoadError> {
        self.find(name, shape)?.ok_or_else(|| LoadError::Missing(format!("the checkpoint has no tensor {name}")))
    }

    fn find_vector(&self, name: &str, length: usize) -> Result<Option<Tensor>, LoadError> {
        Ok(self.find(name, &[length])?.map(|vector| vector.dense()).transpose()?)
    }
}

pub fn describe_damage(cause: impl std::fmt::Display) -> String {
    format!("the file is truncated or corrupt ({cause})")
}
