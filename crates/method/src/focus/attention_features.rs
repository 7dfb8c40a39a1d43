use serde::{Deserialize, Serialize};

/// Keeps the logarithm of a share finite where a sliding window hides a paragraph.
const LEAST_SHARE: f32 = 1e-7;

/// Each paragraph's share of attention, in one *line* for every layer, for the question and then the target, and
/// for every head.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AttentionFeatures {
    pub paragraphs: usize,
    /// Line by line.
    pub shares: Vec<f32>,
}

impl AttentionFeatures {
    fn lines(&self) -> impl Iterator<Item = &[f32]> {
        self.shares.chunks_exact(self.paragraphs)
    }

    /// Joins the features of windows that were read apart. Each comes with the paragraph of each of its columns, and
    /// a paragraph with several columns takes the largest share. Each window counts for an equal part of a line.
    pub fn merge(windows: &[(&Self, &[usize])], paragraphs: usize) -> Self {
        let mut shares = vec![0.0f32; windows[0].0.lines().count() * paragraphs];
        for (features, indexes) in windows {
            for (merged, line) in shares.chunks_exact_mut(paragraphs).zip(features.lines()) {
                for (&index, share) in indexes.iter().zip(line) {
                    merged[index] = merged[index].max(share / windows.len() as f32);
                }
            }
        }
        Self { paragraphs, shares }
    }

    /// For each paragraph, the sum of its squared shares from the question's rows, in the last half of the layers.
    pub fn sum_squared_shares(&self, head_count: usize) -> Vec<f32> {
        let layers = self.shares.chunks_exact(2 * head_count * self.paragraphs);
        let mut sums = vec![0.0; self.paragraphs];
        for layer in layers.clone().skip(layers.len() / 2) {
            for line in layer.chunks_exact(self.paragraphs).take(head_count) {
                sums.iter_mut().zip(line).for_each(|(sum, share)| *sum += share * share);
            }
        }
        sums
    }

    /// For each paragraph, the root of its part of what each line gives to paragraphs. A logarithm would make too
    /// much of the differences between paragraphs that a head ignores.
    pub(super) fn prominences(&self) -> Vec<Vec<f32>> {
        let mut rows = vec![Vec::new(); self.paragraphs];
        for line in self.lines() {
            rows.iter_mut().zip(parts(line).1).for_each(|(row, part)| row.push(part.sqrt()));
        }
        rows
    }

    /// For each line, how much of its attention goes to paragraphs, and how evenly they share it.
    pub(super) fn spreads(&self) -> Vec<f32> {
        let spread = |line: &[f32]| {
            let (total, parts) = parts(line);
            let entropy: f32 = parts.map(|part| -part * part.ln()).sum();
            [total.ln(), entropy / (line.len().max(2) as f32).ln()]
        };
        self.lines().flat_map(spread).collect()
    }
}

/// A line's total, and each paragraph's part of it.
fn parts(line: &[f32]) -> (f32, impl Iterator<Item = f32>) {
    let total: f32 = line.iter().map(|share| share + LEAST_SHARE).sum();
    (total, line.iter().map(move |share| (share + LEAST_SHARE) / total))
}
