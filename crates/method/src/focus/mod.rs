//! Mode `focus`: read the evidence out of the attention heads, follow its links, and set the rest aside.
//!
//! The first layers of a prefill give a [`AttentionFeatures`]. A model's [`Profile`] and a request's [`LexicalFeatures`] turn it into an
//! [`Assessment`], and that into a [`Selection`]. A [`Splice`] then makes a shorter prompt of what was kept.

mod attention_features;
mod fit;
mod lexical_features;
mod logistic;
mod profile;
mod selection;
mod sets;
mod splice;

pub use attention_features::AttentionFeatures;
pub use fit::{Example, Fitted, fit};
pub use lexical_features::{LexicalFeatures, Text};
pub use profile::{Identity, Profile, Weights};
pub use selection::{Assessment, FallbackReason, Selection};
pub use sets::LARGEST_SET;
pub use splice::{PassageSpan, Splice};
