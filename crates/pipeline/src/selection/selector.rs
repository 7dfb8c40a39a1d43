//! The owner of `focus`: it decides which paragraphs are kept, sets up a prompt's steering, and reports the result.

use std::sync::{Arc, OnceLock};

use dsas_engine::{Continuation, Request};
use dsas_method::focus::{AttentionFeatures, FallbackReason, Selection, Splice};
use dsas_method::{Span, Spans, SteeringParams, key_paragraphs};
use dsas_model_runner::{AttentionStudy, Evidence, FeatureSet, LayerGates, Steering, SteeringMode};
use dsas_prompt::{Chat, Paragraph, Prompt, ScoringInput};

use super::independent::{ScorerSession, get_passage_spans};
use super::options::{Mode, SelectionOptions};
use super::report::{AttentionReport, LayerReport, ParagraphReport, Report};
use super::scorer::ParagraphScorer;
use crate::error::PipelineError;
use crate::model::LoadedModel;

/// An attention study has a value for each pair of paragraphs.
const MAX_STUDIED_PARAGRAPHS: usize = 64;

pub struct DocumentSelector {
    pub options: SelectionOptions,
    paragraphs: Vec<Paragraph>,
    /// `None` without paragraphs.
    spans: Option<Spans>,
    scorer: ParagraphScorer,
    scorer_name: String,
    /// Of the model that is steered.
    layer_count: usize,
    steering_mode: SteeringMode,
    /// Why steering cannot apply, if that is known before the prefill.
    skip_reason: Option<&'static str>,
    /// Made once, so that a sequence that is preempted continues as it began.
    decision: OnceLock<Decision>,
}

struct Decision {
    scores: Vec<f64>,
    selection: Selection,
    /// The last layer that the scores were read from.
    layer: usize,
}

impl DocumentSelector {
    pub fn for_model(
        model: &LoadedModel,
        options: SelectionOptions,
        chat: &Chat,
        prompt: &Prompt,
    ) -> Result<Self, PipelineError> {
        let (scorer, name) = match &model.scorer {
            Some(scorer)
                if options.mode == Mode::Focus && !(scorer.is_replaced_by_self() && model.profile.is_some()) =>
            {
                (ParagraphScorer::Separate(Arc::new(ScoringInput::new(chat, prompt))), scorer.get_name())
            }
            _ => (ParagraphScorer::from_model(model, prompt, &chat.documents, options.params.top_k), &*model.name),
        };
        Self::new(options, prompt, scorer, name, model.engine.capacity.layer_count)
    }

    pub(super) fn new(
        options: SelectionOptions,
        prompt: &Prompt,
        scorer: ParagraphScorer,
        scorer_name: &str,
        layer_count: usize,
    ) -> Result<Self, PipelineError> {
        let SelectionOptions { mode, params, .. } = options;
        let paragraph_count = prompt.paragraphs.len();
        if options.attention && paragraph_count > MAX_STUDIED_PARAGRAPHS {
            let problem = format!("takes at most {MAX_STUDIED_PARAGRAPHS} paragraphs, not {paragraph_count}");
            return Err(PipelineError::invalid("dsas.attention", problem));
        }
        let skip_conditions = [
            ("mode_off", mode == Mode::Off),
            ("no_paragraphs", paragraph_count == 0),
            ("no_question", prompt.question.is_none()),
            ("single_paragraph", paragraph_count == 1),
            ("no_steered_layers", params.steered_layers(layer_count).is_empty()),
            ("stages_off", !params.cgw && !params.ras),
            ("two_paragraphs", mode == Mode::Focus && paragraph_count == 2),
            ("beta_one", mode == Mode::Focus && params.beta == 1.0),
        ];
        let skip_reason = skip_conditions.into_iter().find_map(|(reason, holds)| holds.then_some(reason));
        let steering_mode = match mode {
            // Gates that change no score are still computed, so that `explain` shows them.
            Mode::Paper if prompt.question.is_some() => SteeringMode::Paper(params),
            Mode::Focus if skip_reason.is_none() => SteeringMode::Deferred(params),
            _ => SteeringMode::Plain,
        };
        Ok(Self {
            options,
            paragraphs: prompt.paragraphs.clone(),
            spans: prompt.spans(),
            scorer,
            scorer_name: scorer_name.into(),
            layer_count,
            steering_mode,
            skip_reason,
            decision: OnceLock::new(),
        })
    }

    /// Whether [`Self::run_scorer`] must come before [`Self::add_steering`].
    pub fn needs_scorer(&self) -> bool {
        matches!(self.scorer, ParagraphScorer::Separate(_)) && self.spans.is_some()
    }

    /// Decides by a separate scorer. Returns the prompt's tokens in the paragraphs that the scorer had cached.
    pub async fn run_scorer(&self, session: &mut ScorerSession<'_>) -> Result<usize, PipelineError> {
        let (ParagraphScorer::Separate(input), Some(spans)) = (&self.scorer, &self.spans) else { return Ok(0) };
        let SteeringParams { alpha, top_k, .. } = self.options.params;
        let passage_spans = get_passage_spans(input, spans);
        let (assessment, was_cached) = session.assess(input, top_k).await?;
        let Selection { mut kept, mut fallback_reason } = assessment.select(&passage_spans, alpha);
        let mut scores = assessment.scores;
        // A small scorer does not resolve a follow-up's pronouns, so what the earlier questions need is kept too.
        if let Some(joined) = input.join_earlier_questions() {
            let (assessment, _) = session.assess(&Arc::new(joined), top_k).await?;
            let selection = assessment.select(&passage_spans, alpha);
            kept.iter_mut().zip(selection.kept).for_each(|(kept, other)| *kept |= other);
            scores.iter_mut().zip(assessment.scores).for_each(|(score, other)| *score = score.max(other));
            fallback_reason = fallback_reason
                .or(selection.fallback_reason)
                .or(kept.iter().all(|&kept| kept).then_some(FallbackReason::SpreadEvidence));
        }
        let indexes = || input.passage_indexes.iter().copied();
        let kept = indexes().map(|index| kept[index] || self.skip_reason.is_some()).collect();
        self.decision.get_or_init(|| Decision {
            scores: indexes().map(|index| scores[index]).collect(),
            selection: Selection { kept, fallback_reason },
            layer: session.scorer.profile.layers - 1,
        });
        Ok(indexes().zip(&spans.paragraphs).filter(|&(index, _)| was_cached[index]).map(|(_, span)| span.len()).sum())
    }

    /// Which paragraphs are kept, and their scores, if some are left out of the prompt.
    pub(super) fn get_pruning(&self) -> Option<(&[bool], &[f64])> {
        let Decision { scores, selection, .. } = self.decision.get()?;
        (self.options.params.beta == 0.0 && selection.sets_aside()).then_some((&selection.kept, scores))
    }

    pub fn add_steering(self: &Arc<Self>, request: &mut Request) {
        let Some(spans) = self.spans.clone() else { return };
        let mut steering = Steering {
            spans,
            mode: self.steering_mode,
            features: self.scorer.get_feature_set(),
            study_top_k: self.options.attention.then_some(self.options.params.top_k),
        };
        if self.decision.get().is_some() {
            // No features are read. A prefill with gates pauses for them in the first steered layer.
            let first_steered = self.options.params.steered_layers(self.layer_count).start;
            steering.features = FeatureSet::PerHead { layer_count: first_steered + 1, top_ks: Vec::new() };
            match self.get_continuation(&request.prompt, &request.sentences) {
                Continuation::Replaced { prompt, sentences } => {
                    request.prompt = prompt;
                    request.sentences = sentences;
                    return;
                }
                Continuation::Unsteered if !self.options.attention => return,
                Continuation::Unsteered => steering.mode = SteeringMode::Plain,
                Continuation::Gated(_) => {}
            }
        }
        if matches!(steering.mode, SteeringMode::Deferred(_)) {
            let selector = self.clone();
            let tokens = request.prompt.clone();
            let sentences = request.sentences.clone();
            request.on_pause = Some(Box::new(move |features| {
                selector.decision.get_or_init(|| selector.decide(&features));
                selector.get_continuation(&tokens, &sentences)
            }));
        }
        request.steering = Some(steering);
    }

    /// By the served model's own features.
    fn decide(&self, features: &[AttentionFeatures]) -> Decision {
        let (ParagraphScorer::Profile { profile, .. }, Some(assessment), Some(spans)) =
            (&self.scorer, self.scorer.assess(features), &self.spans)
        else {
            unreachable!("focus was checked to have a profile and paragraphs")
        };
        let selection = assessment.select(spans, self.options.params.alpha);
        Decision { selection, scores: assessment.scores, layer: profile.layers - 1 }
    }

    fn get_continuation(&self, tokens: &[u32], sentences: &[Span]) -> Continuation {
        let Some((kept, scores)) = self.get_pruning() else {
            let selection = self.decision.get().map(|decision| &decision.selection);
            let gates = selection
                .filter(|selection| selection.sets_aside())
                .map(|selection| selection.gates(self.options.params.beta));
            return gates.map_or(Continuation::Unsteered, Continuation::Gated);
        };
        let (spans, passages): (Vec<_>, Vec<_>) =
            self.paragraphs.iter().map(|paragraph| (paragraph.tokens.clone(), paragraph.frame.clone())).unzip();
        let splice = Splice::new(&spans, &passages, kept, scores, tokens.len());
        // A header can be kept without its first sentence, which must not be cited for it.
        let is_kept = |sentence: &Span| kept[spans.partition_point(|span| span.start <= sentence.start) - 1];
        let moved = sentences.iter().zip(splice.spans(sentences));
        let sentences = moved.map(|(old, new)| if is_kept(old) { new } else { 0..0 }).collect();
        Continuation::Replaced { prompt: splice.apply(tokens), sentences }
    }

    pub fn create_report(&self, Evidence { features, layers, study }: Evidence) -> Report {
        let SteeringParams { alpha, beta, top_k, .. } = self.options.params;
        let decision = self.decision.get();
        let scores = decision.map_or_else(|| self.scorer.compute_scores(&features), |decision| decision.scores.clone());
        let layers = self.report_layers(layers);
        let paragraphs = self.paragraphs.iter().zip(scores).enumerate().map(|(index, (paragraph, score))| {
            let set_aside = decision.is_some_and(|decision| !decision.selection.kept[index]);
            let gate = match layers.len() {
                _ if set_aside => beta,
                0 => 1.0,
                // Rounding can leave the mean of equal gates just below them.
                count => (layers.iter().map(|layer| layer.gates[index]).sum::<f64>() / count as f64).max(beta),
            };
            let Paragraph { document, id, chars, .. } = paragraph.clone();
            ParagraphReport { document, id, start: chars.start, end: chars.end, score, gate, set_aside }
        });
        let fallback_reason =
            decision.and_then(|decision| decision.selection.fallback_reason).map(|reason| match reason {
                FallbackReason::BroadRequest => "broad_request",
                FallbackReason::NoClearEvidence => "no_clear_evidence",
                FallbackReason::SpreadEvidence => "spread_evidence",
            });
        let reason = self.skip_reason.or(fallback_reason).map(String::from);
        Report {
            mode: self.options.mode,
            applied: reason.is_none(),
            reason,
            alpha,
            beta,
            top_k,
            scorer: self.scorer_name.clone(),
            paragraphs: paragraphs.collect(),
            layers: self.options.explain.then_some(layers),
            attention: study.map(|AttentionStudy { question, target, paragraphs }| AttentionReport {
                question,
                target,
                paragraphs,
            }),
        }
    }

    /// In `focus` the flows are the scores, and a pruned prompt is reported as one layer: the one that decided.
    fn report_layers(&self, mut layers: Vec<LayerGates>) -> Vec<LayerReport> {
        if let Some(Decision { scores, selection, layer }) = self.decision.get() {
            if self.get_pruning().is_some() {
                layers = vec![LayerGates { layer: *layer, flows: Vec::new(), gates: selection.gates(0.0) }];
            }
            layers.iter_mut().for_each(|layer| layer.flows.clone_from(scores));
        }
        let convert =
            |LayerGates { layer, flows, gates }| LayerReport { layer, key: key_paragraphs(&gates), flows, gates };
        layers.into_iter().map(convert).collect()
    }
}
