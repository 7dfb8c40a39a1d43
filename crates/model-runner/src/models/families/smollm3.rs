use super::{Family, RawConfig, llama};

pub const FAMILY: Family = Family {
    model_type: "smollm3",
    default_rope_theta: 2e6,
    ties_embeddings_by_default: true,
    has_rope,
    has_window,
    ..llama::FAMILY
};

fn has_rope(config: &RawConfig, layer: usize) -> bool {
    match config.no_rope_layers.as_ref().and_then(|flags| flags.get(layer)) {
        // Despite the name, 1 means that the layer has rope.
        Some(&flag) => flag != 0,
        None => !(layer + 1).is_multiple_of(config.no_rope_layer_interval.unwrap_or(4)),
    }
}

fn has_window(config: &RawConfig, layer: usize) -> bool {
    config.use_sliding_window == Some(true) && config.is_listed_as_sliding(layer).unwrap_or(!has_rope(config, layer))
}
