//! The prefix cache: a trie of token blocks that holds only what steering cannot have changed.
//!
//! With RAS, a paragraph's keys and values in the steered layers depend on the question. A block then keeps its
//! pages of the layers below, and the residual stream at that boundary to resume from.

use std::collections::{BTreeMap, BTreeSet};

use dsas_model_runner::{PAGE_TOKENS, Page};

use super::pool::PagePool;
use crate::request::CacheScope;

/// How many neighbouring blocks to try on each side for one that holds enough layers.
const NEIGHBOURS: usize = 8;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Parent {
    Root(CacheScope),
    Block(u64),
}

/// In this order, the block sharing most tokens with a key is next to it.
type Key = (Parent, Vec<u32>);

struct Block {
    id: u64,
    last_used: u64,
    /// One page for each of the first layers.
    pages: Vec<Page>,
    /// The residual stream entering a layer, by layer.
    residuals: BTreeMap<usize, Vec<Page>>,
}

impl Block {
    fn all_pages(&self) -> impl Iterator<Item = Page> {
        self.pages.iter().chain(self.residuals.values().flatten()).copied()
    }
}

/// One block's reusable part.
pub struct CachedBlock<'a> {
    /// A page for each layer below the boundary.
    pub pages: &'a [Page],
    /// The residual stream at the boundary, or nothing.
    pub residual: &'a [Page],
}

pub struct PrefixCache {
    layer_count: usize,
    blocks: BTreeMap<Key, Block>,
    by_age: BTreeMap<u64, Key>,
    /// Every layer for which a residual stream has been cached.
    boundaries: BTreeSet<usize>,
    clock: u64,
}

impl PrefixCache {
    pub fn new(layer_count: usize) -> Self {
        Self { layer_count, blocks: BTreeMap::new(), by_age: BTreeMap::new(), boundaries: BTreeSet::new(), clock: 0 }
    }

    /// The length of the longest cached start of `tokens`, and its blocks. The last may be matched only in part.
    pub fn find(&self, scope: CacheScope, tokens: &[u32], boundary: usize) -> (usize, Vec<CachedBlock<'_>>) {
        let usable = |(_, block): &(&Key, &Block)| {
            block.pages.len() >= boundary && (boundary == self.layer_count || block.residuals.contains_key(&boundary))
        };
        let mut parent = Parent::Root(scope);
        let mut length = 0;
        let mut pieces = Vec::new();
        for block_tokens in tokens.chunks(PAGE_TOKENS) {
            let key = (parent, block_tokens.to_vec());
            let after = self.blocks.range(&key..).take(NEIGHBOURS).find(usable);
            let before = self.blocks.range(..&key).rev().take(NEIGHBOURS).find(usable);
            let siblings = before.into_iter().chain(after).filter(|(key, _)| key.0 == parent);
            let matches = siblings
                .map(|(key, block)| (key.1.iter().zip(block_tokens).take_while(|(a, b)| a == b).count(), block));
            let Some((shared @ 1.., block)) = matches.max_by_key(|&(shared, _)| shared) else { break };
            let residual = block.residuals.get(&boundary).map_or(&[][..], Vec::as_slice);
            pieces.push(CachedBlock { pages: &block.pages[..boundary], residual });
            (parent, length) = (Parent::Block(block.id), length + shared);
            if shared < PAGE_TOKENS {
                break;
            }
        }
        (length, pieces)
    }

    /// The boundaries below `layer_count` at which a cached block may resume.
    pub fn list_boundaries(&self) -> impl Iterator<Item = usize> {
        self.boundaries.iter().copied()
    }

    /// Keeps computed blocks, or adds what they lack to those already kept.
    pub fn publish<'a>(
        &mut self,
        pool: &mut PagePool,
        scope: CacheScope,
        tokens: &[u32],
        pieces: impl Iterator<Item = CachedBlock<'a>>,
    ) {
        // Later blocks count as older, so that a prefix is evicted from its end.
        self.clock += tokens.len() as u64 + 1;
        let mut parent = Parent::Root(scope);
        for (index, (tokens, piece)) in tokens.chunks(PAGE_TOKENS).zip(pieces).enumerate() {
            let key = (parent, tokens.to_vec());
            let now = self.clock - index as u64;
            let new = || Block { id: now, last_used: now, pages: Vec::new(), residuals: BTreeMap::new() };
            let block = self.blocks.entry(key.clone()).or_insert_with(new);
            let boundary = piece.pages.len();
            let held = block.pages.len();
            let pages = piece.pages.get(held..).unwrap_or_default();
            let residual = if block.residuals.contains_key(&boundary) { &[] } else { piece.residual };
            // Stop if another cache block owns any of these pages.
            if pages.iter().chain(residual).any(|&page| pool.is_cached(page)) {
                if held == 0 {
                    self.blocks.remove(&key);
                }
                return;
            }
            pages.iter().chain(residual).for_each(|&page| pool.cache(page));
            block.pages.extend(pages);
            if !residual.is_empty() {
                block.residuals.insert(boundary, residual.to_vec());
                self.boundaries.insert(boundary);
            }
            self.by_age.remove(&std::mem::replace(&mut block.last_used, now));
            self.by_age.insert(now, key);
            parent = Parent::Block(block.id);
        }
    }

    /// Drops the least recently used block whose loss frees a page. False if there is none.
    pub fn evict(&mut self, pool: &mut PagePool) -> bool {
        for _ in 0..self.by_age.len() {
            let Some((_, key)) = self.by_age.pop_first() else { break };
            let block = self.blocks.get_mut(&key).expect("both maps hold every block");
            if block.all_pages().any(|page| !pool.is_in_use(page)) {
                block.all_pages().for_each(|page| pool.uncache(page));
                self.blocks.remove(&key);
                return true;
            }
            // A block that a sequence holds is in use now, and the next search need not pass it again.
            self.clock += 1;
            block.last_used = self.clock;
            self.by_age.insert(self.clock, key);
        }
        false
    }
}
