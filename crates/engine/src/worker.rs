//! The thread that repeats a scheduler's steps on a runner.

use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use dsas_model_runner::{Runner, RunnerOutput, SchedulerOutput};
use tokio::sync::{Mutex, watch};

use crate::cache::PagePool;
use crate::failure::Failure;

/// What the engine is doing, as of its last step.
#[derive(Clone, Copy, Debug, Default)]
pub struct Load {
    pub waiting_count: usize,
    pub running_count: usize,
    pub used_page_count: usize,
    /// Pages that only the cache holds.
    pub cached_page_count: usize,
    pub page_count: usize,
}

impl Load {
    pub(crate) fn new(waiting_count: usize, running_count: usize, pool: &PagePool) -> Self {
        Self {
            waiting_count,
            running_count,
            used_page_count: pool.count_in_use(),
            cached_page_count: pool.count_available() - pool.count_free(),
            page_count: pool.count_in_use() + pool.count_available(),
        }
    }
}

/// It is fair, so the served model and the scorer alternate, and each step has the whole device.
pub type DeviceLock = Arc<Mutex<()>>;

pub trait StepScheduler: Send + 'static {
    type Request: Send + 'static;

    fn enqueue(&mut self, request: Self::Request);

    fn is_idle(&self) -> bool;

    fn get_load(&self) -> Load;

    /// Each call must be followed by [`Self::update`].
    fn schedule(&mut self) -> SchedulerOutput;

    /// `elapsed` is the time that the step took to execute.
    fn update(&mut self, step: &SchedulerOutput, result: Result<RunnerOutput, Failure>, elapsed: Duration);
}

/// Dropping it ends the thread.
pub struct Worker<Request> {
    arrivals: mpsc::Sender<Request>,
    load: watch::Receiver<Load>,
}

impl<Request: Send + 'static> Worker<Request> {
    /// The loop runs inside `thread_pool`, so that kernels fan out from a pool thread without waking one first.
    pub fn start(
        scheduler: impl StepScheduler<Request = Request>,
        runner: Runner,
        thread_pool: rayon::ThreadPool,
        device_lock: DeviceLock,
    ) -> Self {
        let (arrivals, inbox) = mpsc::channel();
        let (reporter, load) = watch::channel(Load::default());
        std::thread::spawn(move || {
            thread_pool.install(move || run_steps(scheduler, runner, &device_lock, &inbox, &reporter));
        });
        Self { arrivals, load }
    }

    /// If the thread has stopped, the request is dropped, which closes its channel.
    pub fn send(&self, request: Request) {
        let _ = self.arrivals.send(request);
    }

    pub fn get_load(&self) -> Load {
        *self.load.borrow()
    }

    /// While this handle is alive, only a panic ends the thread.
    pub async fn wait_until_stopped(&self) {
        let mut load = self.load.clone();
        while load.changed().await.is_ok() {}
    }
}

fn run_steps<S: StepScheduler>(
    mut scheduler: S,
    mut runner: Runner,
    device_lock: &DeviceLock,
    inbox: &mpsc::Receiver<S::Request>,
    reporter: &watch::Sender<Load>,
) {
    // The lock, and when to release it.
    let mut turn = None;
    loop {
        turn.take_if(|(_, deadline)| scheduler.is_idle() || Instant::now() >= *deadline);
        // Nobody is woken: the load is read on demand, and `wait_until_stopped` waits only for the channel to close.
        reporter.send_if_modified(|load| {
            *load = scheduler.get_load();
            false
        });
        let Ok(first) = scheduler.is_idle().then(|| inbox.recv()).transpose() else { return };
        first.into_iter().chain(inbox.try_iter()).for_each(|request| scheduler.enqueue(request));

        let step = scheduler.schedule();
        turn.get_or_insert_with(|| {
            // A turn lasts half as long as the wait for it, so short steps get a third of the time beside long ones.
            let wait_start = Instant::now();
            (device_lock.blocking_lock(), Instant::now() + wait_start.elapsed() / 2)
        });
        let start = Instant::now();
        let span = tracing::debug_span!("execute", decodes = step.decodes.len(), prefills = step.prefills.len());
        let result = span.in_scope(|| runner.execute(&step));
        if let Err(error) = &result {
            // Some faults leave a GPU failing every call. Ending the engine ends the process, so that it can restart.
            assert!(runner.is_healthy(), "the device has failed: {error}");
        }
        scheduler.update(&step, result.map_err(Failure::from), start.elapsed());
    }
}
