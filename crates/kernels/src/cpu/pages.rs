//! The layout of a page, chosen so that attention multiplies straight from it.
//!
//! For each head, the keys are one packed panel whose columns are the page's tokens. The values follow as one packed panel for
//! every 64 dimensions, whose steps are the tokens.

use std::ops::Range;

use fearless_simd::dispatch;
use rayon::prelude::*;

use super::Isa;
use super::packed_panel::WIDTH;
use crate::host::memory::Shared;
use crate::host::vector::{ROWS_AHEAD, bf16_bits, bf16_pair, prefetch_all};
use crate::{Batch, Heads, PAGE_TOKENS, Segment};

const _: () = assert!(PAGE_TOKENS == WIDTH);

#[derive(Clone, Copy)]
pub struct PageLayout {
    pub heads: Heads,
    pub per_word: usize,
}

impl PageLayout {
    fn key_words(&self) -> usize {
        self.heads.size / self.per_word * WIDTH
    }

    fn value_panel_words(&self) -> usize {
        PAGE_TOKENS / self.per_word * WIDTH
    }

    fn head_words(&self) -> usize {
        self.key_words() + self.heads.size.div_ceil(WIDTH) * self.value_panel_words()
    }

    fn head_start(&self, page: usize, head: usize) -> usize {
        (page * self.heads.count + head) * self.head_words()
    }

    pub fn words(&self) -> usize {
        self.heads.count * self.head_words()
    }

    pub fn store(&self, isa: Isa, rows: &[f32], words: &mut [u32], layer: usize, batch: &Batch) {
        let Heads { count, size } = self.heads;
        let words = Shared::new(words);
        let heads_per_task = if rows.len() < 1 << 15 { count } else { 1 };
        (0..count).into_par_iter().with_min_len(heads_per_task).for_each(|head| {
            dispatch!(isa.level, _ => for ((segment, position), row) in batch.rows().zip(rows.chunks_exact(2 * count * size)) {
                let page = batch.page(segment, position / PAGE_TOKENS, layer);
                // SAFETY: each task has its own head's part of every page.
                let part = unsafe { words.piece(self.head_start(page, head), self.head_words()) };
                let (key, value) = (&row[head * size..][..size], &row[(count + head) * size..][..size]);
                for source in [key, value] {
                    prefetch_all(source.as_ptr().wrapping_add(ROWS_AHEAD * row.len()), size);
                }
                if position % PAGE_TOKENS == 0 {
                    prefetch_all(part.as_ptr(), part.len());
                }
                self.store_token(key, value, position % PAGE_TOKENS, part);
            });
        });
    }

    #[inline(always)]
    fn store_token(&self, key: &[f32], value: &[f32], slot: usize, part: &mut [u32]) {
        let (keys, values) = part.split_at_mut(self.key_words());
        for (step, key) in keys.chunks_exact_mut(WIDTH).zip(key.chunks_exact(self.per_word)) {
            step[slot] = if let &[low, high] = key { bf16_pair(low, high) } else { key[0].to_bits() };
        }
        for (packed_panel, value) in values.chunks_exact_mut(self.value_panel_words()).zip(value.chunks(WIDTH)) {
            let step = packed_panel[slot / self.per_word * WIDTH..].iter_mut().zip(value);
            match (self.per_word, slot % 2) {
                (1, _) => step.for_each(|(word, value)| *word = value.to_bits()),
                // This also clears the next token's half: a stale NaN there would survive its weight of zero.
                (_, 0) => step.for_each(|(word, &value)| *word = bf16_bits(value)),
                _ => step.for_each(|(word, &value)| *word = *word & 0xffff | bf16_bits(value) << 16),
            }
        }
    }
}

/// One layer of the cache, as a batch sees it.
pub struct Pages<'a> {
    pub layout: PageLayout,
    pub batch: &'a Batch<'a>,
    words: &'a [u32],
    layer: usize,
}

impl<'a> Pages<'a> {
    pub fn new(layout: PageLayout, words: &'a [f32], layer: usize, batch: &'a Batch) -> Self {
        Self { layout, batch, words: bytemuck::cast_slice(words), layer }
    }

    fn part(&self, segment: &Segment, block: usize, head: usize) -> &'a [u32] {
        let start = self.layout.head_start(self.batch.page(segment, block, self.layer), head);
        &self.words[start..][..self.layout.head_words()]
    }

    pub fn keys(&self, segment: &Segment, block: usize, head: usize) -> &'a [u32] {
        &self.part(segment, block, head)[..self.layout.key_words()]
    }

    /// The packed panels of a block's first `tokens` values.
    pub fn values(
        &self,
        segment: &Segment,
        block: usize,
        head: usize,
        tokens: usize,
    ) -> impl Iterator<Item = &'a [u32]> {
        let packed_panels =
            self.part(segment, block, head)[self.layout.key_words()..].chunks(self.layout.value_panel_words());
        let words = tokens.div_ceil(self.layout.per_word) * WIDTH;
        packed_panels.map(move |packed_panel| &packed_panel[..words])
    }
}

/// The positions that the row at `position` attends to.
pub fn visible(position: usize, window: Option<usize>) -> Range<usize> {
    window.map_or(0, |window| (position + 1).saturating_sub(window))..position + 1
}
