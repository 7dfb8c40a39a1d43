//! The CPU backend. Activations are f32; keys and values are f32 or bf16, and weights may also be integers.
//! Work runs on the calling thread's rayon pool.

mod attention;
mod gemm;
mod isa;
mod linear;
mod microkernel;
mod pack;
mod packed_panel;
mod pages;
mod probe;
mod quantization;
mod rowwise;
mod step;

use candle_core::{DType, Device, Result, Tensor, bail};
use dsas_method::{Factors, Spans, SteeringParams};
use fearless_simd::dispatch;
use rayon::prelude::*;

pub use self::gemm::Element;
use self::gemm::GemmKernel;
pub use self::isa::Isa;
use self::pages::{PageLayout, Pages};
use crate::host::memory::{aligned_zeros, filled, read, write};
use crate::host::vector;
use crate::host::weight_format::CodeFormat;
use crate::{Attribution, AttributionQuery, Backend, Batch, Gating, Heads, KvCache, Linear, Matrix, Norm, Rope};

pub struct Cpu {
    gemm: GemmKernel,
    int8: bool,
}

impl Cpu {
    pub fn new(isa: Isa, dtype: DType) -> Result<Self> {
        if !matches!(dtype, DType::F32 | DType::BF16) {
            bail!("the CPU runs f32 and bf16, not {dtype:?}");
        }
        Ok(Self {
            gemm: GemmKernel::new(isa, if dtype == DType::BF16 { Element::Bf16 } else { Element::F32 }),
            int8: false,
        })
    }

    /// Quantises weights to 8 bits as they are packed.
    pub fn with_int8(self, int8: bool) -> Self {
        Self { int8, ..self }
    }

    /// The pool's operations a second on one kind of weight, from loops that touch no memory.
    pub fn ceiling(isa: Isa, element: Element) -> f64 {
        rayon::broadcast(|_| GemmKernel::new(isa, element).ceiling()).into_iter().sum()
    }

    /// Work that only reads this many bytes, allocated as weights are.
    pub fn streaming(isa: Isa, bytes: usize) -> Result<impl Fn() -> Result<f32>> {
        let words = aligned_zeros(bytes / 4)?;
        // The values differ, since a hypervisor may share equal pages.
        write(&words, |words| {
            words.iter_mut().enumerate().for_each(|(index, word)| *word = index as f32);
            Ok(())
        })?;
        Ok(move || {
            let words = read(&words)?;
            let sum = |part| dispatch!(isa.level, simd => vector::sum_in_streams(simd, part));
            Ok(words.par_chunks(1 << 19).map(sum).sum())
        })
    }

    fn layout(&self, heads: Heads) -> PageLayout {
        PageLayout { heads, per_word: self.gemm.per_word() }
    }
}

impl Backend for Cpu {
    fn name(&self) -> String {
        format!("cpu ({})", self.gemm.isa.name())
    }

    fn device(&self) -> &Device {
        &Device::Cpu
    }

    fn dtype(&self) -> DType {
        if self.gemm.per_word() == 2 { DType::BF16 } else { DType::F32 }
    }

    fn pack(&self, parts: &[Matrix], gated: bool, bias: Option<&Tensor>) -> Result<Linear> {
        pack::pack(self, parts, gated, bias)
    }

    fn weight_size(&self, quantised: Option<f64>) -> f64 {
        // Scales are unpacked a little, so that they are quick to read.
        let kept = quantised.map_or(self.dtype().size_in_bytes() as f64, |size| size + 1.0 / 16.0);
        if self.int8 {
            CodeFormat::int8(self.gemm.isa).words(quantization::BLOCK) as f64 * 4.0 / quantization::BLOCK as f64
        } else {
            kept
        }
    }

    fn embed(&self, table: &Linear, tokens: &[u32]) -> Result<Tensor> {
        linear::embed(self.gemm, table, tokens)
    }

    fn rms_norm(&self, residual: &Tensor, norm: &Norm) -> Result<Tensor> {
        let rows = rowwise::rms_norm(self.gemm.isa, &read(residual)?, &read(&norm.weight)?, norm.epsilon)?;
        Tensor::from_vec(rows, residual.shape(), &Device::Cpu)
    }

    fn project(&self, x: &Tensor, linear: &Linear) -> Result<Tensor> {
        Tensor::from_vec(linear::project(self.gemm, &read(x)?, linear)?, (x.dim(0)?, linear.outputs), &Device::Cpu)
    }

    fn project_add(&self, x: &Tensor, linear: &Linear, sum: &Tensor) -> Result<()> {
        let x = read(x)?;
        write(sum, |sum| linear::project_add(self.gemm, &x, linear, sum))
    }

    fn apply_rope(
        &self,
        x: &Tensor,
        heads: Heads,
        norm: Option<&Norm>,
        rope: Option<&Rope>,
        batch: &Batch,
    ) -> Result<()> {
        write(x, |x| rowwise::apply_rope(self.gemm.isa, x, heads, norm, rope, batch))
    }

    fn page_words(&self, heads: Heads) -> usize {
        self.layout(heads).words()
    }

    fn store(&self, keys_values: &Tensor, cache: &KvCache, layer: usize, batch: &Batch) -> Result<()> {
        let rows = read(keys_values)?;
        write(&cache.pages, |pages| {
            self.layout(cache.heads).store(self.gemm.isa, &rows, bytemuck::cast_slice_mut(pages), layer, batch);
            Ok(())
        })
    }

    fn attend(
        &self,
        queries: &Tensor,
        cache: &KvCache,
        layer: usize,
        batch: &Batch,
        window: Option<usize>,
        gating: Option<&Gating>,
    ) -> Result<Tensor> {
        let (words, table) = (read(&cache.pages)?, gating.map(|gating| read(&gating.factors)).transpose()?);
        let pages = Pages::new(self.layout(cache.heads), &words, layer, batch);
        let attend = |output: &mut _| {
            attention::attend(self.gemm, &read(queries)?, &pages, window, factors(table.as_deref(), gating), output);
            Ok(())
        };
        // SAFETY: `attend` writes all of its output.
        let rows = unsafe { filled(queries.elem_count(), attend) }?;
        Tensor::from_vec(rows, queries.shape(), &Device::Cpu)
    }

    fn gate(
        &self,
        queries: &Tensor,
        cache: &KvCache,
        layer: usize,
        question_batch: &Batch,
        spans: &Spans,
        params: &SteeringParams,
    ) -> Result<Gating> {
        let words = read(&cache.pages)?;
        let pages = Pages::new(self.layout(cache.heads), &words, layer, question_batch);
        let sums = probe::column_sums(self.gemm, &read(queries)?, &pages, spans);
        Gating::from_column_sums(&sums, spans, params, &Device::Cpu)
    }

    fn compute_attention_probabilities(
        &self,
        queries: &Tensor,
        cache: &KvCache,
        layer: usize,
        batch: &Batch,
        window: Option<usize>,
        gating: Option<&Gating>,
    ) -> Result<Tensor> {
        let (words, table) = (read(&cache.pages)?, gating.map(|gating| read(&gating.factors)).transpose()?);
        let pages = Pages::new(self.layout(cache.heads), &words, layer, batch);
        let weights =
            probe::compute_probabilities(self.gemm, &read(queries)?, &pages, window, factors(table.as_deref(), gating));
        Tensor::from_vec(weights, ((), batch.segments[0].positions.end), &Device::Cpu)
    }

    fn attribute(&self, cache: &KvCache, attribution: &Attribution) -> Result<Vec<Vec<f32>>> {
        let guard = read(&cache.pages)?;
        let words: &[f32] = &guard;
        let line_count = attribution.layers.len() * attribution.get_head_count(cache)?;
        let kv_head_count = cache.heads.count;
        let attribute_query = |query: &AttributionQuery| -> Result<Vec<Vec<f32>>> {
            let batch = Batch::new(vec![query.segment.clone()], attribution.layer_count);
            let run_task = |task: usize| {
                let (layer, window) = attribution.layers[task / kv_head_count];
                let pages = Pages::new(self.layout(cache.heads), words, layer, &batch);
                let queries = read(&query.layer_queries[task / kv_head_count])?;
                Ok(probe::sum_squared_shares(
                    self.gemm,
                    &queries,
                    &pages,
                    window,
                    task % kv_head_count,
                    query.sentences,
                ))
            };
            let tasks = (0..attribution.layers.len() * kv_head_count).into_par_iter();
            // Added in task order, so that the result does not depend on the threads.
            let mut means = vec![0.0; query.segment.positions.len() * query.sentences.len()];
            for sums in tasks.map(run_task).collect::<Result<Vec<_>>>()? {
                means.iter_mut().zip(sums).for_each(|(mean, sum)| *mean += sum / line_count as f32);
            }
            Ok(means.chunks(query.sentences.len()).map(<[f32]>::to_vec).collect())
        };
        Ok(attribution.queries.par_iter().map(attribute_query).collect::<Result<Vec<_>>>()?.concat())
    }
}

fn factors<'a>(table: Option<&'a [f32]>, gating: Option<&Gating>) -> Option<Factors<'a>> {
    Some(Factors::new(table?, gating?.gated))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::check::{Case, compare};
    use crate::{Blocks, ReferenceBackend};
    use candle_core::quantized::{GgmlDType, QTensor};

    #[test]
    fn every_instruction_set_matches_the_reference() {
        let shape = |hidden, count, size, group, tokens, window| Case {
            hidden,
            kv_heads: Heads { count, size },
            group,
            tokens,
            window,
        };
        let cases = [
            Case::quick(64, 4),
            shape(1101, 1, 128, 7, 333, Some(70)),
            shape(40, 3, 24, 1, 257, None),
            shape(64, 2, 80, 2, 64, Some(20)),
        ];
        for isa in instruction_sets() {
            for (dtype, int8) in [(DType::F32, false), (DType::BF16, false), (DType::BF16, true)] {
                for case in &cases {
                    let errors = compare(&Cpu::new(isa, dtype).unwrap().with_int8(int8), case);
                    assert!(errors.is_ok(), "{dtype:?} {case:?}: {errors:?}");
                }
            }
        }
    }

    #[test]
    fn the_start_up_check_passes_for_real_shapes_with_the_coarsest_rounding() {
        for (size, group) in [(64, 1), (64, 3), (64, 7), (128, 1), (128, 3), (128, 5), (128, 8)] {
            for isa in instruction_sets() {
                compare(&Cpu::new(isa, DType::BF16).unwrap().with_int8(true), &Case::quick(size, group)).unwrap();
            }
        }
    }

    fn instruction_sets() -> impl Iterator<Item = Isa> {
        Isa::available().into_iter().chain([Isa::emulated_avx512_bf16()])
    }

    /// The root mean square of the difference, over that of `expected`.
    fn relative_error(actual: &Tensor, expected: &Tensor) -> f32 {
        let energy = |tensor: &Tensor| tensor.sqr().unwrap().sum_all().unwrap().to_scalar::<f32>().unwrap();
        (energy(&(actual - expected).unwrap()) / energy(expected)).sqrt()
    }

    fn wavy(rows: usize, columns: usize) -> Tensor {
        let values =
            (0..rows * columns).map(|index| ((index * index % 9973) as f32).sin() * (1 + index / 32 % 5) as f32 + 0.3);
        Tensor::from_iter(values, &Device::Cpu).unwrap().reshape((rows, columns)).unwrap()
    }

    #[test]
    fn ggml_blocks_match_candles_reading_of_them() {
        use GgmlDType::{Q2K, Q4_0, Q4_1, Q4K, Q5_0, Q5_1, Q5K, Q6K, Q8_0};
        let same = [Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q4K, Q5K, Q6K, Q2K].map(|dtype| [dtype; 2]);
        for dtypes in same.into_iter().chain([[Q4K, Q6K], [Q5_0, Q8_0]]) {
            let (outputs, inputs) = (37, 512 + 3 * dtypes[0].block_size());
            let parts = dtypes.map(|dtype| {
                let bytes = QTensor::quantize(&wavy(outputs, inputs), dtype).unwrap().data().unwrap().to_vec();
                Matrix::Blocks(Blocks { dtype, bytes, outputs, inputs })
            });
            let run = |backend: &dyn Backend| {
                let linear = backend.pack(&parts, false, None).unwrap();
                let project = |rows| backend.project(&wavy(rows, inputs), &linear).unwrap();
                [backend.embed(&linear, &[0, 36, 37, 73]).unwrap(), project(9), project(2)]
            };
            let expected = run(&ReferenceBackend { dtype: DType::F32 });
            for isa in instruction_sets() {
                let actual = run(&Cpu::new(isa, DType::F32).unwrap());
                assert_eq!(relative_error(&actual[2], &actual[1].narrow(0, 0, 2).unwrap()), 0.0);
                let errors = [0, 1].map(|index| relative_error(&actual[index], &expected[index]));
                assert!(errors[0] < 1e-3 && errors[1] < 4e-3, "{dtypes:?} on {}: {errors:?}", isa.name());
            }
        }
    }

    #[test]
    fn int8_holds_the_largest_products_which_are_of_a_row_with_itself() {
        // One input alone rotates to 64 of equal size, and equal inputs rotate to one alone.
        let patterns: [fn(usize) -> f32; 3] = [|input| f32::from(input % 64 == 5), |_| 1.0, |_| -1.0];
        let patterns = patterns.map(|pattern| Tensor::from_iter((0..576).map(pattern), &Device::Cpu).unwrap());
        let x = Tensor::cat(&[Tensor::stack(&patterns, 0).unwrap(), wavy(5, 576)], 0).unwrap();
        let parts = [Matrix::Dense(x.clone())];
        let run = |backend: &dyn Backend| backend.project(&x, &backend.pack(&parts, false, None).unwrap()).unwrap();
        let expected = run(&ReferenceBackend { dtype: DType::F32 });
        for isa in instruction_sets() {
            let actual = run(&Cpu::new(isa, DType::F32).unwrap().with_int8(true));
            for row in 0..8 {
                let own = |products: &Tensor| products.get(row).unwrap().get(row).unwrap();
                assert!(relative_error(&own(&actual), &own(&expected)) < 0.05, "row {row} on {}", isa.name());
            }
        }
    }

    #[test]
    fn int8_survives_an_outlier_that_the_weights_ignore() {
        let spike = |height: f32| {
            Tensor::from_iter((0..512).map(|input| if input == 5 { height } else { 1.0 }), &Device::Cpu).unwrap()
        };
        let x = wavy(8, 512).broadcast_mul(&spike(100.0)).unwrap();
        let parts = [Matrix::Dense(wavy(72, 512).narrow(0, 8, 64).unwrap().broadcast_mul(&spike(0.0)).unwrap())];
        let run = |backend: &dyn Backend| backend.project(&x, &backend.pack(&parts, false, None).unwrap()).unwrap();
        for isa in instruction_sets() {
            let error = relative_error(
                &run(&Cpu::new(isa, DType::F32).unwrap().with_int8(true)),
                &run(&ReferenceBackend { dtype: DType::F32 }),
            );
            // Unrotated, a byte step of 100/127 would be an error of about 0.23.
            assert!(error < 0.1, "{}: {error}", isa.name());
        }
    }
}
