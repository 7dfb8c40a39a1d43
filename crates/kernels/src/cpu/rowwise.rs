//! Norms and rotary embedding.

use candle_core::Result;
use fearless_simd::prelude::*;
use fearless_simd::{dispatch, f32x16};
use rayon::prelude::*;

use super::Isa;
use crate::host::memory::{filled, read};
use crate::host::vector::{LANES, load};
use crate::{Batch, Heads, Norm, Rope};

/// Fewer rows than this are not worth waking another thread for.
const ROWS_PER_TASK: usize = 16;

#[inline(always)]
fn normalise<S: Simd>(simd: S, row: &mut [f32], weight: &[f32], epsilon: f32) {
    let (vectors, rest) = row.as_chunks::<LANES>();
    let mut squares = f32x16::splat(simd, 0.0);
    for vector in vectors {
        squares = load(simd, vector).mul_add(load(simd, vector), squares);
    }
    let total = squares.reduce_sum() + rest.iter().map(|value| value * value).sum::<f32>();
    let scale = (total / row.len() as f32 + epsilon).sqrt().recip();
    for (value, weight) in row.iter_mut().zip(weight) {
        *value = *value * scale * weight;
    }
}

pub fn rms_norm(isa: Isa, rows: &[f32], weight: &[f32], epsilon: f32) -> Result<Vec<f32>> {
    // SAFETY: each row is copied whole.
    unsafe {
        filled(rows.len(), |normed| {
            let pairs = normed.par_chunks_mut(weight.len()).zip(rows.par_chunks(weight.len()));
            pairs.with_min_len(ROWS_PER_TASK).for_each(|(normed, row)| {
                dispatch!(isa.level, simd => normalise(simd, normed.write_copy_of_slice(row), weight, epsilon));
            });
            Ok(())
        })
    }
}

pub fn apply_rope(
    isa: Isa,
    x: &mut [f32],
    heads: Heads,
    norm: Option<&Norm>,
    rope: Option<&Rope>,
    batch: &Batch,
) -> Result<()> {
    let weight = norm.map(|norm| read(&norm.weight)).transpose()?;
    let frequencies = rope.map(|rope| read(&rope.frequencies)).transpose()?;
    let (norm, frequencies) = (norm.zip(weight.as_deref()), frequencies.as_deref().unwrap_or_default());
    let scale = rope.map_or(1.0, |rope| rope.scale);
    let positions: Vec<usize> = batch.rows().map(|(_, position)| position).collect();
    let rows = x.par_chunks_mut(x.len() / positions.len()).zip(positions).with_min_len(ROWS_PER_TASK);
    rows.for_each(|(row, position)| {
        let angles = frequencies.iter().map(|frequency| (position as f32 * frequency).sin_cos());
        let (sines, cosines): (Vec<f32>, Vec<f32>) = angles.map(|(sin, cos)| (sin * scale, cos * scale)).unzip();
        dispatch!(isa.level, simd => for head in row[..heads.width()].chunks_exact_mut(heads.size) {
            if let Some((norm, weight)) = norm {
                normalise(simd, head, weight, norm.epsilon);
            }
            let (first, second) = head.split_at_mut(heads.size / 2);
            for ((a, b), (sin, cos)) in first.iter_mut().zip(second).zip(sines.iter().zip(&cosines)) {
                (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
            }
        });
    });
    Ok(())
}
