//! Reads a model's attention features for labelled requests, or takes them from an earlier run.

use std::sync::Arc;

use anyhow::{Context, Result};
use dsas_engine::{Queue, QueueLimits};
use dsas_method::Spans;
use dsas_method::focus::{AttentionFeatures, Example, LexicalFeatures, Profile};
use dsas_model_runner::FeatureSet;
use dsas_pipeline::{LoadedModel, Scorer, ScorerSession, get_passage_spans, resolve_layer_count};
use dsas_prompt::{Chat, Prompt, PromptError, ScoringInput};

use super::groups::ExampleGroup;
use crate::config::model::ModelArgs;
use crate::datasets::result_cache::{ResultCache, compute_model_key};

#[derive(Clone)]
enum Subject {
    ServedModel(Arc<LoadedModel>),
    Scorer(Arc<Scorer>),
}

pub struct FeatureReader {
    pub blank_profile: Profile,
    subject: Subject,
    cache: ResultCache<AttentionFeatures>,
    key_qualifiers: Vec<String>,
}

/// One request's features. Identical paragraphs have one column in a scorer's.
struct Reading {
    attention_features: AttentionFeatures,
    lexical_features: LexicalFeatures,
    /// For each of the prompt's paragraphs.
    columns: Vec<usize>,
    /// With a paragraph for each column.
    spans: Spans,
}

impl FeatureReader {
    pub async fn load(
        args: ModelArgs,
        is_scorer: bool,
        layer_count: Option<usize>,
        cache: ResultCache<AttentionFeatures>,
    ) -> Result<Self> {
        let key_qualifiers = args.list_key_qualifiers();
        let (blank_profile, subject) = if is_scorer {
            let scorer = args.load_as_scorer(layer_count).await?;
            (scorer.profile.clone(), Subject::Scorer(scorer))
        } else {
            let model = args.load_for_calibration().await?;
            let layer_count = resolve_layer_count(layer_count, model.identity.layers)?;
            (Profile::blank(model.identity.clone(), layer_count), Subject::ServedModel(model))
        };
        Ok(Self { blank_profile, subject, cache, key_qualifiers })
    }

    /// Requests that exceed the context are left out.
    pub async fn read_group(&mut self, group: &ExampleGroup, group_index: usize) -> Result<Vec<(Example, Spans)>> {
        let mut examples = Vec::new();
        for (chat, ask) in &group.chats {
            let rendered = match &self.subject {
                Subject::ServedModel(model) => model.format.render(chat, model.engine.capacity.max_model_len),
                Subject::Scorer(scorer) => scorer.format.render(chat, usize::MAX / 8),
            };
            let prompt = match rendered {
                Err(PromptError::TooLong { .. }) => continue,
                result => result?,
            };
            let spans = prompt.spans().context("it has no text")?;
            let Reading { attention_features, lexical_features, columns, spans } = match self.subject.clone() {
                Subject::ServedModel(model) => self.read_prompt(&model, chat, &prompt, spans).await?,
                Subject::Scorer(scorer) => self.read_passages(&scorer, chat, &prompt, &spans).await?,
            };
            let mut supporting = vec![false; spans.paragraphs.len()];
            for (paragraph, column) in prompt.paragraphs.iter().zip(columns) {
                supporting[column] |= ask.supporting.contains(&paragraph.document);
            }
            let example =
                Example { group: group_index, attention_features, lexical_features, supporting, broad: ask.broad };
            examples.push((example, spans));
        }
        Ok(examples)
    }

    async fn read_prompt(
        &mut self,
        model: &LoadedModel,
        chat: &Chat,
        prompt: &Prompt,
        spans: Spans,
    ) -> Result<Reading> {
        let layer_count = self.blank_profile.layers;
        let inputs = (&model.identity, layer_count, &prompt.tokens, &spans.paragraphs, &spans.question);
        let key = compute_model_key(model.accelerator.as_ref(), &self.key_qualifiers, &inputs);
        if self.cache.get(&key).is_none() {
            let feature_set = FeatureSet::PerHead { layer_count, top_ks: vec![Profile::TOP_K] };
            let mut result = model.read_features(prompt, feature_set, model.engine.acquire_permit()?, [0; 32]).await?;
            self.cache.add(key.clone(), result.evidence.features.remove(0))?;
        }
        Ok(Reading {
            attention_features: self.cache.get(&key).context("the features were just added")?.clone(),
            lexical_features: prompt.lexical_features(&chat.documents),
            columns: (0..spans.paragraphs.len()).collect(),
            spans,
        })
    }

    /// A stored reading also serves for fewer layers, whose lines are its first.
    async fn read_passages(
        &mut self,
        scorer: &Arc<Scorer>,
        chat: &Chat,
        prompt: &Prompt,
        spans: &Spans,
    ) -> Result<Reading> {
        let input = Arc::new(ScoringInput::new(chat, prompt));
        let Profile { model, layers, .. } = &self.blank_profile;
        let share_count = 2 * layers * model.heads * input.count_passages();
        let passages =
            (0..input.count_passages()).map(|index| Ok(input.encode_passage(&scorer.format, index, false)?.tokens));
        let query = input.encode_query(&scorer.format)?;
        let inputs = (model, passages.collect::<Result<Vec<_>>>()?, query.preamble, query.tokens, query.question);
        let key = compute_model_key(scorer.accelerator.as_ref(), &self.key_qualifiers, &inputs);
        if self.cache.get(&key).is_none_or(|features| features.shares.len() < share_count) {
            let mut permit = Queue::new(QueueLimits::NONE).acquire_permit()?;
            let features = ScorerSession::new(scorer, &mut permit, [0; 32]).read_features(&input).await?;
            self.cache.add(key.clone(), features)?;
        }
        let mut attention_features = self.cache.get(&key).context("the features were just added")?.clone();
        attention_features.shares.truncate(share_count);
        Ok(Reading {
            attention_features,
            lexical_features: input.compute_lexical_features(),
            columns: input.passage_indexes.clone(),
            spans: get_passage_spans(&input, spans),
        })
    }
}
