//! CPU-bound work with bounded concurrency.

use std::sync::Arc;

use tokio::sync::Semaphore;

use crate::error::PipelineError;

/// Requests parsed and tokenized at once. More would only take memory and cores from the model.
pub const PROMPT_CONCURRENCY: usize = 4;

pub struct BlockingPool(Arc<Semaphore>);

impl BlockingPool {
    pub fn new(concurrency: usize) -> Self {
        Self(Arc::new(Semaphore::new(concurrency)))
    }

    /// `work` never runs if the future is dropped while it waits for a permit.
    pub async fn run<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> Result<T, PipelineError> {
        let permit = self.0.clone().acquire_owned().await;
        let task = tokio::task::spawn_blocking(move || {
            let _permit = permit;
            work()
        });
        task.await.map_err(|_| PipelineError::Internal("The request could not be prepared.".into()))
    }
}
