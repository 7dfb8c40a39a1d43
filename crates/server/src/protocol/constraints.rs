//! The fields that constrain an answer's content: OpenAI's, and those of vLLM, SGLang and llama.cpp.

use dsas_prompt::ContentFormat;
use serde::Deserialize;
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

use super::error::ApiError;
use super::json::check_json;

/// Above the grammar's own limit, whose error is more specific.
const MAX_SCHEMA_TEXT_VALUES: usize = 1 << 16;

#[derive(Deserialize, ToSchema)]
pub struct ResponseFormat {
    pub r#type: ResponseFormatType,
    /// OpenAI's `{"name", "schema"}`.
    #[schema(value_type = Option<Object>)]
    pub json_schema: Option<Map<String, Value>>,
    /// The schema itself, as llama.cpp takes it.
    #[schema(value_type = Option<Object>)]
    pub schema: Option<Map<String, Value>>,
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum ResponseFormatType {
    Text,
    JsonObject,
    JsonSchema,
}

/// Other servers' fields for constraining an answer. At most one may be set, and not beside `response_format`.
#[derive(Deserialize, ToSchema)]
pub struct ConstraintFields {
    pub structured_outputs: Option<StructuredOutputs>,
    pub guided_json: Option<JsonSchema>,
    pub guided_regex: Option<String>,
    pub guided_choice: Option<Vec<String>>,
    /// The same as `guided_json`.
    pub json_schema: Option<JsonSchema>,
    /// The same as `guided_regex`.
    pub regex: Option<String>,
    #[schema(ignore)]
    pub guided_grammar: Option<Value>,
    #[schema(ignore)]
    pub grammar: Option<Value>,
    #[schema(ignore)]
    pub ebnf: Option<Value>,
    #[schema(ignore)]
    pub structural_tag: Option<Value>,
}

/// As in vLLM.
#[derive(Default, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct StructuredOutputs {
    pub json: Option<JsonSchema>,
    pub json_object: Option<bool>,
    pub regex: Option<String>,
    pub choice: Option<Vec<String>>,
    #[schema(ignore)]
    pub grammar: Option<Value>,
    #[schema(ignore)]
    pub structural_tag: Option<Value>,
    /// No effect: spacing is always fixed.
    #[serde(rename = "disable_any_whitespace")]
    _disable_any_whitespace: Option<bool>,
    /// No effect: objects that list their keys are always closed.
    #[serde(rename = "disable_additional_properties")]
    _disable_additional_properties: Option<bool>,
}

#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected a JSON schema, as an object or as its text")]
pub enum JsonSchema {
    #[schema(value_type = Object)]
    Object(Map<String, Value>),
    Text(String),
}

/// The keys of OpenAI's `json_schema` that do not constrain the answer.
const METADATA_KEYS: [&str; 3] = ["name", "description", "strict"];

/// The one format that the request asks for, and the field that holds it.
pub fn parse_content_format(
    fields: ConstraintFields,
    response_format: Option<ResponseFormat>,
) -> Result<Option<(ContentFormat, &'static str)>, ApiError> {
    let structured = fields.structured_outputs.unwrap_or_default();
    let unsupported = [
        ("guided_grammar", fields.guided_grammar),
        ("grammar", fields.grammar),
        ("ebnf", fields.ebnf),
        ("structural_tag", fields.structural_tag),
        ("structured_outputs.grammar", structured.grammar),
        ("structured_outputs.structural_tag", structured.structural_tag),
    ];
    if let Some((param, _)) = unsupported.iter().find(|(_, value)| value.as_ref().is_some_and(|value| value != "")) {
        return Err(ApiError::invalid(*param, "is not supported; use a JSON schema, a regular expression or a choice"));
    }

    let any_object = structured.json_object.filter(|&is_set| is_set).map(|_| json!({"type": "object"}));
    let schemas = [
        ("response_format", response_format.map(get_schema).transpose()?.flatten()),
        ("guided_json", parse_schema("guided_json", fields.guided_json)?),
        ("json_schema", parse_schema("json_schema", fields.json_schema)?),
        ("structured_outputs.json", parse_schema("structured_outputs.json", structured.json)?),
        ("structured_outputs.json_object", any_object),
    ];
    let regexes = [
        ("guided_regex", fields.guided_regex),
        ("regex", fields.regex),
        ("structured_outputs.regex", structured.regex),
    ];
    let choices = [("guided_choice", fields.guided_choice), ("structured_outputs.choice", structured.choice)];
    if let Some((param, _)) = choices.iter().find(|(_, choices)| choices.as_ref().is_some_and(Vec::is_empty)) {
        return Err(ApiError::invalid(*param, "must not be empty"));
    }
    let mut formats = (schemas.map(|(param, schema)| (schema.map(ContentFormat::JsonSchema), param)).into_iter())
        .chain(regexes.map(|(param, regex)| (regex.map(ContentFormat::Regex), param)))
        .chain(choices.map(|(param, choices)| (choices.map(ContentFormat::Choice), param)))
        .filter_map(|(format, param)| Some((format?, param)));
    match (formats.next(), formats.next()) {
        (Some((_, first)), Some((_, second))) => {
            Err(ApiError::invalid(second, format!("cannot be combined with `{first}`")))
        }
        (format, _) => Ok(format),
    }
}

fn parse_schema(param: &str, schema: Option<JsonSchema>) -> Result<Option<Value>, ApiError> {
    let object = schema.map(|schema| match schema {
        JsonSchema::Object(object) => Ok(object),
        JsonSchema::Text(text) => check_json(text.as_bytes(), MAX_SCHEMA_TEXT_VALUES)
            .and_then(|()| serde_json::from_str::<Map<String, Value>>(&text).map_err(|error| error.to_string())),
    });
    let object =
        object.transpose().map_err(|cause| ApiError::invalid(param, format!("is not a JSON object: {cause:.200}")))?;
    Ok(object.map(Value::from))
}

fn get_schema(ResponseFormat { r#type, json_schema, schema }: ResponseFormat) -> Result<Option<Value>, ApiError> {
    let has_wrapper = json_schema.is_some();
    let mut wrapper = json_schema.unwrap_or_default();
    wrapper.retain(|key, value| !value.is_null() && !METADATA_KEYS.contains(&key.as_str()));
    let wrapped = wrapper.shift_remove("schema");
    if let (None, Some(key)) = (&wrapped, wrapper.keys().next()) {
        let problem = format!("has the key `{key:.100}` but no `schema`; put the schema in `json_schema.schema`");
        return Err(ApiError::invalid("response_format.json_schema", problem));
    }
    match (r#type, wrapped, schema.map(Value::from)) {
        (_, Some(wrapped), _) if !wrapped.is_object() => {
            Err(ApiError::invalid("response_format.json_schema.schema", "must be a JSON schema object"))
        }
        (_, Some(wrapped), Some(schema)) if wrapped != schema => {
            Err(ApiError::invalid("response_format", "has two different schemas"))
        }
        (_, Some(schema), _) | (_, None, Some(schema)) => Ok(Some(schema)),
        (ResponseFormatType::Text, ..) => Ok(None),
        (ResponseFormatType::JsonObject, ..) => Ok(Some(json!({"type": "object"}))),
        (ResponseFormatType::JsonSchema, ..) if has_wrapper => Ok(Some(json!({}))),
        (ResponseFormatType::JsonSchema, ..) => Err(ApiError::invalid("response_format.json_schema", "is required")),
    }
}
