//! Runs a prompt's probes in one layer, and accumulates their results.

use candle_core::{Result, Tensor};
use dsas_kernels::{Batch, Gating, KvCache, Page, Segment};
use dsas_method::focus::AttentionFeatures;
use dsas_method::{Gated, Span, Spans};

use super::{AttentionStudy, Evidence, FeatureSet, LayerGates, Probe, Steering, SteeringMode};
use crate::execution::create_rope_segment;
use crate::models::Decoder;

/// Attention is read from at most this many of a span's last rows, which bounds the scores held at once.
const MAX_READ_ROWS: usize = 64;

/// Results stay on the device until they are needed, so that it never waits for the host in between.
#[derive(Default)]
pub struct ProbeState {
    /// The current layer's.
    gating: Option<Gating>,
    /// Unlike `gating`, it also applies to the features.
    pub mask: Option<Gating>,
    /// What the caller gave after a pause.
    pub deferred_gates: Option<Vec<f64>>,
    /// For each K, `[lines, paragraphs]` tensors.
    feature_lines: Vec<Vec<Tensor>>,
    layer_gates: Vec<(usize, Tensor)>,
    /// By layer, from the question and from the target.
    study_flows: [Vec<Tensor>; 2],
    /// By layer and paragraph.
    study_paragraphs: Vec<Tensor>,
}

/// One layer of one prompt, whose keys are all stored.
pub struct ProbedLayer<'a> {
    pub decoder: &'a Decoder,
    pub cache: &'a KvCache,
    pub index: usize,
    pub pages: &'a [Page],
    /// The residual stream entering the layer, from position `first_position` on.
    pub residual: &'a Tensor,
    pub first_position: usize,
    pub rope_offset: isize,
}

impl ProbedLayer<'_> {
    fn create_batch(&self, positions: Span) -> Batch<'_> {
        Batch::new(vec![Segment { positions, pages: self.pages }], self.decoder.layers.len())
    }

    fn compute_queries(&self, batch: &Batch) -> Result<Tensor> {
        let get_rows = |Segment { positions, .. }: &Segment| {
            self.residual.narrow(0, positions.start - self.first_position, positions.len())
        };
        let residual = Tensor::cat(&batch.segments.iter().map(get_rows).collect::<Result<Vec<_>>>()?, 0)?;
        let input = self.decoder.compute_attention_input(self.index, &residual)?;
        if self.rope_offset == 0 {
            return self.decoder.compute_queries(self.index, &input, batch);
        }
        let segments = batch.segments.iter().map(|segment| create_rope_segment(&segment.positions, self.rope_offset));
        self.decoder.compute_queries(self.index, &input, &Batch::new(segments.collect(), batch.layers))
    }

    /// `[heads, positions]`: the mean attention from the last rows of `span`. `queries` end where it does.
    fn compute_attention(&self, queries: &Tensor, span: &Span, gating: Option<&Gating>) -> Result<Tensor> {
        let Decoder { backend, config, .. } = self.decoder;
        let positions = get_last_rows(span, MAX_READ_ROWS);
        let row_count = positions.len();
        let queries = queries.narrow(0, queries.dim(0)? - row_count, row_count)?;
        let batch = self.create_batch(positions);
        let window = config.layers[self.index].window;
        backend.compute_attention_probabilities(&queries, self.cache, self.index, &batch, window, gating)?
            / row_count as f64
    }
}

fn get_last_rows(span: &Span, max_row_count: usize) -> Span {
    span.start.max(span.end.saturating_sub(max_row_count))..span.end
}

/// The queries of the question's last rows, followed by the target's.
struct QuestionQueries<'a> {
    layer: &'a ProbedLayer<'a>,
    batch: Batch<'a>,
    queries: Tensor,
}

const QUESTION: usize = 0;
const TARGET: usize = 1;

impl<'a> QuestionQueries<'a> {
    fn compute(layer: &'a ProbedLayer, spans: &Spans, max_row_count: usize) -> Result<Self> {
        let question = get_last_rows(&spans.question, max_row_count);
        let spans = Spans { paragraphs: Vec::new(), question, length: spans.length };
        let batch = Batch::for_question(&spans, layer.pages, layer.decoder.layers.len());
        Ok(Self { layer, queries: layer.compute_queries(&batch)?, batch })
    }

    /// `segment` is [`QUESTION`] or [`TARGET`].
    fn compute_attention(&self, segment: usize, gating: Option<&Gating>) -> Result<Tensor> {
        let queries = self.queries.narrow(0, 0, self.batch.segments[QUESTION].positions.len() + segment)?;
        self.layer.compute_attention(&queries, &self.batch.segments[segment].positions, gating)
    }
}

impl ProbeState {
    pub fn get_gating(&self) -> Option<&Gating> {
        self.gating.as_ref().or(self.mask.as_ref())
    }

    pub fn run_probes(&mut self, probes: &[Probe], layer: &ProbedLayer, steering: &Steering) -> Result<()> {
        let computes_gates = match steering.mode {
            SteeringMode::Paper(params) => params.steered_layers(layer.decoder.layers.len()).contains(&layer.index),
            _ => false,
        };
        let reads_question = probes.contains(&Probe::Features)
            || probes.contains(&Probe::Gates) && (computes_gates || steering.study_top_k.is_some());
        let max_row_count = if computes_gates { usize::MAX } else { MAX_READ_ROWS };
        let question =
            reads_question.then(|| QuestionQueries::compute(layer, &steering.spans, max_row_count)).transpose()?;
        for &probe in probes {
            match (probe, &question) {
                (Probe::Features, Some(question)) => self.read_features(question, steering)?,
                (Probe::Features, None) => unreachable!("the question's queries were computed"),
                (Probe::Gates, question) => self.update_gating(layer, question.as_ref(), steering)?,
                (Probe::Paragraph(index), _) => self.study_paragraph(layer, &steering.spans.paragraphs, index)?,
            }
        }
        Ok(())
    }

    fn read_features(&mut self, question: &QuestionQueries, steering: &Steering) -> Result<()> {
        let (segments, top_ks) = match &steering.features {
            FeatureSet::QuestionAttention => (&[QUESTION][..], &[usize::MAX][..]),
            FeatureSet::PerHead { top_ks, .. } if top_ks.is_empty() => return Ok(()),
            FeatureSet::PerHead { top_ks, .. } => (&[QUESTION, TARGET][..], &top_ks[..]),
        };
        self.feature_lines.resize(top_ks.len(), Vec::new());
        for &segment in segments {
            let attention = question.compute_attention(segment, self.mask.as_ref())?;
            for (lines, &top_k) in self.feature_lines.iter_mut().zip(top_ks) {
                lines.push(question.layer.decoder.backend.pool(&attention, &steering.spans.paragraphs, top_k)?);
            }
        }
        Ok(())
    }

    fn update_gating(
        &mut self,
        layer: &ProbedLayer,
        question: Option<&QuestionQueries>,
        steering: &Steering,
    ) -> Result<()> {
        let backend = &layer.decoder.backend;
        let spans = &steering.spans;
        match (steering.mode, question) {
            (SteeringMode::Paper(params) | SteeringMode::Deferred(params), _)
                if !params.steered_layers(layer.decoder.layers.len()).contains(&layer.index) => {}
            (SteeringMode::Paper(params), Some(QuestionQueries { queries, batch, .. })) => {
                self.gating = Some(backend.gate(queries, layer.cache, layer.index, batch, spans, &params)?);
            }
            (SteeringMode::Deferred(params), _) => {
                if let Some(gates) = self.deferred_gates.take() {
                    let flows = vec![0.0; gates.len()];
                    self.gating = Some(Gating::new(flows, gates, spans, &params, Gated::Weight, backend.device())?);
                }
            }
            _ => {}
        }
        self.layer_gates.extend(self.gating.as_ref().map(|gating| (layer.index, gating.figures.clone())));
        if let Some((top_k, question)) = steering.study_top_k.zip(question) {
            for (segment, flows) in self.study_flows.iter_mut().enumerate() {
                let attention = question.compute_attention(segment, self.gating.as_ref())?.sum_keepdim(0)?;
                flows.push(backend.pool(&attention, &spans.paragraphs, top_k)?);
            }
        }
        Ok(())
    }

    /// Later paragraphs get a share of 0.
    fn study_paragraph(&mut self, layer: &ProbedLayer, paragraphs: &[Span], index: usize) -> Result<()> {
        let source = &paragraphs[index];
        let queries = layer.compute_queries(&layer.create_batch(get_last_rows(source, MAX_READ_ROWS)))?;
        let attention = layer.compute_attention(&queries, source, self.gating.as_ref())?.mean_keepdim(0)?;
        let visible: Vec<Span> =
            paragraphs.iter().map(|span| span.start.min(source.end)..span.end.min(source.end)).collect();
        self.study_paragraphs.push(layer.decoder.backend.pool(&attention, &visible, usize::MAX)?);
        Ok(())
    }

    pub fn take_features(&mut self, steering: &Steering) -> Result<Vec<AttentionFeatures>> {
        let download = |lines: Vec<Tensor>| {
            let shares = match steering.features {
                FeatureSet::QuestionAttention => Tensor::cat(&lines, 0)?.sum(0)?,
                FeatureSet::PerHead { .. } => Tensor::cat(&lines, 0)?.flatten_all()?,
            };
            Ok(AttentionFeatures { paragraphs: steering.spans.paragraphs.len(), shares: shares.to_vec1()? })
        };
        std::mem::take(&mut self.feature_lines).into_iter().map(download).collect()
    }

    pub fn into_evidence(mut self, steering: &Steering) -> Result<Evidence> {
        let mut evidence = Evidence { features: self.take_features(steering)?, ..Evidence::default() };
        for (layer, figures) in self.layer_gates {
            let [flows, gates] = figures.to_vec2()?.try_into().expect("two lines");
            evidence.layers.push(LayerGates { layer, flows, gates });
        }
        if !self.study_paragraphs.is_empty() {
            let [question, target] = self.study_flows.map(|flows| Tensor::cat(&flows, 0)?.to_vec2());
            let count = steering.spans.paragraphs.len();
            let paragraphs = Tensor::cat(&self.study_paragraphs, 0)?.reshape(((), count, count))?.mean(0)?.to_vec2()?;
            evidence.study = Some(AttentionStudy { question: question?, target: target?, paragraphs });
        }
        Ok(evidence)
    }
}
