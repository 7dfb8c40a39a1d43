use candle_core::{DType, Device, Result, Tensor};
use dsas_method::{Factors, Gated, Span, Spans, SteeringParams};
use rayon::prelude::*;

use crate::{Batch, Matrix, PAGE_TOKENS, SampledToken, SamplingInput, Segment};

/// The operations of a decoder on one device.
///
/// Tensors are contiguous, with one row a token. The residual stream is f32; other activations have whatever
/// type the backend likes, and only go back into it.
pub trait Backend: Send + Sync {
    /// For logs, such as `cpu (avx2)`.
    fn name(&self) -> String;

    fn device(&self) -> &Device;

    /// The type of keys and values, and of weights that are not quantised.
    fn dtype(&self) -> DType;

    /// The free bytes of a device that has its own memory.
    fn free_memory(&self) -> Result<Option<u64>> {
        Ok(None)
    }

    /// The bytes that a weight takes, given those it takes in a quantised checkpoint.
    fn weight_size(&self, _quantised: Option<f64>) -> f64 {
        self.dtype().size_in_bytes() as f64
    }

    /// Lays out matrices of one shape as one layer, whose outputs and `bias` are theirs in turn. If `gated` there are
    /// two, and the layer computes `silu(first · x) * (second · x)`.
    fn pack(&self, parts: &[Matrix], gated: bool, bias: Option<&Tensor>) -> Result<Linear>;

    /// The f32 rows of `table` for `tokens`, so that tied embeddings are stored once.
    fn embed(&self, table: &Linear, tokens: &[u32]) -> Result<Tensor>;

    /// Normalises rows of the residual stream.
    fn rms_norm(&self, residual: &Tensor, norm: &Norm) -> Result<Tensor>;

    fn project(&self, x: &Tensor, linear: &Linear) -> Result<Tensor>;

    /// Adds the projection to the f32 `sum`, in place.
    fn project_add(&self, x: &Tensor, linear: &Linear, sum: &Tensor) -> Result<()>;

    /// Normalises and then rotates the first `heads` heads of each row, in place.
    fn apply_rope(
        &self,
        x: &Tensor,
        heads: Heads,
        norm: Option<&Norm>,
        rope: Option<&Rope>,
        batch: &Batch,
    ) -> Result<()>;

    /// The size of a page in 32-bit words.
    fn page_words(&self, heads: Heads) -> usize;

    /// Writes rows of keys followed by values to their pages.
    fn store(&self, keys_values: &Tensor, cache: &KvCache, layer: usize, batch: &Batch) -> Result<()>;

    /// Causal attention over the last `window` positions, with every score multiplied by its factor.
    /// A batch with `gating` holds one sequence.
    fn attend(
        &self,
        queries: &Tensor,
        cache: &KvCache,
        layer: usize,
        batch: &Batch,
        window: Option<usize>,
        gating: Option<&Gating>,
    ) -> Result<Tensor>;

    /// One layer's gates. `question_batch` is the question's rows and then the target's; `queries` are theirs.
    fn gate(
        &self,
        queries: &Tensor,
        cache: &KvCache,
        layer: usize,
        question_batch: &Batch,
        spans: &Spans,
        params: &SteeringParams,
    ) -> Result<Gating>;

    /// `[heads, positions]` in f32: the attention that each position gets, summed over a batch of one short segment.
    fn compute_attention_probabilities(
        &self,
        queries: &Tensor,
        cache: &KvCache,
        layer: usize,
        batch: &Batch,
        window: Option<usize>,
        gating: Option<&Gating>,
    ) -> Result<Tensor>;

    /// `[lines, spans]`: for each line of f32 `weights`, the sum of the `top_k` largest in each span, which may be empty.
    fn pool(&self, weights: &Tensor, spans: &[Span], top_k: usize) -> Result<Tensor> {
        let pool =
            |line: Vec<f32>| spans.iter().map(|span| dsas_method::top_sum(&line[span.clone()], top_k) as f32).collect();
        Tensor::new(weights.to_vec2()?.into_par_iter().map(pool).collect::<Vec<Vec<f32>>>(), self.device())
    }

    /// For each row of each query, one weight for each sentence: the mean, over the layers and heads, of the square
    /// of the sentence's share of unsteered attention.
    ///
    /// A head that retrieves or copies puts most of its attention on one sentence, while the others spread theirs
    /// thinly. Squaring lets the first kind decide, with no need to know which heads those are.
    fn attribute(&self, cache: &KvCache, attribution: &Attribution) -> Result<Vec<Vec<f32>>>;

    /// Samples a token for each input, from the given row of the f32 `logits`. `None` where a logit is not finite.
    fn sample(&self, logits: &Tensor, inputs: &[(usize, &SamplingInput)]) -> Result<Vec<Option<SampledToken>>> {
        let vocab_size = logits.dim(1)?;
        let logits = logits.to_device(&Device::Cpu)?;
        let logits = crate::host::memory::read(&logits)?;
        let rows: Vec<&[f32]> = logits.chunks(vocab_size).collect();
        inputs.par_iter().map(|&(row, input)| input.sample_on_host(rows[row])).collect()
    }

    /// Copies each pair's first f32 vector over its second, which is as long. The two are not parts of one tensor.
    fn copy(&self, pairs: &[(Tensor, Tensor)]) -> Result<()> {
        pairs.iter().try_for_each(|(from, to)| to.slice_set(from, 0, 0))
    }

    /// A zeroed cache. Host memory is only committed as pages are written.
    fn allocate(&self, heads: Heads, pages: usize) -> Result<KvCache> {
        let words = self.page_words(heads);
        let zeros = match self.device() {
            Device::Cpu => crate::host::memory::aligned_zeros(pages * words)?,
            device => Tensor::zeros(pages * words, DType::F32, device)?,
        };
        Ok(KvCache { pages: zeros.reshape((pages, words))?, heads })
    }
}

/// The rows of one step whose sources are requested.
#[derive(Clone, Copy)]
pub struct Attribution<'a> {
    /// The index and the sliding window of each layer that is read.
    pub layers: &'a [(usize, Option<usize>)],
    /// Of the model.
    pub layer_count: usize,
    /// Not empty.
    pub queries: &'a [AttributionQuery<'a>],
}

/// Consecutive rows of one sequence.
pub struct AttributionQuery<'a> {
    pub segment: Segment<'a>,
    /// The rows' queries in each layer that is read.
    pub layer_queries: &'a [Tensor],
    /// At least one. They end before the rows, lie in any order, and may be empty.
    pub sentences: &'a [Span],
}

impl Attribution<'_> {
    pub(crate) fn get_head_count(&self, cache: &KvCache) -> Result<usize> {
        Ok(self.queries[0].layer_queries[0].dim(1)? / cache.heads.size)
    }
}

/// A number of attention heads and their size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Heads {
    pub count: usize,
    pub size: usize,
}

impl Heads {
    pub fn width(&self) -> usize {
        self.count * self.size
    }

    pub(crate) fn score_scale(&self) -> f32 {
        (self.size as f32).sqrt().recip()
    }
}

/// A linear layer in the layout of the backend that packed it.
#[derive(Clone)]
pub struct Linear {
    pub(crate) weight: Tensor,
    pub(crate) bias: Option<Tensor>,
    pub(crate) inputs: usize,
    pub(crate) outputs: usize,
    pub(crate) gated: bool,
    /// How the CPU holds integer weights.
    pub(crate) codes: Option<crate::host::weight_format::CodeFormat>,
}

impl Linear {
    pub(crate) fn check_tokens(&self, tokens: &[u32]) -> Result<()> {
        match tokens.iter().find(|&&token| token as usize >= self.outputs) {
            Some(token) => candle_core::bail!("token {token} is outside the vocabulary"),
            None => Ok(()),
        }
    }

    /// The plain layout: the parts one below the other, stored by `place`, with an f32 bias on the same device.
    pub(crate) fn stacked(
        parts: &[Matrix],
        gated: bool,
        bias: Option<&Tensor>,
        place: impl Fn(&Tensor) -> Result<Tensor>,
    ) -> Result<Self> {
        let weight = Tensor::cat(&parts.iter().map(|part| place(&part.dense()?)).collect::<Result<Vec<_>>>()?, 0)?;
        let bias = bias.map(|bias| bias.to_dtype(DType::F32)?.to_device(weight.device())).transpose()?;
        let (rows, inputs) = weight.dims2()?;
        Ok(Self { weight, bias, inputs, outputs: rows / (1 + usize::from(gated)), gated, codes: None })
    }
}

/// An RMS norm with f32 weights.
pub struct Norm {
    pub weight: Tensor,
    pub epsilon: f32,
}

/// Rotary embedding, pairing each value of a head's first half with one of its second.
pub struct Rope {
    /// f32 radians per position, one a pair.
    pub frequencies: Tensor,
    pub scale: f32,
}

/// Pages of keys and values.
pub struct KvCache {
    /// `[pages, words]`. The type is f32 only in name: what a page holds is up to its backend.
    pub pages: Tensor,
    pub(crate) heads: Heads,
}

/// One layer's steering, left on the device until a response needs it.
pub struct Gating {
    /// `[2, paragraphs]` in f64: flows, then gates.
    pub figures: Tensor,
    /// The table of [`Factors`].
    pub(crate) factors: Tensor,
    pub(crate) gated: Gated,
}

impl Gating {
    /// Kernels read factors a page at a time.
    pub(crate) fn table_width(spans: &Spans) -> usize {
        spans.length.next_multiple_of(2 * PAGE_TOKENS)
    }

    pub(crate) fn from_column_sums(
        sums: &[f32],
        spans: &Spans,
        params: &SteeringParams,
        device: &Device,
    ) -> Result<Self> {
        let flows = dsas_method::flows(sums, &spans.paragraphs, params.top_k);
        let gates = dsas_method::gates(&flows, spans, params);
        Self::new(flows, gates, spans, params, Gated::Score, device)
    }

    /// Steering by gates that the host has found.
    pub fn new(
        flows: Vec<f64>,
        gates: Vec<f64>,
        spans: &Spans,
        params: &SteeringParams,
        gated: Gated,
        device: &Device,
    ) -> Result<Self> {
        let table = Factors::table(&gates, spans, params, gated, Self::table_width(spans));
        let factors = Tensor::from_vec(table, (Factors::LINES, ()), device)?;
        Ok(Self { figures: Tensor::new(vec![flows, gates], device)?, factors, gated })
    }

    /// Hides `columns` from `rows`, which come after them and end the sequence.
    pub fn mask(columns: &[Span], rows: Span, device: &Device) -> Result<Self> {
        let spans = Spans { paragraphs: columns.to_vec(), length: rows.end, question: rows };
        let params = SteeringParams { ras: false, ..SteeringParams::default() };
        let zeros = vec![0.0; columns.len()];
        Self::new(zeros.clone(), zeros, &spans, &params, Gated::Weight, device)
    }
}

impl<'a> Batch<'a> {
    /// The rows that [`Backend::gate`] takes.
    pub fn for_question(spans: &Spans, pages: &'a [crate::Page], layers: usize) -> Self {
        let rows = [spans.question.clone(), spans.target()..spans.length];
        Self::new(rows.map(|positions| Segment { positions, pages }).to_vec(), layers)
    }
}
