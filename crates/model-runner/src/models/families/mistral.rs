use super::{Family, llama};

pub const FAMILY: Family = Family {
    model_type: "mistral",
    default_window: Some(4096),
    has_window: |config, layer| config.is_listed_as_sliding(layer).unwrap_or(true),
    ..llama::FAMILY
};
