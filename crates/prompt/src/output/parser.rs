//! Turns an answer's tokens into whole characters, sorted into reasoning, content and tool calls.

use std::sync::Arc;

use crate::output::calls::CallParser;
use crate::output::matcher::StreamingMatcher;
use crate::{PromptFormat, ToolCall};

/// How a prompt leaves the answer to start.
#[derive(Clone, Copy, Debug)]
pub struct AnswerStyle {
    /// The answer goes on from text, so a leading space is part of it.
    pub continues: bool,
    /// The prompt has opened the reasoning.
    pub reasoning: bool,
    pub may_reason: bool,
}

impl AnswerStyle {
    pub const RAW: Self = Self { continues: true, reasoning: false, may_reason: false };
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Delta {
    Reasoning(String),
    Content(String),
    Call(ToolCall),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Opening,
    Reasoning,
    Content,
    Stopped,
}

pub struct OutputParser {
    format: Arc<PromptFormat>,
    phase: Phase,
    /// Whether spacing is being dropped from the start of the phase.
    trimming: bool,
    /// The first bytes of a character whose rest is still to come. An answer that ends there drops them.
    partial: Vec<u8>,
    calls: Option<CallParser>,
    /// Whether a grammar allows only calls, so that any other text is part of an unfinished one.
    requires_call: bool,
    stops: StreamingMatcher,
}

impl OutputParser {
    /// `stops` must not be empty strings. `tools` are the names that the model may call.
    pub fn new(
        format: Arc<PromptFormat>,
        style: AnswerStyle,
        stops: Vec<String>,
        tools: Vec<String>,
        requires_call: bool,
    ) -> Self {
        let phase = match style {
            AnswerStyle { reasoning: true, .. } => Phase::Reasoning,
            AnswerStyle { continues: true, .. } => Phase::Content,
            _ => Phase::Opening,
        };
        let calls = (!tools.is_empty()).then(|| CallParser::new(format.get_call_syntax(), tools, &format.vocabulary));
        Self {
            format,
            phase,
            trimming: style.reasoning,
            partial: Vec::new(),
            calls,
            requires_call,
            stops: StreamingMatcher::new(stops),
        }
    }

    /// Whether a stop string has ended the answer.
    pub fn is_stopped(&self) -> bool {
        self.phase == Phase::Stopped
    }

    /// Whether some text has been kept back as part of a stop string, or in case it is.
    pub fn is_withholding(&self) -> bool {
        self.is_stopped() || self.stops.is_holding()
    }

    pub fn is_reasoning(&self) -> bool {
        self.phase == Phase::Reasoning
    }

    pub fn push(&mut self, token: u32) -> Vec<Delta> {
        let (mut deltas, phase) = (Vec::new(), self.phase);
        match (phase, self.format.thinking) {
            (Phase::Stopped, _) => {}
            (Phase::Opening, Some((open, _))) if token == open => {
                (self.phase, self.trimming) = (Phase::Reasoning, true)
            }
            (Phase::Reasoning, Some((_, close))) if token == close => {
                (self.phase, self.trimming) = (Phase::Content, true)
            }
            (Phase::Reasoning, _) => deltas.extend(self.text(token).map(Delta::Reasoning)),
            (Phase::Opening | Phase::Content, _) => {
                self.phase = Phase::Content;
                if !self.calls.as_mut().is_some_and(|calls| calls.marker(token, &mut deltas)) {
                    let mut text = self.text(token).unwrap_or_default();
                    if phase == Phase::Opening && self.format.vocabulary.adds_space && text.starts_with(' ') {
                        text.remove(0);
                    }
                    match &mut self.calls {
                        Some(calls) => calls.push(&text, &mut deltas),
                        None => deltas.push(Delta::Content(text)),
                    }
                }
            }
        }
        self.apply_stops(deltas)
    }

    /// Releases what was held back in case it became a stop string or a call. `is_truncated` if a limit ended the answer.
    pub fn finish(&mut self, is_truncated: bool) -> Vec<Delta> {
        let mut deltas = Vec::new();
        if let Some(calls) = &mut self.calls {
            if is_truncated {
                calls.discard_unfinished_call();
            }
            calls.finish(&mut deltas);
        }
        let mut deltas = self.apply_stops(deltas);
        deltas.extend(Some(self.stops.flush()).filter(|held| !held.is_empty()).map(Delta::Content));
        deltas
    }

    /// The characters that a token completes.
    fn text(&mut self, token: u32) -> Option<String> {
        if !self.format.vocabulary.is_special(token) {
            self.partial.extend(self.format.vocabulary.bytes(token));
        }
        let tail = self.partial.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let unfinished = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let kept = self.partial.split_off(self.partial.len() - if unfinished { tail.len() } else { 0 });
        let whole = std::mem::replace(&mut self.partial, kept);
        let text = String::from_utf8_lossy(&whole);
        let text = if self.trimming { text.trim_start() } else { &text };
        self.trimming &= text.is_empty();
        (!text.is_empty()).then(|| text.to_owned())
    }

    fn apply_stops(&mut self, deltas: Vec<Delta>) -> Vec<Delta> {
        let pass = |delta| match delta {
            _ if self.phase == Phase::Stopped => None,
            Delta::Content(_) if self.requires_call => None,
            Delta::Content(text) => {
                let (released, found) = self.stops.push(&text);
                if found.is_some() {
                    self.phase = Phase::Stopped;
                }
                (!released.is_empty()).then_some(Delta::Content(released))
            }
            other => Some(other),
        };
        deltas.into_iter().filter_map(pass).collect()
    }
}
