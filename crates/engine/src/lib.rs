//! Runs many requests on one model. One thread repeats `schedule`, `execute` and `update`, and channels reach it.
//! A scorer model has a thread of its own, with another scheduler.

mod cache;
mod draft;
mod engine;
mod failure;
mod metrics;
mod queue;
mod request;
mod sampler;
mod scheduler;
mod scoring;
mod sequence;
mod tasks;
mod worker;

pub use dsas_kernels::Logprobs;
pub use engine::Engine;
pub use failure::Failure;
pub use metrics::EngineMetrics;
pub use queue::{Overloaded, Queue, QueueLimits, QueuePermit};
pub use request::{CacheScope, Continuation, Event, EventReceiver, Finish, PauseHandler, PrefillResult, Request};
pub use sampler::{Sampler, SamplingParams};
pub use scoring::{Chunk, MIN_SCORER_BLOCKS, ScoringEngine, ScoringRequest, ScoringResult};
pub use worker::{DeviceLock, Load};
