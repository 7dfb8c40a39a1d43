//! The keys and values of chunks, by content. The least recently used are evicted first.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use dsas_model_runner::{BlockTable, Capacity, PAGE_TOKENS, Page};

use super::request::Chunk;
use crate::cache::PagePool;
use crate::request::CacheScope;

/// All that a chunk's keys and values depend on, and who may reuse them.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct ChunkKey {
    scope: CacheScope,
    tokens: Arc<[u32]>,
    first_position: usize,
}

impl ChunkKey {
    pub fn new(scope: CacheScope, chunk: &Chunk) -> Self {
        Self { scope, tokens: chunk.tokens.clone(), first_position: chunk.first_position }
    }
}

pub struct CacheEntry {
    pub block_table: BlockTable,
    pub is_encoded: bool,
    /// Its key in `unused`, while no request holds it.
    released_at: Option<u64>,
}

pub struct ChunkCache {
    pub pool: PagePool,
    entries: HashMap<ChunkKey, CacheEntry>,
    unused: BTreeMap<u64, ChunkKey>,
    clock: u64,
    layer_count: usize,
}

impl ChunkCache {
    pub fn new(Capacity { page_count, layer_count, .. }: Capacity) -> Self {
        Self {
            pool: PagePool::new(page_count),
            entries: HashMap::new(),
            unused: BTreeMap::new(),
            clock: 0,
            layer_count,
        }
    }

    /// `key` must be held.
    pub fn get_entry(&mut self, key: &ChunkKey) -> &mut CacheEntry {
        self.entries.get_mut(key).expect("a held chunk has an entry")
    }

    /// Holds an entry for each key, and returns pages for a query. `None` if they do not all fit now.
    pub fn acquire(&mut self, keys: &[ChunkKey], query_token_count: usize) -> Option<Vec<Page>> {
        let is_held = |key: &&ChunkKey| self.entries.get(key).is_some_and(|entry| entry.released_at.is_none());
        let unheld: HashSet<&ChunkKey> = keys.iter().filter(|key| !is_held(key)).collect();
        let token_counts = unheld.iter().map(|key| key.tokens.len()).chain([query_token_count]);
        if token_counts.map(|count| self.count_pages(count)).sum::<usize>() > self.pool.count_available() {
            return None;
        }
        // Cached chunks go first, so that allocating the others cannot evict them.
        let (cached, missing): (Vec<_>, Vec<_>) = keys.iter().partition(|key| self.entries.contains_key(key));
        for key in cached.into_iter().chain(missing) {
            if let Some(entry) = self.entries.get_mut(key) {
                entry.released_at.take().and_then(|time| self.unused.remove(&time));
                self.pool.retain(&entry.block_table);
            } else {
                let block_table = Arc::new(self.take_pages(key.tokens.len()));
                self.entries.insert(key.clone(), CacheEntry { block_table, is_encoded: false, released_at: None });
            }
        }
        Some(self.take_pages(query_token_count))
    }

    pub fn mark_encoded(&mut self, key: &ChunkKey) {
        let entry = self.get_entry(key);
        entry.is_encoded = true;
        entry.block_table.clone().iter().for_each(|&page| self.pool.cache(page));
    }

    pub fn release(&mut self, keys: &[ChunkKey], query_pages: &[Page]) {
        self.pool.release(query_pages);
        for key in keys {
            let entry = self.entries.get_mut(key).expect("a held chunk has an entry");
            self.pool.release(&entry.block_table);
            if self.pool.is_in_use(entry.block_table[0]) {
                continue;
            }
            if entry.is_encoded {
                self.clock += 1;
                entry.released_at = Some(self.clock);
                self.unused.insert(self.clock, key.clone());
            } else {
                self.entries.remove(key);
            }
        }
    }

    fn count_pages(&self, token_count: usize) -> usize {
        token_count.div_ceil(PAGE_TOKENS) * self.layer_count
    }

    fn take_pages(&mut self, token_count: usize) -> Vec<Page> {
        let page_count = self.count_pages(token_count);
        while self.pool.count_free() < page_count {
            let (_, key) = self.unused.pop_first().expect("`acquire` checked that enough pages are available");
            let entry = self.entries.remove(&key).expect("an unused chunk has an entry");
            entry.block_table.iter().for_each(|&page| self.pool.uncache(page));
        }
        std::iter::from_fn(|| self.pool.take()).take(page_count).collect()
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    const CAPACITY: Capacity =
        Capacity { layer_count: 2, page_count: 24, residual_pages_per_block: 1, max_model_len: 0, vocab_size: 0 };

    fn create_key(id: u32) -> ChunkKey {
        ChunkKey { scope: [0; 32], tokens: vec![id; 1 + 40 * (id as usize % 3)].into(), first_position: 0 }
    }

    #[test]
    fn an_encoded_chunk_is_never_overwritten_and_every_page_returns() {
        let mut rng = StdRng::seed_from_u64(1);
        let mut cache = ChunkCache::new(CAPACITY);
        let mut contents: HashMap<Page, Option<u32>> = HashMap::new();
        let mut held: Vec<(Vec<ChunkKey>, Vec<Page>)> = Vec::new();
        let mut hit_count = 0;
        for _ in 0..5000 {
            let keys: Vec<_> = (0..rng.random_range(1..5)).map(|_| create_key(rng.random_range(0..12))).collect();
            let Some(query_pages) = cache.acquire(&keys, 10) else {
                let (keys, query_pages) = held.swap_remove(rng.random_range(0..held.len()));
                cache.release(&keys, &query_pages);
                continue;
            };
            contents.extend(query_pages.iter().map(|&page| (page, None)));
            for key in &keys {
                let entry = cache.get_entry(key);
                if entry.is_encoded {
                    assert!(entry.block_table.iter().all(|page| contents[page] == Some(key.tokens[0])));
                    hit_count += 1;
                } else if rng.random_bool(0.8) {
                    contents.extend(entry.block_table.iter().map(|&page| (page, Some(key.tokens[0]))));
                    cache.mark_encoded(key);
                }
            }
            held.push((keys, query_pages));
        }
        held.into_iter().for_each(|(keys, query_pages)| cache.release(&keys, &query_pages));
        assert!(hit_count > 1000, "{hit_count}");
        assert_eq!(cache.acquire(&[], 12 * PAGE_TOKENS).map(|pages| pages.len()), Some(CAPACITY.page_count));
        assert!(cache.entries.is_empty());
    }
}
