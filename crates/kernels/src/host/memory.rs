//! Slices into host tensors, and an output that parallel tasks share.

use std::cell::Cell;
use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::ops::{Deref, Range};

use candle_core::{CpuStorage, Device, Error, InplaceOp1, Layout, Result, Storage, Tensor, WithDType, bail};

const CACHE_LINE_WORDS: usize = 16;

fn extent(layout: &Layout) -> Result<Range<usize>> {
    let (start, end) = layout.contiguous_offsets().ok_or(Error::RequiresContiguous { op: "dsas" })?;
    Ok(start..end)
}

struct Values<G, T> {
    storage: G,
    extent: Range<usize>,
    element: PhantomData<T>,
}

fn all_values<T: WithDType>(storage: &Storage) -> Result<&[T]> {
    match storage {
        Storage::Cpu(storage) => storage.as_slice(),
        _ => bail!("expected a host tensor"),
    }
}

impl<G: Deref<Target = Storage>, T: WithDType> Deref for Values<G, T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &all_values(&self.storage).expect("checked when borrowed")[self.extent.clone()]
    }
}

/// Borrows the values of a contiguous host tensor.
pub fn read_as<T: WithDType>(tensor: &Tensor) -> Result<impl Deref<Target = [T]>> {
    let (storage, layout) = tensor.storage_and_layout();
    all_values::<T>(&storage)?;
    Ok(Values { storage, extent: extent(layout)?, element: PhantomData })
}

pub fn read(tensor: &Tensor) -> Result<impl Deref<Target = [f32]>> {
    read_as(tensor)
}

/// Changes a contiguous f32 host tensor in place.
pub fn write(tensor: &Tensor, change: impl FnOnce(&mut [f32]) -> Result<()>) -> Result<()> {
    struct Op<F>(Cell<Option<F>>);

    impl<F: FnOnce(&mut [f32]) -> Result<()>> InplaceOp1 for Op<F> {
        fn name(&self) -> &'static str {
            "dsas-write"
        }

        fn cpu_fwd(&self, storage: &mut CpuStorage, layout: &Layout) -> Result<()> {
            match (storage, self.0.take()) {
                (CpuStorage::F32(values), Some(change)) => change(&mut values[extent(layout)?]),
                _ => bail!("expected an f32 tensor"),
            }
        }
    }

    tensor.inplace_op1(&Op(Cell::new(Some(change))))
}

/// Zeroed words for weights or pages: aligned to a cache line, and committed only when written.
pub fn aligned_zeros(words: usize) -> Result<Tensor> {
    let zeros = vec![0f32; words + CACHE_LINE_WORDS];
    #[cfg(target_os = "linux")]
    {
        // Huge pages make loading faster and spare the TLB. It is only advice, so a refusal is fine.
        let skipped = zeros.as_ptr().align_offset(rustix::param::page_size()).min(zeros.len());
        let pages = &zeros[skipped..];
        let advice = rustix::mm::Advice::LinuxHugepage;
        // SAFETY: the range is ours, and this advice leaves its contents alone.
        let _ = unsafe { rustix::mm::madvise(pages.as_ptr().cast_mut().cast(), size_of_val(pages), advice) };
    }
    let start = zeros.as_ptr().align_offset(4 * CACHE_LINE_WORDS);
    Tensor::from_vec(zeros, words + CACHE_LINE_WORDS, &Device::Cpu)?.narrow(0, start, words)
}

/// `length` words of a buffer that is used again and again, from the edge of a cache line. They hold stale values.
pub fn aligned<T: Copy + Default>(buffer: &mut Vec<T>, length: usize) -> &mut [T] {
    buffer.resize(buffer.len().max(length + CACHE_LINE_WORDS), T::default());
    let start = buffer.as_ptr().align_offset(4 * CACHE_LINE_WORDS);
    &mut buffer[start..][..length]
}

/// Values that parallel tasks write in pieces. Clearing them first would take a second pass over memory.
///
/// # Safety
/// `fill` must write every value.
pub unsafe fn filled(length: usize, fill: impl FnOnce(&mut [MaybeUninit<f32>]) -> Result<()>) -> Result<Vec<f32>> {
    let mut values = Vec::with_capacity(length);
    fill(&mut values.spare_capacity_mut()[..length])?;
    // SAFETY: by the caller's promise.
    unsafe { values.set_len(length) };
    Ok(values)
}

/// A buffer whose disjoint but interleaved pieces are written by parallel tasks.
pub struct Shared<'a, T> {
    start: *mut T,
    length: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: `piece` is the only access, and its callers keep pieces disjoint.
unsafe impl<T: Send> Sync for Shared<'_, T> {}

impl<'a, T> Shared<'a, T> {
    pub fn new(buffer: &'a mut [T]) -> Self {
        Self { start: buffer.as_mut_ptr(), length: buffer.len(), borrow: PhantomData }
    }

    /// # Safety
    /// No other live piece may overlap this one.
    pub unsafe fn piece(&self, start: usize, length: usize) -> &'a mut [T] {
        assert!(start + length <= self.length);
        // SAFETY: in bounds by the assertion, and exclusive by the caller's promise.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(start), length) }
    }
}
