//! The layer loop. In each layer, the decode rows and the prompts' chunks share their matrix products, and each
//! prompt attends with its own steering.

use std::ops::Range;
use std::rc::Rc;

use candle_core::{Result, Tensor};
use dsas_kernels::{Batch, KvCache, Segment};

use super::limits::{Capacity, split_evenly};
use super::prefill::PrefillState;
use super::step::{PrefillSegment, ScheduledDecode, ScheduledPrefill, SchedulerOutput, create_rope_segment};
use crate::models::Decoder;
use crate::steering::{ProbedLayer, get_late_layers};

pub struct ForwardPass<'a> {
    pub decoder: &'a Decoder,
    pub cache: &'a KvCache,
    pub capacity: &'a Capacity,
    pub prefill_chunk_size: usize,
    pub step: &'a SchedulerOutput,
    /// One for each of the step's prefills.
    pub prefills: &'a mut [PrefillState],
    /// Of all decode rows, if there are any.
    pub decode_residual: Option<Tensor>,
    /// The decode rows' queries in the layers that citations read, if any row may cite.
    pub decode_queries: Vec<Tensor>,
}

/// Consecutive rows of one residual tensor.
#[derive(Clone, PartialEq, Eq)]
enum Piece {
    Decode,
    /// The prefill's index in the step, and the positions.
    Prompt(usize, Range<usize>),
}

/// The rows of one matrix product.
struct MicroBatch<'a> {
    pieces: Vec<Piece>,
    batch: Batch<'a>,
    /// Attention runs on each piece apart. With one piece, `batch` serves and this is empty.
    piece_batches: Vec<Batch<'a>>,
    /// The rotary positions, if they differ from those of `batch`.
    shifted_batch: Option<Batch<'a>>,
}

impl MicroBatch<'_> {
    fn get_rope_batch(&self) -> &Batch<'_> {
        self.shifted_batch.as_ref().unwrap_or(&self.batch)
    }
}

/// A micro-batch's residual rows, and their normalised form.
struct LayerInput {
    residual: Tensor,
    normalised: Tensor,
}

impl<'a> ForwardPass<'a> {
    pub fn run(&mut self) -> Result<()> {
        // A `Batch` uploads its block tables once, so it is kept for as long as its rows stay the same.
        let mut previous_batches = Vec::new();
        for layer in 0..self.capacity.layer_count {
            let find_segment =
                |prefill: &'a ScheduledPrefill| prefill.segments.iter().find(|segment| segment.layers.contains(&layer));
            let segments: Vec<Option<&PrefillSegment>> = self.step.prefills.iter().map(find_segment).collect();
            let stored = self.pack_rows(&segments, |segment| &segment.stored, &previous_batches);
            previous_batches.extend(stored.iter().cloned());
            let advanced = self.pack_rows(&segments, |segment| &segment.advanced, &previous_batches);
            self.run_layer(layer, &segments, &stored, &advanced)?;
            previous_batches = [stored, advanced].concat();
        }
        Ok(())
    }

    fn run_layer(
        &mut self,
        layer: usize,
        segments: &[Option<&PrefillSegment>],
        stored: &[Rc<MicroBatch>],
        advanced: &[Rc<MicroBatch>],
    ) -> Result<()> {
        let mut last_input = None;
        for micro_batch in stored {
            let input = self.gather_input(layer, micro_batch)?;
            let keys_values =
                self.decoder.compute_keys_values(layer, &input.normalised, micro_batch.get_rope_batch())?;
            self.decoder.backend.store(&keys_values, self.cache, layer, &micro_batch.batch)?;
            last_input = Some((micro_batch, input));
        }
        for (index, segment) in segments.iter().enumerate() {
            segment.map_or(Ok(()), |segment| self.run_probes(layer, index, segment))?;
        }
        // The order is free, and the last micro-batch's input may still be at hand.
        for micro_batch in advanced.iter().rev() {
            let input = match last_input.take().filter(|(last, _)| Rc::ptr_eq(last, micro_batch)) {
                Some((_, input)) => input,
                None => self.gather_input(layer, micro_batch)?,
            };
            self.advance_rows(layer, micro_batch, &input)?;
        }
        Ok(())
    }

    /// Packs the decode rows and the prompts' rows into micro-batches. The decode rows do not count against the size.
    fn pack_rows(
        &self,
        segments: &[Option<&PrefillSegment>],
        get_positions: impl Fn(&PrefillSegment) -> &Range<usize>,
        reusable: &[Rc<MicroBatch<'a>>],
    ) -> Vec<Rc<MicroBatch<'a>>> {
        let mut groups = vec![Vec::from_iter(self.decode_residual.as_ref().map(|_| Piece::Decode))];
        let mut row_count = 0;
        for (index, segment) in segments.iter().enumerate() {
            let positions = segment.map(&get_positions).cloned().unwrap_or_default();
            for chunk in split_evenly(positions, self.prefill_chunk_size) {
                if row_count + chunk.len() > self.prefill_chunk_size {
                    groups.push(Vec::new());
                    row_count = 0;
                }
                row_count += chunk.len();
                groups.last_mut().expect("there is a group").push(Piece::Prompt(index, chunk));
            }
        }
        let get_micro_batch = |pieces: Vec<Piece>| {
            let existing = reusable.iter().find(|micro_batch| micro_batch.pieces == pieces);
            existing.cloned().unwrap_or_else(|| Rc::new(self.create_micro_batch(pieces)))
        };
        groups.into_iter().filter(|pieces| !pieces.is_empty()).map(get_micro_batch).collect()
    }

    fn create_micro_batch(&self, pieces: Vec<Piece>) -> MicroBatch<'a> {
        let list_segments = |piece: &Piece| match piece {
            Piece::Decode => self.step.decodes.iter().map(ScheduledDecode::to_segment).collect(),
            Piece::Prompt(index, positions) => {
                vec![Segment { positions: positions.clone(), pages: &self.step.prefills[*index].block_table }]
            }
        };
        let create_batch =
            |pieces: &[Piece]| Batch::new(pieces.iter().flat_map(list_segments).collect(), self.capacity.layer_count);
        let piece_batches = if pieces.len() > 1 { pieces.chunks(1).map(create_batch).collect() } else { Vec::new() };
        let get_rope_offset = |piece: &Piece| match piece {
            Piece::Decode => 0,
            Piece::Prompt(index, _) => self.step.prefills[*index].plan.rope_offset,
        };
        let shifted_batch = pieces.iter().any(|piece| get_rope_offset(piece) != 0).then(|| {
            let segments = pieces.iter().flat_map(|piece| {
                let rope_offset = get_rope_offset(piece);
                list_segments(piece)
                    .into_iter()
                    .map(move |segment| create_rope_segment(&segment.positions, rope_offset))
            });
            Batch::new(segments.collect(), self.capacity.layer_count)
        });
        MicroBatch { batch: create_batch(&pieces), piece_batches, shifted_batch, pieces }
    }

    /// Views of the pieces' residual rows.
    fn get_residuals(&self, micro_batch: &MicroBatch) -> Result<Vec<Tensor>> {
        let get_rows = |piece: &Piece| match piece {
            Piece::Decode => Ok(self.decode_residual.clone().expect("there are decode rows")),
            Piece::Prompt(index, positions) => {
                let prefill = &self.prefills[*index];
                prefill.residual.narrow(0, positions.start - prefill.first_position, positions.len())
            }
        };
        micro_batch.pieces.iter().map(get_rows).collect()
    }

    /// A single piece is used in place. Several are copied into one tensor.
    fn gather_input(&self, layer: usize, micro_batch: &MicroBatch) -> Result<LayerInput> {
        let residual = Tensor::cat(&self.get_residuals(micro_batch)?, 0)?;
        Ok(LayerInput { normalised: self.decoder.compute_attention_input(layer, &residual)?, residual })
    }

    fn run_probes(&mut self, layer: usize, index: usize, segment: &PrefillSegment) -> Result<()> {
        let scheduled = &self.step.prefills[index];
        let prefill = &mut self.prefills[index];
        // The boundary layer stores every position, and the last one exactly once before any row advances.
        if layer == scheduled.plan.boundary && segment.stored.end == scheduled.plan.tokens.len() {
            prefill.save_residual(&scheduled.plan, self.decoder, self.cache, self.capacity)?;
        }
        let Some(steering) = &scheduled.plan.steering else { return Ok(()) };
        let probed = ProbedLayer {
            decoder: self.decoder,
            cache: self.cache,
            index: layer,
            pages: &scheduled.block_table,
            residual: &prefill.residual,
            first_position: prefill.first_position,
            rope_offset: scheduled.plan.rope_offset,
        };
        prefill.probes.run_probes(&segment.probes, &probed, steering)
    }

    fn advance_rows(&mut self, layer: usize, micro_batch: &MicroBatch, input: &LayerInput) -> Result<()> {
        let queries = self.decoder.compute_queries(layer, &input.normalised, micro_batch.get_rope_batch())?;
        let residuals = self.get_residuals(micro_batch)?;
        let mut attended = Vec::new();
        let mut write_backs = Vec::new();
        let mut first_row = 0;
        for (index, (piece, residual)) in micro_batch.pieces.iter().zip(residuals).enumerate() {
            let row_count = residual.dim(0)?;
            let piece_queries = queries.narrow(0, first_row, row_count)?;
            let gating = match piece {
                Piece::Decode => None,
                Piece::Prompt(prefill, _) => self.prefills[*prefill].probes.get_gating(),
            };
            let batch = micro_batch.piece_batches.get(index).unwrap_or(&micro_batch.batch);
            attended.push(self.decoder.attend(layer, &piece_queries, self.cache, batch, gating)?);
            self.keep_cited_queries(layer, piece, &piece_queries)?;
            if micro_batch.pieces.len() > 1 {
                write_backs
                    .push((input.residual.narrow(0, first_row, row_count)?.flatten_all()?, residual.flatten_all()?));
            }
            first_row += row_count;
        }
        self.decoder.update_residual(layer, &Tensor::cat(&attended, 0)?, &input.residual)?;
        self.decoder.backend.copy(&write_backs)
    }

    /// They are copied, because a view would keep the whole micro-batch's queries allocated.
    fn keep_cited_queries(&mut self, layer: usize, piece: &Piece, queries: &Tensor) -> Result<()> {
        match piece {
            _ if !get_late_layers(self.capacity.layer_count).contains(&layer) => {}
            Piece::Decode => {
                if self.step.decodes.iter().any(|decode| !decode.sentences.is_empty()) {
                    self.decode_queries.push(queries.force_contiguous()?);
                }
            }
            Piece::Prompt(index, positions) => {
                let plan = &self.step.prefills[*index].plan;
                if positions.end == plan.tokens.len() && !plan.sentences.is_empty() {
                    let final_query = queries.narrow(0, positions.len() - 1, 1)?.force_contiguous()?;
                    self.prefills[*index].final_queries.push(final_query);
                }
            }
        }
        Ok(())
    }
}
