//! Which paragraphs matter: their scores, the steering that follows from them, and the report.

mod external;
mod independent;
mod options;
mod report;
mod scorer;
mod selector;
mod windows;

pub use external::ExternalSelection;
pub use independent::{ScorerSession, ScorerUsage, get_passage_spans};
pub use options::{FOCUS_UNAVAILABLE, Mode, SelectionOptions};
pub use report::{AttentionReport, LayerReport, ParagraphReport, Report};
pub(crate) use selector::DocumentSelector;
pub use windows::WindowedScorer;
