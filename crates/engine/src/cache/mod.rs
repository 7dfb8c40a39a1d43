//! Gives sequences their pages, out of the pool and the prefix cache.

mod pool;
mod prefix;

use std::sync::Arc;

use dsas_model_runner::{Capacity, PAGE_TOKENS, Page, PrefillPlan};

pub use self::pool::PagePool;
use self::prefix::{CachedBlock, PrefixCache};
use crate::sequence::Sequence;

pub struct KvCacheManager {
    pub pool: PagePool,
    /// Copies on write that the next step must make, as source and destination.
    pub page_copies: Vec<(Page, Page)>,
    prefixes: PrefixCache,
    capacity: Capacity,
}

/// A prefix that is cached in the layers below a boundary.
#[derive(Clone, Copy, PartialEq, Eq)]
struct CacheHit {
    boundary: usize,
    token_count: usize,
}

impl KvCacheManager {
    pub fn new(capacity: Capacity) -> Self {
        let pool = PagePool::new(capacity.page_count);
        Self { pool, page_copies: Vec::new(), prefixes: PrefixCache::new(capacity.layer_count), capacity }
    }

    /// The tokens times layers that a prefill would compute now.
    pub fn estimate_cost(&self, sequence: &Sequence) -> usize {
        let hit = self.find_best_hit(sequence);
        sequence.tokens.len() * self.capacity.layer_count - hit.token_count * hit.boundary
    }

    fn find_best_hit(&self, sequence: &Sequence) -> CacheHit {
        let layer_count = self.capacity.layer_count;
        let reusable = sequence.get_reusable_tokens();
        let find_hit = |boundary| CacheHit {
            boundary,
            token_count: self.prefixes.find(sequence.request.scope, reusable, boundary).0,
        };
        let own_hit = find_hit(sequence.get_boundary(layer_count));
        if own_hit.boundary == layer_count {
            // What a steered or a scoring prefill left is unsteered too, below its own boundary.
            let hits = self.prefixes.list_boundaries().map(find_hit).chain([own_hit]);
            return hits.max_by_key(|hit| hit.boundary * hit.token_count).unwrap_or(own_hit);
        } else if sequence.steers_paragraphs() {
            return own_hit;
        }
        // Unsteered rows are valid in every layer. But a prefill that ends early adds nothing to them, so they must
        // cover most of the prompt already.
        let full_hit = find_hit(layer_count);
        if full_hit.token_count >= own_hit.token_count && 4 * full_hit.token_count > 3 * reusable.len() {
            full_hit
        } else {
            own_hit
        }
    }

    /// Allocates a prefill's pages, if they fit with `reserved_page_count` to spare and it computes at most
    /// `max_row_count` positions. The plan holds residual pages until [`Self::release_plan`].
    pub fn allocate_prefill(
        &mut self,
        sequence: &mut Sequence,
        reserved_page_count: usize,
        max_row_count: usize,
    ) -> Option<PrefillPlan> {
        // Residual pages must be held too, so reusing more can take more pages.
        let boundary = sequence.get_boundary(self.capacity.layer_count);
        let mut candidates = vec![self.find_best_hit(sequence)];
        candidates
            .extend([sequence.get_reusable_tokens().len(), 0].map(|token_count| CacheHit { boundary, token_count }));
        candidates.into_iter().find_map(|hit| self.allocate_with_hit(sequence, hit, reserved_page_count, max_row_count))
    }

    /// `hit.token_count` is an upper bound.
    fn allocate_with_hit(
        &mut self,
        sequence: &mut Sequence,
        CacheHit { boundary, token_count }: CacheHit,
        reserved_page_count: usize,
        max_row_count: usize,
    ) -> Option<PrefillPlan> {
        let Capacity { layer_count, residual_pages_per_block, .. } = self.capacity;
        let (cached_token_count, blocks) =
            self.prefixes.find(sequence.request.scope, &sequence.tokens[..token_count], boundary);
        let mut plan = PrefillPlan {
            tokens: sequence.tokens.clone(),
            steering: sequence.steering.clone(),
            sentences: sequence.sentences.clone(),
            cached_token_count,
            boundary,
            restore_pages: blocks.iter().flat_map(|block| block.residual).copied().collect(),
            ..PrefillPlan::default()
        };
        if plan.get_computed_positions(layer_count).len() > max_row_count {
            return None;
        }
        let shared_pages: Vec<Page> = blocks.iter().flat_map(|block| block.pages).copied().collect();
        let retained_pages = [&shared_pages[..], &plan.restore_pages].concat();
        self.pool.retain(&retained_pages);
        // A block that matches in part is copied, so only whole ones save pages.
        let whole_block_count = cached_token_count / PAGE_TOKENS;
        let slot_count = sequence.tokens.len().div_ceil(PAGE_TOKENS) * layer_count;
        let needed_count = slot_count - whole_block_count * boundary + reserved_page_count;
        let Some(spare_count) = self.pool.count_available().checked_sub(needed_count) else {
            self.pool.release(&retained_pages);
            return None;
        };

        let mut shared_pages = shared_pages.into_iter();
        let mut get_page = |slot: usize| {
            let shared_page = if slot % layer_count < boundary { shared_pages.next() } else { None };
            shared_page.unwrap_or_else(|| self.take_page())
        };
        sequence.block_table = Arc::new((0..slot_count).map(&mut get_page).collect());
        self.make_writable(sequence, whole_block_count);
        if (1..layer_count).contains(&boundary) && boundary == sequence.get_boundary(layer_count) {
            let unsaved_count = sequence.get_reusable_tokens().len().div_ceil(PAGE_TOKENS) - whole_block_count;
            // Saving is optional, so it leaves half of the spare pages to running answers.
            let block_count = unsaved_count.min(spare_count / 2 / residual_pages_per_block);
            plan.save_pages = (0..block_count * residual_pages_per_block).map(|_| self.take_page()).collect();
        }
        Some(plan)
    }

    /// Gives a decoding sequence writable pages for its last token and a draft. False if they do not fit.
    pub fn allocate_decode(&mut self, sequence: &mut Sequence, draft_length: usize) -> bool {
        let layer_count = self.capacity.layer_count;
        let block = (sequence.tokens.len() - 1) / PAGE_TOKENS;
        let slot_count = (sequence.tokens.len() + draft_length).div_ceil(PAGE_TOKENS) * layer_count;
        let copy_count =
            sequence.block_table[block * layer_count..].iter().filter(|&&page| self.pool.is_shared(page)).count();
        if copy_count + slot_count.saturating_sub(sequence.block_table.len()) > self.pool.count_available() {
            return false;
        }
        while sequence.block_table.len() < slot_count {
            Arc::make_mut(&mut sequence.block_table).push(self.take_page());
        }
        self.make_writable(sequence, block);
        true
    }

    fn make_writable(&mut self, sequence: &mut Sequence, block: usize) {
        let layer_count = self.capacity.layer_count;
        for slot in block * layer_count..(block + 1) * layer_count {
            let original = sequence.block_table[slot];
            if self.pool.is_shared(original) {
                let copy = self.take_page();
                Arc::make_mut(&mut sequence.block_table)[slot] = copy;
                self.pool.release(&[original]);
                self.page_copies.push((original, copy));
            }
        }
    }

    /// Offers the prefix cache a sequence's first `computed_count` tokens. Below a boundary they are usable only with
    /// the residual pages of their `plan`.
    pub fn publish(&mut self, sequence: &Sequence, computed_count: usize, plan: Option<&PrefillPlan>) {
        let Capacity { layer_count, residual_pages_per_block, .. } = self.capacity;
        let boundary = sequence.get_boundary(layer_count);
        let scope = sequence.request.scope;
        let tokens = sequence.get_publishable_tokens(computed_count);
        let list_pages = |depth: usize| sequence.block_table.chunks(layer_count).map(move |pages| &pages[..depth]);
        let full_blocks = list_pages(layer_count).map(|pages| CachedBlock { pages, residual: &[] });
        if boundary == layer_count {
            return self.prefixes.publish(&mut self.pool, scope, tokens, full_blocks);
        }
        let Some(plan) = plan else { return };
        let whole_block_count = plan.cached_token_count / PAGE_TOKENS;
        if plan.boundary == layer_count {
            // Nothing is new, but what was reused is now the last to be evicted.
            self.prefixes.publish(&mut self.pool, scope, &tokens[..whole_block_count * PAGE_TOKENS], full_blocks);
        } else {
            let restored = plan.restore_pages.chunks(residual_pages_per_block).take(whole_block_count);
            let residuals = restored.chain(plan.save_pages.chunks(residual_pages_per_block));
            let blocks = list_pages(boundary).zip(residuals).map(|(pages, residual)| CachedBlock { pages, residual });
            self.prefixes.publish(&mut self.pool, scope, tokens, blocks);
        }
    }

    pub fn release_sequence(&mut self, sequence: &mut Sequence) {
        self.pool.release(&std::mem::take(&mut sequence.block_table));
    }

    pub fn release_plan(&mut self, plan: &PrefillPlan) {
        self.pool.release(&plan.restore_pages);
        self.pool.release(&plan.save_pages);
    }

    /// Empties the prefix cache of all that no sequence holds.
    #[cfg(test)]
    pub fn evict_all(&mut self) {
        while self.prefixes.evict(&mut self.pool) {}
    }

    fn take_page(&mut self) -> Page {
        while self.pool.count_free() == 0 && self.prefixes.evict(&mut self.pool) {}
        self.pool.take().expect("callers check that enough pages are available")
    }
}
