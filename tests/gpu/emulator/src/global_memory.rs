//! Device allocations. An address holds its allocation's index and an offset, so no overrun reaches a neighbour.

const OFFSET_BITS: u32 = 36;

pub struct GlobalMemory {
    /// A freed allocation is empty, and its index is never reused.
    allocations: Vec<Vec<u8>>,
    pub allocated_size: usize,
}

impl GlobalMemory {
    pub fn new() -> Self {
        // Allocation 0 is the null pointer's.
        Self { allocations: vec![Vec::new()], allocated_size: 0 }
    }

    pub fn insert(&mut self, bytes: Vec<u8>) -> u64 {
        self.allocated_size += bytes.len();
        self.allocations.push(bytes);
        (self.allocations.len() as u64 - 1) << OFFSET_BITS
    }

    pub fn free(&mut self, address: u64) {
        self.allocated_size -= std::mem::take(&mut self.allocations[(address >> OFFSET_BITS) as usize]).len();
    }

    #[inline]
    pub fn get_bytes(&mut self, address: u64, size: usize) -> &mut [u8] {
        let offset = (address % (1 << OFFSET_BITS)) as usize;
        let allocation = self.allocations.get_mut((address >> OFFSET_BITS) as usize).map(Vec::as_mut_slice);
        let allocation = allocation.unwrap_or_default();
        let allocation_size = allocation.len();
        allocation.get_mut(offset..offset + size).unwrap_or_else(|| {
            panic!("out-of-bounds access of {size} bytes at offset {offset} of a {allocation_size}-byte allocation")
        })
    }
}
