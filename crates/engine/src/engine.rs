//! The handle that reaches the served model's thread.

use dsas_model_runner::{Capacity, Runner};

use crate::failure::Failure;
use crate::metrics::EngineMetrics;
use crate::queue::{Overloaded, Queue, QueueLimits, QueuePermit};
use crate::request::{Event, EventReceiver, Request, create_channel};
use crate::scheduler::Scheduler;
use crate::sequence::Sequence;
use crate::worker::{DeviceLock, Load, Worker};

pub struct Engine {
    pub capacity: Capacity,
    pub metrics: EngineMetrics,
    worker: Worker<Sequence>,
    queue: Queue,
}

impl Engine {
    pub fn start(
        runner: Runner,
        thread_pool: rayon::ThreadPool,
        device_lock: DeviceLock,
        queue_limits: QueueLimits,
        drafts: bool,
    ) -> Self {
        let capacity = runner.capacity;
        let scheduler = Scheduler::new(capacity, runner.limits, drafts);
        let metrics = scheduler.metrics.clone();
        let worker = Worker::start(scheduler, runner, thread_pool, device_lock);
        Self { capacity, metrics, worker, queue: Queue::new(queue_limits) }
    }

    /// Runs a short prompt, which proves the model and gives the queue its first estimate of speed.
    pub async fn warm_up(&self) -> Result<(), Failure> {
        let request = Request::new(vec![0; 16.min(self.capacity.max_model_len - 1)], None, [0; 32]);
        let submitted = self.acquire_permit().and_then(|permit| self.submit(permit, request));
        let mut events = submitted.map_err(|error| Failure::Model(error.to_string()))?;
        events.wait_for_prefill().await?;
        if let Event::Failed(failure) = events.receive().await { Err(failure) } else { Ok(()) }
    }

    /// This is cheap, so it can come before a request is parsed.
    pub fn acquire_permit(&self) -> Result<QueuePermit, Overloaded> {
        self.queue.acquire_permit()
    }

    pub fn submit(&self, mut permit: QueuePermit, request: Request) -> Result<EventReceiver, Overloaded> {
        let max_model_len = self.capacity.max_model_len;
        assert!((1..max_model_len).contains(&request.prompt.len()), "the prompt must fit the context");
        permit.reserve_tokens(request.prompt.len())?;
        let (sender, receiver) = create_channel(request.samplers.len());
        self.worker.send(Sequence::new(request, sender, permit, max_model_len));
        Ok(receiver)
    }

    pub fn get_load(&self) -> Load {
        self.worker.get_load()
    }

    pub async fn wait_until_stopped(&self) {
        self.worker.wait_until_stopped().await;
    }
}
