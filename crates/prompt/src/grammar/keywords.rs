//! Rewrites keywords that pydantic and zod emit, and llguidance lacks, as ones that it enforces.

use std::collections::HashSet;

use serde_json::{Map, Value, json};

use super::schema::resolve_reference;

/// The keywords of a `propertyNames` schema that have a rewrite, or no effect.
const KEY_KEYWORDS: [&str; 8] = ["type", "title", "description", "enum", "const", "pattern", "minLength", "maxLength"];

/// Follows one `$ref` that has no siblings.
fn dereference(root: &Value, pointer: String) -> Option<(String, &Value)> {
    let is_reference = |schema: &&Value| schema.as_object().is_some_and(|keywords| keywords.len() == 1);
    let pointer = root.pointer(&pointer).filter(is_reference).and_then(resolve_reference).unwrap_or(pointer);
    root.pointer(&pointer).map(|schema| (pointer, schema))
}

fn get_allowed_values(schema: &Value) -> Option<&[Value]> {
    schema.get("const").map(std::slice::from_ref).or(schema["enum"].as_array().map(Vec::as_slice))
}

pub fn rewrite_keywords(root: &mut Value, pointer: &str) {
    rewrite_property_names(root, pointer);
    rewrite_discriminated_union(root, pointer);
    let Some(schema) = root.pointer_mut(pointer) else { return };
    if schema["not"] == json!({}) {
        *schema = false.into();
    } else if schema["uniqueItems"] == false {
        schema.as_object_mut().expect("it has a keyword").shift_remove("uniqueItems");
    }
}

/// A `propertyNames` that has no rewrite stays, and the compiler refuses it by name.
fn rewrite_property_names(root: &mut Value, pointer: &str) -> Option<()> {
    let key_schema = dereference(root, format!("{pointer}/propertyNames"))?.1.clone();
    let keywords = key_schema.as_object().cloned().or((key_schema == true).then(Map::new))?;
    if !keywords.keys().all(|keyword| KEY_KEYWORDS.contains(&keyword.as_str()))
        || keywords.get("type").is_some_and(|name| name != "string")
    {
        return None;
    }
    let length_pattern = (keywords.contains_key("minLength") || keywords.contains_key("maxLength")).then(|| {
        let max_length = key_schema["maxLength"].as_u64().map(|length| length.to_string()).unwrap_or_default();
        format!(r"^[\s\S]{{{},{max_length}}}$", key_schema["minLength"].as_u64().unwrap_or(0))
    });
    let patterns: Vec<String> =
        key_schema["pattern"].as_str().map(String::from).into_iter().chain(length_pattern).collect();

    let schema = root.pointer_mut(pointer)?.as_object_mut()?;
    let value_schema = schema.get("additionalProperties").cloned().unwrap_or(true.into());
    let has_patterns = schema.contains_key("patternProperties");
    match (get_allowed_values(&key_schema), &patterns[..]) {
        (None, []) => {}
        (Some(keys), []) if !has_patterns => {
            let get_schema = |key| schema.get("properties").and_then(|listed| listed.get(key)).unwrap_or(&value_schema);
            let properties = keys.iter().filter_map(Value::as_str).map(|key| (key, get_schema(key).clone())).collect();
            schema.insert("properties".into(), properties);
            schema.insert("additionalProperties".into(), false.into());
        }
        (None, [pattern]) if !has_patterns && !schema.contains_key("properties") => {
            schema.insert("patternProperties".into(), json!({pattern: value_schema}));
            schema.insert("additionalProperties".into(), false.into());
        }
        _ => return None,
    }
    schema.shift_remove("propertyNames").map(drop)
}

/// If one property's constant tells the branches apart, `oneOf` equals `anyOf` once that property is required.
fn rewrite_discriminated_union(root: &mut Value, pointer: &str) -> Option<()> {
    let schema = root.pointer(pointer).filter(|schema| schema.get("anyOf").is_none())?;
    let indexes = 0..schema.get("oneOf")?.as_array()?.len();
    let branches: Option<Vec<_>> = indexes.map(|index| dereference(root, format!("{pointer}/oneOf/{index}"))).collect();
    let (pointers, branches): (Vec<String>, Vec<&Value>) = branches?.into_iter().unzip();
    let is_discriminator = |key: &&String| {
        let mut seen = HashSet::new();
        branches.iter().all(|branch| {
            let values = get_allowed_values(&branch["properties"][key]).filter(|_| branch["type"] == "object");
            values.is_some_and(|values| values.iter().all(|value| seen.insert(value)))
        })
    };
    let discriminator =
        Value::from(branches.first()?["properties"].as_object()?.keys().find(is_discriminator)?.clone());
    for branch in pointers {
        let required =
            root.pointer_mut(&branch)?.as_object_mut()?.entry("required").or_insert(json!([])).as_array_mut()?;
        if !required.contains(&discriminator) {
            required.push(discriminator.clone());
        }
    }
    let schema = root.pointer_mut(pointer)?.as_object_mut()?;
    let branches = schema.shift_remove("oneOf")?;
    schema.insert("anyOf".into(), branches).map(drop)
}
