//! Reference counts of pages.

use dsas_model_runner::Page;

#[derive(Clone, Copy, Default)]
struct References {
    sequences: u32,
    cached: bool,
}

/// A page is free, or held by sequences, the prefix cache, or both.
pub struct PagePool {
    references: Vec<References>,
    /// A stack, so that memory already touched is used again first.
    free: Vec<Page>,
    in_use: usize,
}

impl PagePool {
    pub fn new(pages: usize) -> Self {
        Self { references: vec![References::default(); pages], free: (0..pages as Page).rev().collect(), in_use: 0 }
    }

    pub fn count_free(&self) -> usize {
        self.free.len()
    }

    /// Pages that sequences hold.
    pub fn count_in_use(&self) -> usize {
        self.in_use
    }

    /// Pages that are free, or would be once the cache gave them up.
    pub fn count_available(&self) -> usize {
        self.references.len() - self.in_use
    }

    pub fn take(&mut self) -> Option<Page> {
        self.free.pop().inspect(|&page| self.retain(&[page]))
    }

    pub fn retain(&mut self, pages: &[Page]) {
        for &page in pages {
            let references = &mut self.references[page as usize];
            self.in_use += usize::from(references.sequences == 0);
            references.sequences += 1;
        }
    }

    pub fn release(&mut self, pages: &[Page]) {
        for &page in pages {
            let references = &mut self.references[page as usize];
            references.sequences -= 1;
            self.in_use -= usize::from(references.sequences == 0);
            self.reclaim(page);
        }
    }

    /// Gives a page in use to the cache as well.
    pub fn cache(&mut self, page: Page) {
        self.references[page as usize].cached = true;
    }

    pub fn uncache(&mut self, page: Page) {
        self.references[page as usize].cached = false;
        self.reclaim(page);
    }

    pub fn is_cached(&self, page: Page) -> bool {
        self.references[page as usize].cached
    }

    pub fn is_in_use(&self, page: Page) -> bool {
        self.references[page as usize].sequences > 0
    }

    /// Whether a sequence that holds this page must copy it before writing.
    pub fn is_shared(&self, page: Page) -> bool {
        self.is_cached(page) || self.references[page as usize].sequences > 1
    }

    fn reclaim(&mut self, page: Page) {
        if !self.is_cached(page) && !self.is_in_use(page) {
            self.free.push(page);
        }
    }
}
