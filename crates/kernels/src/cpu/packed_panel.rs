//! The one matrix product behind linear layers and attention.
//!
//! Its right-hand side is a *packed panel*: [`WIDTH`] columns, stored a step of the inner dimension at a time. A step is
//! one 32-bit word a column, holding an f32, two bf16 or four unsigned bytes, or else a run of low-bit codes. Each sum
//! runs in step order whatever the tile, so a row's result does not depend on the rows batched with it.

use crate::host::vector::LANES;

pub const WIDTH: usize = 64;
/// The most words of a row in one multiplication.
pub const ROW_WORDS: usize = 512;
/// Encoded rows lie this many words apart. A constant needs no registers, and the extra line keeps the rows of a
/// tile out of each other's cache sets.
pub const ROW_STRIDE: usize = ROW_WORDS + LANES;
/// Where an integer row keeps each group's scale.
pub const ROW_SCALES: usize = ROW_WORDS / 2;
/// Where it keeps the sum of each group's values or, for a centred product, the start of its sums.
pub const ROW_SUMS: usize = ROW_SCALES + ROW_WORDS / LANES;

/// Rows of a matrix, `stride` values apart.
pub struct Strided<'a> {
    pub values: &'a mut [f32],
    pub stride: usize,
}

/// What turns a packed panel's bytes into weights: for each group of steps, every column's scale and offset.
#[derive(Clone, Copy, Default)]
pub struct Scaling<'a> {
    pub group_steps: usize,
    pub scales: &'a [[f32; WIDTH]],
    pub offsets: &'a [[f32; WIDTH]],
}

/// One multiplication: `sums (+)= rows · packed_panel`.
pub struct GemmJob<'a> {
    pub count: usize,
    /// Encoded for the product, [`ROW_STRIDE`] apart.
    pub rows: &'a [u32],
    pub packed_panel: &'a [u32],
    /// Only integer products read it.
    pub scaling: Scaling<'a>,
    pub sums: Strided<'a>,
    pub accumulate: bool,
    /// The words that come next, fetched into cache meanwhile. They are never read, so they may lie anywhere.
    pub ahead: *const [u32],
}

/// As many words as `words` has, from its end on.
pub fn following(words: &[u32]) -> *const [u32] {
    std::ptr::slice_from_raw_parts(words.as_ptr_range().end, words.len())
}
