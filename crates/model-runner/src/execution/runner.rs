//! A decoder with its cache, and the stages of a step around the layer loop.

use std::collections::HashMap;

use candle_core::{Result, Tensor};
use dsas_kernels::{Attribution, AttributionQuery, KvCache, PAGE_TOKENS, SamplingInput, Segment};
use dsas_method::Span;

use super::forward::ForwardPass;
use super::limits::{Capacity, StepLimits};
use super::prefill::PrefillState;
use super::step::{ModelOutput, PrefillId, PrefillOutput, RunnerOutput, ScheduledPrefill, SchedulerOutput};
use crate::loader::Budget;
use crate::models::Decoder;
use crate::steering::{Evidence, Probe, SteeringMode, get_late_layers};

pub struct Runner {
    pub capacity: Capacity,
    pub limits: StepLimits,
    decoder: Decoder,
    cache: KvCache,
    prefills: HashMap<PrefillId, PrefillState>,
}

/// Consecutive rows of one sequence that have passed the last layer.
struct FinalRows<'a> {
    segment: Segment<'a>,
    sentences: &'a [Span],
    /// Empty if there are no sentences.
    layer_queries: Vec<Tensor>,
    /// Each with its row.
    sampling_inputs: Vec<(usize, &'a SamplingInput)>,
}

impl Runner {
    pub fn new(decoder: Decoder, budget: Budget, thread_count: usize) -> Result<Self> {
        let Decoder { config, backend, .. } = &decoder;
        let capacity = Capacity {
            layer_count: config.layers.len(),
            page_count: budget.pages,
            residual_pages_per_block: (PAGE_TOKENS * config.hidden).div_ceil(backend.page_words(config.kv_heads)),
            max_model_len: budget.max_model_len,
            vocab_size: config.vocab_size,
        };
        let limits = StepLimits::new(config, backend.device(), thread_count);
        let cache = backend.allocate(config.kv_heads, budget.pages)?;
        Ok(Self { capacity, limits, decoder, cache, prefills: HashMap::new() })
    }

    pub fn is_healthy(&self) -> bool {
        self.decoder.backend.device().synchronize().is_ok()
    }

    /// After an error, the step's prefills are lost and the pages that it wrote are undefined.
    pub fn execute(&mut self, step: &SchedulerOutput) -> Result<RunnerOutput> {
        self.prefills.retain(|id, _| step.live_prefills.contains(id));
        let mut prefills = step.prefills.iter().map(|prefill| self.take_state(prefill)).collect::<Result<Vec<_>>>()?;
        for &(source, destination) in &step.page_copies {
            let source = self.cache.pages.get(source as usize)?.force_contiguous()?;
            self.cache.pages.get(destination as usize)?.slice_set(&source, 0, 0)?;
        }

        let decode_tokens: Vec<u32> = step.decodes.iter().flat_map(|decode| &decode.tokens).copied().collect();
        let mut pass = ForwardPass {
            decoder: &self.decoder,
            cache: &self.cache,
            capacity: &self.capacity,
            prefill_chunk_size: self.limits.prefill_chunk_size,
            step,
            prefills: &mut prefills,
            decode_residual: (!decode_tokens.is_empty()).then(|| self.decoder.embed(&decode_tokens)).transpose()?,
            decode_queries: Vec::new(),
        };
        pass.run()?;
        let (residuals, final_rows) = collect_final_rows(&pass)?;
        let mut outputs = self.sample_outputs(&residuals, &final_rows)?.into_iter();

        let decodes = outputs.by_ref().take(step.decodes.len()).collect();
        let prefills = step
            .prefills
            .iter()
            .zip(prefills)
            .map(|(scheduled, state)| self.conclude_prefill(scheduled, state, &mut outputs));
        Ok(RunnerOutput { decodes, prefills: prefills.collect::<Result<_>>()? })
    }

    fn take_state(&mut self, prefill: &ScheduledPrefill) -> Result<PrefillState> {
        let mut state = match self.prefills.remove(&prefill.id) {
            Some(state) => state,
            None => PrefillState::new(&prefill.plan, &self.decoder, &self.cache, &self.capacity)?,
        };
        if let Some(gates) = &prefill.deferred_gates {
            state.probes.deferred_gates = Some(gates.clone());
        }
        Ok(state)
    }

    /// One list for each of `final_rows`, whose residual rows are those of `residuals` in turn.
    fn sample_outputs(&self, residuals: &[Tensor], final_rows: &[FinalRows]) -> Result<Vec<Vec<ModelOutput>>> {
        let backend = &self.decoder.backend;
        if final_rows.is_empty() {
            // Otherwise the scheduler would run ahead of the device, and see new requests late.
            return backend.device().synchronize().map(|()| Vec::new());
        }
        let logits = self.decoder.compute_logits(&Tensor::cat(residuals, 0)?)?;
        let mut inputs = Vec::new();
        let mut first_row = 0;
        for rows in final_rows {
            inputs.extend(rows.sampling_inputs.iter().map(|&(row, input)| (first_row + row, input)));
            first_row += rows.segment.positions.len();
        }
        let mut tokens = backend.sample(&logits, &inputs)?.into_iter();
        let mut weights = self.attribute_rows(final_rows)?.into_iter();
        let collect_outputs = |rows: &FinalRows| {
            let cited_row_count = if rows.sentences.is_empty() { 0 } else { rows.segment.positions.len() };
            let weights: Vec<Vec<f32>> = weights.by_ref().take(cited_row_count).collect();
            let create_output = |(&(row, _), token)| ModelOutput {
                token,
                sentence_weights: weights.get::<usize>(row).cloned().unwrap_or_default(),
            };
            rows.sampling_inputs.iter().zip(&mut tokens).map(create_output).collect()
        };
        Ok(final_rows.iter().map(collect_outputs).collect())
    }

    /// The sentence weights of every row that may cite, in one pass.
    fn attribute_rows(&self, final_rows: &[FinalRows]) -> Result<Vec<Vec<f32>>> {
        let queries = final_rows.iter().filter(|rows| !rows.sentences.is_empty()).map(|rows| AttributionQuery {
            segment: rows.segment.clone(),
            layer_queries: &rows.layer_queries,
            sentences: rows.sentences,
        });
        let queries: Vec<_> = queries.collect();
        if queries.is_empty() {
            return Ok(Vec::new());
        }
        let layer_count = self.capacity.layer_count;
        let layers: Vec<_> =
            get_late_layers(layer_count).map(|layer| (layer, self.decoder.config.layers[layer].window)).collect();
        self.decoder.backend.attribute(&self.cache, &Attribution { layers: &layers, layer_count, queries: &queries })
    }

    fn conclude_prefill(
        &mut self,
        scheduled: &ScheduledPrefill,
        mut state: PrefillState,
        outputs: &mut impl Iterator<Item = Vec<ModelOutput>>,
    ) -> Result<PrefillOutput> {
        let steering = scheduled.plan.steering.as_deref();
        if let Some(inputs) = &scheduled.sampling_inputs {
            let evidence = steering.map_or(Ok(Evidence::default()), |steering| state.probes.into_evidence(steering))?;
            let outputs = if inputs.is_empty() { Vec::new() } else { outputs.next().expect("its row was sampled") };
            return Ok(PrefillOutput::Finished { evidence, outputs });
        }
        let output = match (steering, scheduled.segments.last()) {
            (Some(steering), Some(segment))
                if matches!(steering.mode, SteeringMode::Deferred(_))
                    && segment.layers.end == steering.get_feature_layers(self.capacity.layer_count).end
                    && segment.probes.contains(&Probe::Features) =>
            {
                PrefillOutput::Paused(state.probes.take_features(steering)?)
            }
            _ => PrefillOutput::InProgress,
        };
        self.prefills.insert(scheduled.id, state);
        Ok(output)
    }
}

/// The decode rows, followed by the final row of each prefill that samples, and the tensors of their residual rows.
fn collect_final_rows<'a>(pass: &ForwardPass<'a>) -> Result<(Vec<Tensor>, Vec<FinalRows<'a>>)> {
    let mut residuals = Vec::from_iter(pass.decode_residual.clone());
    let mut final_rows = Vec::new();
    let mut first_row = 0;
    for decode in &pass.step.decodes {
        let layer_queries = pass.decode_queries.iter().filter(|_| !decode.sentences.is_empty());
        final_rows.push(FinalRows {
            segment: decode.to_segment(),
            sentences: &decode.sentences,
            layer_queries: layer_queries
                .map(|queries| queries.narrow(0, first_row, decode.tokens.len()))
                .collect::<Result<_>>()?,
            sampling_inputs: decode.sampling_inputs.iter().enumerate().collect(),
        });
        first_row += decode.tokens.len();
    }
    for (scheduled, state) in pass.step.prefills.iter().zip(pass.prefills.iter()) {
        let Some(inputs) = scheduled.sampling_inputs.as_ref().filter(|inputs| !inputs.is_empty()) else { continue };
        let length = scheduled.plan.tokens.len();
        residuals.push(state.residual.narrow(0, length - 1 - state.first_position, 1)?);
        final_rows.push(FinalRows {
            segment: Segment { positions: length - 1..length, pages: &scheduled.block_table },
            sentences: &scheduled.plan.sentences,
            layer_queries: state.final_queries.clone(),
            sampling_inputs: inputs.iter().map(|input| (0, input)).collect(),
        });
    }
    Ok((residuals, final_rows))
}
