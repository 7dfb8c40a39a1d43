use super::{Family, qwen2};

pub const FAMILY: Family =
    Family { model_type: "qwen3", default_head_size: Some(128), has_qk_norm: true, ..qwen2::FAMILY };
