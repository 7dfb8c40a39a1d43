//! One choice's tokens as text, tool calls, log-probabilities and citations.

use dsas_engine::Finish;
use dsas_prompt::{Delta, OutputParser};

use super::event::{ChosenToken, FinishReason, TokenEvent};
use crate::attribution::CitationBuilder;

pub struct ChoiceState {
    index: usize,
    parser: OutputParser,
    citations: Option<CitationBuilder>,
    allows_parallel_calls: bool,
    has_called: bool,
    /// The log-probabilities of tokens whose text the parser withholds, and how many of their bytes it has released.
    withheld: Vec<ChosenToken>,
    released_bytes: usize,
}

impl ChoiceState {
    pub fn new(
        index: usize,
        parser: OutputParser,
        citations: Option<CitationBuilder>,
        allows_parallel_calls: bool,
    ) -> Self {
        Self {
            index,
            parser,
            citations,
            allows_parallel_calls,
            has_called: false,
            withheld: Vec::new(),
            released_bytes: 0,
        }
    }

    pub fn push_token(
        &mut self,
        id: u32,
        logprobs: Option<ChosenToken>,
        sentence_weights: Vec<(usize, f32)>,
        finish: Option<Finish>,
    ) -> TokenEvent {
        let is_text = finish != Some(Finish::EndToken);
        let was_reasoning = self.parser.is_reasoning();
        let mut deltas = if is_text { self.parser.push(id) } else { Vec::new() };
        if finish.is_some() {
            deltas.extend(self.parser.finish(finish == Some(Finish::Length)));
        }
        let mut is_stopped = self.parser.is_stopped() || !is_text;
        if let Some(first_call) = deltas.iter().position(|delta| matches!(delta, Delta::Call(_))) {
            self.has_called = true;
            if !self.allows_parallel_calls {
                deltas.truncate(first_call + 1);
                is_stopped = true;
            }
        }
        let finish_reason = match is_stopped {
            true if self.has_called => Some(FinishReason::ToolCalls),
            true => Some(FinishReason::Stop),
            false => finish.map(|_| FinishReason::Length),
        };
        let is_content = is_text && !was_reasoning && !self.parser.is_reasoning();
        if let Some(citations) = &mut self.citations {
            citations.push(if is_content { sentence_weights } else { Vec::new() }, &deltas);
        }
        if is_content {
            self.withheld.extend(logprobs);
        }
        TokenEvent {
            choice: self.index,
            logprobs: self.release_logprobs(&deltas),
            deltas,
            finish_reason,
            citations: self.citations.take_if(|_| finish_reason.is_some()).map(CitationBuilder::finish),
        }
    }

    /// The log-probabilities that may be sent with `deltas`. The others could reveal a stop string.
    fn release_logprobs(&mut self, deltas: &[Delta]) -> Vec<ChosenToken> {
        if !self.parser.is_withholding() {
            self.released_bytes = 0;
            return std::mem::take(&mut self.withheld);
        }
        self.released_bytes +=
            deltas.iter().map(|delta| if let Delta::Content(text) = delta { text.len() } else { 0 }).sum::<usize>();
        let mut token_count = 0;
        for token in &self.withheld {
            let Some(rest) = self.released_bytes.checked_sub(token.chosen.bytes.len()) else { break };
            self.released_bytes = rest;
            token_count += 1;
        }
        self.withheld.drain(..token_count).collect()
    }
}
