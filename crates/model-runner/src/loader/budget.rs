//! Shares the device's free memory between the weights and the cache, before either is loaded.

use bytesize::ByteSize;
use dsas_kernels::{Backend, PAGE_TOKENS};
use rustix::process::{Resource, getrlimit};
use sysinfo::{ProcessesToUpdate, System};

use crate::{Config, LoadError};

/// The most sequences that may decode at once, which working space is kept for.
pub const MAX_RUNNING: usize = 256;

/// A separate scorer gets the cache divided by this.
const SCORER_CACHE_DIVISOR: u64 = 8;

#[derive(Clone, Copy, Debug)]
pub struct Budget {
    pub weight_bytes: u64,
    /// With the scorer's part.
    pub cache_bytes: u64,
    pub scorer_cache_bytes: u64,
    /// The keys and values of one token.
    pub token_bytes: u64,
    pub(crate) pages: usize,
    /// The most tokens in one sequence.
    pub(crate) max_model_len: usize,
}

impl Budget {
    /// The keys and values of one block of tokens, in every layer.
    pub fn get_block_bytes(config: &Config, backend: &dyn Backend) -> u64 {
        (4 * backend.page_words(config.kv_heads) * config.layers.len()) as u64
    }

    /// With `scorer_weight_bytes`, it leaves room for a scorer that loads later.
    pub fn plan(
        config: &Config,
        backend: &dyn Backend,
        cache_size: Option<u64>,
        max_context: Option<usize>,
        scorer_weight_bytes: Option<u64>,
    ) -> Result<Self, LoadError> {
        let refuse = |problem: String| Err(LoadError::Memory(problem));
        let requested_length = max_context.unwrap_or(config.context);
        if requested_length > config.context {
            return refuse(format!(
                "--max-context {requested_length} is more than the model's {} positions",
                config.context
            ));
        }
        let weight_bytes = (config.count_parameters() as f64 * backend.weight_size(config.quantised_size)) as u64;
        let block_bytes = Self::get_block_bytes(config, backend);
        // A sequence copies a shared block before it writes there, so it needs one block to spare.
        let bytes_for = |tokens: usize| {
            let own_bytes = (tokens.div_ceil(PAGE_TOKENS) as u64 + 1) * block_bytes;
            own_bytes + scorer_weight_bytes.map_or(0, |_| own_bytes.div_ceil(SCORER_CACHE_DIVISOR - 1))
        };

        let on_device = backend.free_memory()?;
        let free = on_device.map_or_else(free_host_memory, Ok)?;
        // Activations, a full batch's logits, and a tensor being loaded.
        let logits = (2 * MAX_RUNNING * 4 * config.vocab_size) as u64;
        let working = weight_bytes / 16 + logits + if on_device.is_some() { 2 << 30 } else { 128 << 20 };
        // Prefills also hold their residual streams, which the scheduler limits to two full contexts. A context
        // is bounded both by the context and by the cache.
        let residual = 2 * 4 * config.hidden as u64;
        let token_bytes = block_bytes / PAGE_TOKENS as u64;
        let room = free.saturating_sub(weight_bytes + working);
        let spare =
            room.saturating_sub(residual * requested_length as u64).max(room / (token_bytes + residual) * token_bytes);
        let cache_bytes = cache_size.unwrap_or_else(|| {
            let spare = spare.saturating_sub(scorer_weight_bytes.unwrap_or(0));
            // A GPU is dedicated, and a host is shared. More than 1,024 full contexts would never be used.
            let share = if on_device.is_some() { spare / 10 * 9 } else { spare / 2 };
            share
                .min(1024 * bytes_for(requested_length))
                .max(bytes_for(requested_length).min(spare / 10 * 9))
                .max(bytes_for(1))
        });
        if cache_bytes > spare {
            let [weights, cache, working, free] =
                [weight_bytes, cache_bytes, working + room - spare, free].map(ByteSize);
            return refuse(format!(
                "not enough memory: the weights need {weights}, the cache {cache} and working space {working}, \
                 but {free} is free on {}",
                backend.name()
            ));
        } else if cache_bytes < bytes_for(1) {
            return refuse(format!("--cache-size must be at least {} for this model", ByteSize(bytes_for(1))));
        }
        let scorer_cache_bytes = scorer_weight_bytes.map_or(0, |_| cache_bytes / SCORER_CACHE_DIVISOR);
        let own_bytes = cache_bytes - scorer_cache_bytes;
        let max_model_len = requested_length.min((own_bytes / block_bytes - 1) as usize * PAGE_TOKENS);
        let pages = (own_bytes * config.layers.len() as u64 / block_bytes) as usize;
        Ok(Self { weight_bytes, cache_bytes, scorer_cache_bytes, token_bytes, pages, max_model_len })
    }
}

/// The least of what the machine, this process's cgroup and its resource limits allow.
fn free_host_memory() -> Result<u64, LoadError> {
    let mut system =
        System::new().map_err(|error| LoadError::Memory(format!("cannot read the free memory: {error}")))?;
    system.refresh_memory();
    let pid = sysinfo::Pid::from_u32(std::process::id());
    system.refresh_processes(ProcessesToUpdate::Some(&[pid]), false);
    let process = system.process(pid);
    // A cgroup's page cache gives way when memory is needed, so only its resident memory counts as taken.
    let cgroups = [system.cgroup_limits(), process.and_then(|process| process.cgroup_limits())];
    let cgroups = cgroups.into_iter().flatten().map(|cgroup| cgroup.total_memory.saturating_sub(cgroup.rss));
    let (mapped, resident) = process.map_or((0, 0), |process| (process.virtual_memory(), process.memory()));
    let limits = [(Resource::As, mapped), (Resource::Data, resident)].into_iter();
    let limits = limits.filter_map(|(resource, used)| Some(getrlimit(resource).current?.saturating_sub(used)));
    Ok(cgroups.chain(limits).fold(system.available_memory(), u64::min))
}
