//! A block's shared memory, with a happens-before race detector on vector clocks.
//!
//! An agent is a warp, or the bulk copies that one mbarrier tracks. A warp's epoch ends when its lanes synchronise,
//! so two lanes of one warp also race if they conflict within an epoch.

use std::ops::Range;

pub const MAX_WARPS: usize = 32;
const MAX_AGENTS: usize = 64;
const WORD_SIZE: usize = 4;
/// The epoch of an asynchronous access that has not been waited for.
const PENDING: u32 = u32::MAX;

/// For each agent, the last epoch that happens before the clock's owner.
#[derive(Clone, Copy)]
pub struct Clock(pub [u32; MAX_AGENTS]);

impl Default for Clock {
    fn default() -> Self {
        Self([0; MAX_AGENTS])
    }
}

impl Clock {
    pub fn join(&mut self, other: &Self) {
        self.0.iter_mut().zip(other.0).for_each(|(epoch, other)| *epoch = other.max(*epoch));
    }
}

#[derive(Clone, Copy, Default)]
pub struct Access {
    pub agent: u8,
    /// `None` if several lanes, or none, made the access.
    pub lane: Option<u8>,
    pub epoch: u32,
}

impl Access {
    pub fn into_pending(self) -> Self {
        Self { lane: None, epoch: PENDING, ..self }
    }

    #[inline]
    fn assert_precedes(self, next: Access, clock: &Clock, conflict: &str, word: usize) {
        let is_same_thread = self.agent == next.agent && self.lane.is_some() && self.lane == next.lane;
        let address = word * WORD_SIZE;
        let is_ordered = self.epoch <= clock.0[self.agent as usize] || is_same_thread;
        assert!(is_ordered, "data race at shared address {address}: {conflict} by agent {}", self.agent);
    }
}

pub struct SharedMemory {
    bytes: Vec<u8>,
    /// The last write of each word.
    writes: Vec<Access>,
    /// For each warp, its last read of each word.
    reads: Vec<Vec<Access>>,
}

fn get_words(range: &Range<usize>) -> Range<usize> {
    range.start / WORD_SIZE..range.end.div_ceil(WORD_SIZE)
}

impl SharedMemory {
    pub fn new(size: usize, warp_count: usize) -> Self {
        let writes = vec![Access::default(); size.div_ceil(WORD_SIZE)];
        Self { bytes: vec![0xff; size], reads: vec![writes.clone(); warp_count], writes }
    }

    fn check_bounds(&self, range: &Range<usize>) {
        let size = self.bytes.len();
        assert!(range.end <= size, "out-of-bounds access of {range:?} in {size} bytes of shared memory");
    }

    #[inline]
    pub fn read(&mut self, range: Range<usize>, access: Access, clock: &Clock) -> &[u8] {
        self.check_bounds(&range);
        for word in get_words(&range) {
            self.writes[word].assert_precedes(access, clock, "read after an unsynchronised write", word);
            let last = &mut self.reads[access.agent as usize][word];
            if last.epoch < access.epoch {
                *last = access;
            } else if last.lane != access.lane {
                last.lane = None;
            }
        }
        &self.bytes[range]
    }

    #[inline]
    pub fn write(&mut self, range: Range<usize>, access: Access, clock: &Clock) -> &mut [u8] {
        self.check_bounds(&range);
        for word in get_words(&range) {
            self.writes[word].assert_precedes(access, clock, "write after an unsynchronised write", word);
            for reads in &self.reads {
                reads[word].assert_precedes(access, clock, "write after an unsynchronised read", word);
            }
            self.writes[word] = access;
        }
        &mut self.bytes[range]
    }

    /// Ends an asynchronous read.
    pub fn complete_read(&mut self, range: &Range<usize>, access: Access) {
        self.reads[access.agent as usize][get_words(range)].fill(access);
    }

    /// Ends an asynchronous write.
    pub fn complete_write(&mut self, range: &Range<usize>, access: Access) {
        self.writes[get_words(range)].fill(access);
    }
}
