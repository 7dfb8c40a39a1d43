//! How integer weights are represented.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CodeFormat {
    /// 4, 5, 6 or 8.
    pub bits: usize,
    pub group: usize,
    /// Whether the middle code is always zero, so that no offsets are stored.
    pub symmetric: bool,
    /// Whether weights and activations are both rotated. That leaves their product alone, and spreads outliers so
    /// that a large group can share a scale.
    pub rotated: bool,
    /// Whether the groups of weights and of activations both have norms small enough for 16-bit sums.
    pub bounded: bool,
}

/// One column's weights, a byte a code.
#[derive(Default)]
pub struct Column {
    pub codes: Vec<u8>,
    /// Each group's scale and offset.
    pub groups: Vec<[f32; 2]>,
}
