//! A request, its validation, and the stream of events that answers it.

mod choice;
mod event;
mod prepare;
mod request;
mod stream;

pub use event::{ChosenToken, FinishReason, GenerationEvent, PromptEvent, TokenEvent, TokenLogprob};
pub use prepare::PreparedRequest;
pub use request::{GenerationInput, GenerationOptions, GenerationRequest, RawPrompt};
