//! Which attention kernel suits a batch, and how it is launched.

use super::WARP;
use crate::PAGE_TOKENS;

pub struct Tiling {
    pub kernel: &'static str,
    /// A block's rows, each counted once for every query head that shares a key head.
    pub lines: usize,
    pub threads: usize,
    pub shared_bytes: usize,
    /// About how many blocks a multiprocessor holds.
    resident: usize,
    /// The fewest keys that are worth a block.
    least_keys: usize,
}

impl Tiling {
    /// `lines` are those of the longest segment.
    pub fn choose(lines: usize, head_size: usize, wgmma: bool) -> Self {
        let sized = |small, large| if head_size == 64 { small } else { large };
        let ampere = |kernel, lines, warps, resident| Self {
            kernel,
            lines,
            threads: warps * WARP,
            // The queries, and a page's keys and values.
            shared_bytes: 2 * head_size * (lines + 2 * PAGE_TOKENS),
            resident,
            least_keys: PAGE_TOKENS,
        };
        match lines {
            ..=32 => ampere(sized("decode_attention_64", "decode_attention_128"), 16, 1, 6),
            _ if !wgmma => ampere(sized("prefill_attention_64", "prefill_attention_128"), 128, 4, 2),
            _ => Self {
                kernel: sized("attend_hopper_64", "attend_hopper_128"),
                lines: 128,
                threads: 12 * WARP,
                // `hopper::Shared`: three stages of 128 keys, their values and three factors each, and four barriers.
                shared_bytes: 3 * (128 * (2 * 2 * head_size + 3 * 4) + 4 * 8),
                resident: 1,
                least_keys: 256,
            },
        }
    }

    /// Too few blocks to fill the GPU share out their `keys` among this many each.
    pub fn splits(&self, blocks: usize, keys: usize, multiprocessors: usize) -> usize {
        (self.resident * multiprocessors / blocks).clamp(1, keys.div_ceil(self.least_keys))
    }
}
