//! Bounds the requests that wait for their first token, by count and by the time they would wait.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

#[derive(Clone, Copy, Debug)]
pub struct QueueLimits {
    pub requests: usize,
    pub wait: Duration,
}

impl QueueLimits {
    pub const NONE: Self = Self { requests: usize::MAX, wait: Duration::MAX };
}

#[derive(Debug, thiserror::Error)]
#[error("{reason}")]
pub struct Overloaded {
    pub reason: String,
    pub retry_after: Duration,
}

#[derive(Default)]
struct State {
    requests: usize,
    tokens: usize,
    /// Decaying sums over recent prefills, cached tokens included, so the estimate follows the hit rate.
    recent_tokens: f64,
    recent_seconds: f64,
}

impl State {
    fn estimate_wait(&self) -> Duration {
        Duration::from_secs_f64(self.tokens as f64 * self.recent_seconds / self.recent_tokens.max(1.0))
    }

    fn create_refusal(&self, reason: String) -> Overloaded {
        Overloaded {
            reason,
            retry_after: (self.estimate_wait() / self.requests.max(1) as u32).max(Duration::from_secs(1)),
        }
    }
}

#[derive(Clone)]
pub struct Queue {
    limits: QueueLimits,
    state: Arc<Mutex<State>>,
}

/// A slot in the queue, released when dropped.
pub struct QueuePermit {
    queue: Queue,
    tokens: usize,
    /// Its share of the steps' time so far.
    compute_time: Duration,
    /// False for a request's further prompts, which take no slot and are never refused.
    is_primary: bool,
}

impl Queue {
    pub fn new(limits: QueueLimits) -> Self {
        Self { limits, state: Arc::default() }
    }

    pub fn acquire_permit(&self) -> Result<QueuePermit, Overloaded> {
        let mut state = self.lock_state();
        if state.requests >= self.limits.requests {
            return Err(state.create_refusal(format!("{} requests are already waiting", state.requests)));
        }
        self.check_wait(&state)?;
        state.requests += 1;
        Ok(QueuePermit { queue: self.clone(), tokens: 0, compute_time: Duration::ZERO, is_primary: true })
    }

    fn check_wait(&self, state: &State) -> Result<(), Overloaded> {
        match state.estimate_wait() {
            wait if wait <= self.limits.wait => Ok(()),
            wait => Err(state.create_refusal(format!("the waiting prompts will take about {:.0?}", wait))),
        }
    }

    fn lock_state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("no holder panics")
    }
}

impl QueuePermit {
    /// A permit for another prompt of the same request.
    pub fn share(&self) -> Self {
        Self { queue: self.queue.clone(), tokens: 0, compute_time: Duration::ZERO, is_primary: false }
    }

    /// Adds the prompt to the estimated wait, unless others have filled the queue since this permit was given. Only
    /// the first call counts, so a prompt that was admitted before it was scored is not refused afterwards.
    pub fn reserve_tokens(&mut self, tokens: usize) -> Result<(), Overloaded> {
        if self.tokens > 0 {
            return Ok(());
        }
        let mut state = self.queue.lock_state();
        if self.is_primary {
            self.queue.check_wait(&state)?;
        }
        state.tokens += tokens;
        self.tokens = tokens;
        Ok(())
    }

    pub fn add_compute_time(&mut self, time: Duration) {
        self.compute_time += time;
    }

    /// Adds the prompt's tokens and compute time to the estimate of speed.
    pub fn record_prefill(self) {
        let mut state = self.queue.lock_state();
        state.recent_tokens = 0.9 * state.recent_tokens + self.tokens as f64;
        state.recent_seconds = 0.9 * state.recent_seconds + self.compute_time.as_secs_f64();
    }
}

impl Drop for QueuePermit {
    fn drop(&mut self) {
        let mut state = self.queue.lock_state();
        state.requests -= usize::from(self.is_primary);
        state.tokens -= self.tokens;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_estimated_wait_bounds_the_queue() {
        let queue = Queue::new(QueueLimits { requests: 9, wait: Duration::from_secs(25) });
        let acquire_permit =
            || queue.acquire_permit().and_then(|mut permit| permit.reserve_tokens(100).map(|()| permit));
        let mut first = acquire_permit().unwrap();
        first.add_compute_time(Duration::from_secs(10));
        first.record_prefill();
        let mut permits: Vec<_> = std::iter::from_fn(|| acquire_permit().ok()).collect();
        assert_eq!(permits.len(), 3);
        assert_eq!(acquire_permit().err().unwrap().retry_after, Duration::from_secs(10));
        permits.pop();
        assert!(acquire_permit().is_ok());
    }
}
