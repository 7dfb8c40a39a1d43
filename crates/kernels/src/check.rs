//! Runs one steered layer on a backend and on the reference backend, and compares every result.

use candle_core::{DType, Device, Result, Tensor, bail};
use dsas_method::{Gated, Span, Spans, SteeringParams};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use crate::{
    Attribution, AttributionQuery, Backend, Batch, Gating, Heads, Matrix, Norm, PAGE_TOKENS, Page, ReferenceBackend,
    Rope, Segment,
};

const LAYERS: usize = 2;
const LAYER: usize = 1;

/// The shape of a comparison.
#[derive(Clone, Debug)]
pub struct Case {
    pub hidden: usize,
    pub kv_heads: Heads,
    /// Query heads for each key head.
    pub group: usize,
    /// At least 64.
    pub tokens: usize,
    pub window: Option<usize>,
}

impl Case {
    /// A case small enough for every start-up.
    pub fn quick(head_size: usize, group: usize) -> Self {
        Self { hidden: 64, kv_heads: Heads { count: 2, size: head_size }, group, tokens: 200, window: Some(140) }
    }

    /// Paragraphs of uneven lengths whose edges fall inside tiles, one of them a single token.
    fn spans(&self) -> Spans {
        let end = self.tokens - 15;
        let edges = [3, end / 5, end / 5 + 1, end / 2, end * 5 / 7, end];
        let paragraphs = edges.windows(2).map(|pair| pair[0]..pair[1]).collect();
        Spans { paragraphs, question: end + 2..end + 11, length: self.tokens }
    }
}

/// Each operation's largest error, as a share of the reference's largest value. Fails past the type's tolerance.
pub fn compare(backend: &dyn Backend, case: &Case) -> Result<Vec<(&'static str, f32)>> {
    let tolerance = match backend.weight_size(None) {
        4.0.. => 1e-4,
        2.0.. => 4e-2,
        _ => 1e-1,
    };
    let (expected, gating) = run(&ReferenceBackend { dtype: backend.dtype() }, case, None)?;
    let (actual, _) = run(backend, case, Some(&gating))?;
    let result = |name| &expected.iter().find(|result| result.0 == name).expect("a named result").1;
    if error(result("steered attention"), result("plain attention")) < f32::min(10.0 * tolerance, 0.5) {
        bail!("steering changes too little for {case:?} to test it");
    }
    let errors: Vec<_> = actual.iter().map(|(name, values)| (*name, error(values, result(name)))).collect();
    match errors.iter().find(|(_, error)| *error > tolerance) {
        Some((name, error)) => bail!(
            "{name} on {}: relative error {error:.1e} against the reference backend exceeds {tolerance}",
            backend.name()
        ),
        None => Ok(errors),
    }
}

fn error(actual: &[f32], expected: &[f32]) -> f32 {
    if actual.len() != expected.len() || actual.iter().chain(expected).any(|value| !value.is_finite()) {
        return f32::INFINITY;
    }
    let largest = |values: &mut dyn Iterator<Item = f32>| values.map(f32::abs).fold(0.0, f32::max);
    largest(&mut actual.iter().zip(expected).map(|(a, b)| a - b)) / largest(&mut expected.iter().copied())
}

type Results = Vec<(&'static str, Vec<f32>)>;

fn host(tensor: &Tensor) -> Result<Vec<f32>> {
    tensor.force_contiguous()?.to_device(&Device::Cpu)?.to_dtype(DType::F32)?.flatten_all()?.to_vec1()
}

/// Attention is steered by `held` where given, because rounding can flip a rank and with it a gate.
fn run(backend: &dyn Backend, case: &Case, held: Option<&Gating>) -> Result<(Results, Gating)> {
    let Case { hidden, kv_heads, group, tokens, window } = *case;
    let heads = Heads { count: kv_heads.count * group, ..kv_heads };
    let device = backend.device();
    let mut rng = StdRng::seed_from_u64(7);
    let mut random = |rows: usize, columns: usize, scale: f32| {
        let values = (0..rows * columns).map(|_| rng.random_range(-scale..scale)).collect();
        Tensor::from_vec(values, (rows, columns), &Device::Cpu)
    };
    let mut linear = |outputs: usize, inputs: usize, gated: bool| {
        let scale = (3.0 / inputs as f32).sqrt();
        let parts = [random(outputs, inputs, scale)?, random(outputs, inputs, scale)?].map(Matrix::Dense);
        let bias = random(1 + usize::from(gated), outputs, 0.5)?.flatten_all()?;
        backend.pack(&parts[..1 + usize::from(gated)], gated, Some(&bias))
    };
    let norm = |size: usize, gain: f32| -> Result<Norm> {
        let weight = Tensor::from_iter((0..size).map(|i| gain * (0.9 + 0.05 * (i % 5) as f32)), device)?;
        Ok(Norm { weight, epsilon: 1e-5 })
    };
    let frequencies = Tensor::from_iter((0..heads.size / 2).map(|pair| 0.8f32.powi(pair as i32)), device)?;
    let rope = Rope { frequencies, scale: 1.1 };

    // Two sequences, on scattered pages.
    let table = tokens.div_ceil(PAGE_TOKENS) * LAYERS;
    let cache = backend.allocate(kv_heads, 2 * table)?;
    let [first, second]: [Vec<Page>; 2] = [0, 1].map(|odd| (0..table as Page).rev().map(|i| 2 * i + odd).collect());
    let batch = |segments: &[(std::ops::Range<usize>, &[Page])], op: &dyn Fn(&Batch) -> Result<Tensor>| {
        let segments = segments.iter().map(|(positions, pages)| Segment { positions: positions.clone(), pages });
        op(&Batch::new(segments.collect(), LAYERS))
    };
    let both = [(0..tokens, &first[..]), (0..37, &second[..])];

    let ids: Vec<u32> = (0..tokens as u32 + 37).map(|row| row * 7 % 101).collect();
    let residual = backend.embed(&linear(101, hidden, false)?, &ids)?;
    let mut results = vec![("embedding", host(&residual)?)];
    let normed = backend.rms_norm(&residual, &norm(hidden, 1.0)?)?;
    let projected = backend.project(&normed, &linear(heads.width(), hidden, false)?)?;
    results.extend([("norm", host(&normed)?), ("projection", host(&projected)?)]);
    let inner = backend.project(&normed, &linear(hidden + 40, hidden, true)?)?;
    backend.project_add(&inner, &linear(hidden, hidden + 40, false)?, &residual)?;
    results.extend([("gated projection", host(&inner)?), ("added projection", host(&residual)?)]);
    let (words, copy) = (residual.flatten_all()?, Tensor::zeros(residual.elem_count(), DType::F32, device)?);
    let piece = |from, to, length| Ok((words.narrow(0, from, length)?, copy.narrow(0, to, length)?));
    backend.copy(&[piece(1, 70, words.elem_count() - 75), piece(9, 2, 65)].into_iter().collect::<Result<Vec<_>>>()?)?;
    results.push(("copy", host(&copy)?));

    // Attention gets fresh inputs, because it would magnify the rounding of quantised projections.
    let mut fresh = |width| backend.rms_norm(&random(ids.len(), width, 1.0)?.to_device(device)?, &norm(width, 1.0)?);
    let (queries, keys_values) = (fresh(heads.width())?, fresh(2 * kv_heads.width())?);
    let plain = batch(&both, &|batch| {
        backend.apply_rope(&queries, heads, Some(&norm(heads.size, 2.5)?), Some(&rope), batch)?;
        backend.apply_rope(&keys_values, kv_heads, None, Some(&rope), batch)?;
        backend.store(&keys_values, &cache, LAYER, batch)?;
        backend.attend(&queries, &cache, LAYER, batch, None, None)
    })?;
    results.extend([("rotation", host(&queries)?), ("plain attention", host(&plain.narrow(0, 0, tokens)?)?)]);
    results.push(("ragged attention", host(&plain)?));

    let spans = case.spans();
    let params = SteeringParams { beta: 0.2, top_k: 4, ..SteeringParams::default() };
    let rows = |rows: std::ops::Range<usize>| queries.narrow(0, rows.start, rows.len());
    let question = rows(spans.question.clone())?;
    let question_batch = Tensor::cat(&[&question, &rows(tokens - 1..tokens)?], 0)?;
    let gating =
        backend.gate(&question_batch, &cache, LAYER, &Batch::for_question(&spans, &first, LAYERS), &spans, &params)?;
    results.push(("flows", host(&gating.figures.get(0)?)?));
    // Gates and factors must follow exactly from the backend's own flows.
    let figures: Vec<Vec<f64>> = gating.figures.to_vec2()?;
    let gates = dsas_method::gates(&figures[0], &spans, &params);
    let factors = dsas_method::Factors::table(&gates, &spans, &params, Gated::Score, Gating::table_width(&spans));
    if gates.iter().zip(&figures[1]).any(|(a, b)| (a - b).abs() > 1e-6)
        || error(&host(&gating.factors)?, &factors) > 1e-6
    {
        bail!("the gates on {} do not follow from its flows", backend.name());
    }

    let held = held.unwrap_or(&gating);
    let held = Gating { figures: held.figures.clone(), factors: held.factors.to_device(device)?, gated: held.gated };
    let damping = Gating::new(vec![0.0; 5], vec![1.0, 0.02, 0.02, 1.0, 0.02], &spans, &params, Gated::Weight, device)?;
    let mask = Gating::mask(&[2..9, 11..spans.question.start - 3], spans.question.start..tokens, device)?;
    let attend = |queries: &Tensor, segments: &[_], window, gating| {
        host(&batch(segments, &|batch| backend.attend(queries, &cache, LAYER, batch, window, gating))?)
    };
    let last_rows = Tensor::cat(&[rows(tokens - 1..tokens)?, rows(tokens + 36..tokens + 37)?], 0)?;
    let weights = |gating| {
        batch(&[(spans.question.clone(), &first)], &|batch| {
            backend.compute_attention_probabilities(&question, &cache, LAYER, batch, window, gating)
        })
    };
    let pooled =
        |top_k| host(&backend.pool(&weights(None)?, &[&spans.paragraphs[..], &[0..0, 1..2]].concat(), top_k)?);
    let sentences = [&spans.paragraphs[2..], &[Span::default()], &spans.paragraphs[..2]].concat();
    let layer_queries = [tokens - 3..tokens, tokens + 36..tokens + 37].map(|range| Ok(vec![rows(range)?; 2]));
    let layer_queries = layer_queries.into_iter().collect::<Result<Vec<_>>>()?;
    let attributed = [(tokens - 3..tokens, &first, &sentences[..]), (36..37, &second, &[1..9, 20..30])];
    let attributed =
        attributed.into_iter().zip(&layer_queries).map(|((positions, pages, sentences), layer_queries)| {
            AttributionQuery { segment: Segment { positions, pages }, layer_queries, sentences }
        });
    let attributed: Vec<_> = attributed.collect();
    let attribution =
        Attribution { layers: &[(LAYER, None), (LAYER, window)], layer_count: LAYERS, queries: &attributed };
    results.extend([
        ("attribution", backend.attribute(&cache, &attribution)?.concat()),
        ("steered attention", attend(&rows(0..tokens)?, &both[..1], None, Some(&held))?),
        ("windowed chunk", attend(&rows(51..tokens)?, &[(51..tokens, &first)], window, Some(&held))?),
        ("steered last row", attend(&rows(tokens - 1..tokens)?, &[(tokens - 1..tokens, &first)], None, Some(&held))?),
        ("decode", attend(&last_rows, &[(tokens - 1..tokens, &first), (36..37, &second)], window, None)?),
        // A GPU splits longer contexts over blocks, and writes their output by another path.
        ("short context", attend(&rows(0..60)?, &[(0..60, &first)], None, Some(&held))?),
        ("short decode", attend(&rows(tokens + 36..tokens + 37)?, &[(36..37, &second)], None, None)?),
        ("damped attention", attend(&rows(0..tokens)?, &both[..1], None, Some(&damping))?),
        ("masked attention", attend(&question, &[(spans.question.clone(), &first)], None, Some(&mask))?),
        ("masked weights", host(&weights(Some(&mask))?)?),
        ("steered weights", host(&weights(Some(&held))?)?),
        ("damped weights", host(&weights(Some(&damping))?)?),
        ("pooled weights", pooled(usize::MAX)?),
        ("top weights", pooled(3)?),
    ]);
    Ok((results, gating))
}
