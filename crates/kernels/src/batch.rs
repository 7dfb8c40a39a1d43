use std::ops::Range;

/// How many tokens' keys and values, for one layer, a page holds.
pub const PAGE_TOKENS: usize = 64;

/// A page's index in the cache.
pub type Page = u32;

/// Consecutive tokens of one sequence.
#[derive(Clone)]
pub struct Segment<'a> {
    pub positions: Range<usize>,
    /// The sequence's pages: for each block of [`PAGE_TOKENS`] positions, one page a layer.
    pub pages: &'a [Page],
}

/// The rows of one step, flat and unpadded: each segment's tokens in turn.
pub struct Batch<'a> {
    pub segments: Vec<Segment<'a>>,
    pub layers: usize,
    #[cfg(feature = "cuda")]
    pub(crate) uploaded: std::sync::OnceLock<candle_core::Tensor>,
}

impl<'a> Batch<'a> {
    pub fn new(segments: Vec<Segment<'a>>, layers: usize) -> Self {
        Self {
            segments,
            layers,
            #[cfg(feature = "cuda")]
            uploaded: std::sync::OnceLock::new(),
        }
    }

    pub(crate) fn page(&self, segment: &Segment, block: usize, layer: usize) -> usize {
        segment.pages[block * self.layers + layer] as usize
    }

    /// Each row's segment and position.
    pub(crate) fn rows(&self) -> impl Iterator<Item = (&Segment<'a>, usize)> {
        self.segments.iter().flat_map(|segment| segment.positions.clone().map(move |position| (segment, position)))
    }

    /// Each segment with the index of its first row.
    pub(crate) fn offsets(&self) -> impl Iterator<Item = (usize, &Segment<'a>)> {
        self.segments.iter().scan(0, |next, segment| {
            *next += segment.positions.len();
            Some((*next - segment.positions.len(), segment))
        })
    }
}
