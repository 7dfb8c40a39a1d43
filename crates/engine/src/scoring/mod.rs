//! Runs a scorer model: chunks of text are encoded independently and cached by content, and a query attends to all.

mod cache;
mod request;
mod scheduler;

use dsas_model_runner::{PAGE_TOKENS, Runner};
use tokio::sync::oneshot;

pub use self::request::{Chunk, ScoringRequest, ScoringResult};
use self::scheduler::{ScoringScheduler, Submission};
use crate::failure::Failure;
use crate::worker::{DeviceLock, Load, Worker};

/// The smallest cache that holds a preamble, a query and a document.
pub const MIN_SCORER_BLOCKS: usize = 8;
const MAX_CHUNK_BLOCKS: usize = 12;
/// It bounds the attention probabilities that a query holds at once.
const MAX_WINDOW_BLOCKS: usize = 256;

pub struct ScoringEngine {
    /// The most tokens in a chunk, and in a query.
    pub max_chunk_tokens: usize,
    /// The most blocks in the chunks of one request.
    pub max_window_blocks: usize,
    worker: Worker<Submission>,
}

impl ScoringEngine {
    /// The runner's cache must hold [`MIN_SCORER_BLOCKS`].
    pub fn start(runner: Runner, thread_pool: rayon::ThreadPool, device_lock: DeviceLock) -> Self {
        let block_count = runner.capacity.page_count / runner.capacity.layer_count;
        let max_chunk_blocks = MAX_CHUNK_BLOCKS.min(block_count / 4);
        let scheduler = ScoringScheduler::new(runner.capacity, runner.limits);
        Self {
            max_chunk_tokens: max_chunk_blocks * PAGE_TOKENS,
            max_window_blocks: MAX_WINDOW_BLOCKS.min(block_count - max_chunk_blocks),
            worker: Worker::start(scheduler, runner, thread_pool, device_lock),
        }
    }

    /// Dropping the future cancels the request.
    pub async fn read_features(&self, request: ScoringRequest) -> Result<ScoringResult, Failure> {
        let block_count: usize = request.chunks.iter().map(Chunk::count_blocks).sum();
        assert!(
            block_count <= self.max_window_blocks && request.query.len() <= self.max_chunk_tokens,
            "the request must fit the cache"
        );
        let (reply, receiver) = oneshot::channel();
        self.worker.send(Submission { request, reply });
        receiver.await.unwrap_or_else(|_| Err(Failure::Model("the scorer stopped".into())))
    }

    pub fn get_load(&self) -> Load {
        self.worker.get_load()
    }

    pub async fn wait_until_stopped(&self) {
        self.worker.wait_until_stopped().await;
    }
}
