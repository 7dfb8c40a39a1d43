//! Validates `tools` and `tool_choice`.

use dsas_prompt::ToolChoice;
use serde_json::Value;

use super::request::{self as wire, ToolMode};
use crate::protocol::error::ApiError;

const MAX_TOOLS: usize = 512;

fn get_tool_name(tool: &Value) -> Option<&str> {
    tool["function"]["name"].as_str()
}

/// The tools that the model may call, and whether it must.
pub fn convert_tools(
    mut tools: Vec<Value>,
    choice: Option<wire::ToolChoice>,
) -> Result<(Vec<Value>, ToolChoice), ApiError> {
    let allowed =
        if let Some(wire::ToolChoice::Allowed { allowed_tools }) = &choice { allowed_tools.tools.len() } else { 0 };
    if tools.len().max(allowed) > MAX_TOOLS {
        return Err(ApiError::invalid("tools", format!("may list at most {MAX_TOOLS} tools")));
    }
    for (index, tool) in tools.iter().enumerate() {
        let is_name = |name: &str| {
            (1..=128).contains(&name.len())
                && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-.:".contains(&byte))
        };
        let (field, problem) = match get_tool_name(tool) {
            _ if tool["type"] != "function" => ("type", "must be `function`"),
            name if !name.is_some_and(is_name) => ("function.name", "must be 1 to 128 letters, digits or `_-.:`"),
            _ if !matches!(tool["function"]["parameters"], Value::Null | Value::Object(_)) => {
                ("function.parameters", "must be a JSON schema object")
            }
            _ => continue,
        };
        return Err(ApiError::invalid(format!("tools[{index}].{field}"), problem));
    }
    let check =
        |named: &wire::NamedTool| match tools.iter().any(|tool| get_tool_name(tool) == Some(&named.function.name)) {
            true => Ok(named.function.name.clone()),
            false => Err(ApiError::invalid(
                "tool_choice",
                format!("names `{:.128}`, which is not in `tools`", named.function.name),
            )),
        };
    let mode = match choice.unwrap_or(wire::ToolChoice::Mode(ToolMode::Auto)) {
        wire::ToolChoice::Mode(mode) => mode,
        wire::ToolChoice::Named(named) => return check(&named).map(|name| (tools, ToolChoice::Named(name))),
        wire::ToolChoice::Allowed { allowed_tools } => {
            let names = allowed_tools.tools.iter().map(check).collect::<Result<Vec<_>, _>>()?;
            tools.retain(|tool| names.iter().any(|name| get_tool_name(tool) == Some(name)));
            allowed_tools.mode
        }
    };
    match mode {
        ToolMode::None => Ok((Vec::new(), ToolChoice::Auto)),
        ToolMode::Auto => Ok((tools, ToolChoice::Auto)),
        ToolMode::Required if tools.is_empty() => {
            Err(ApiError::invalid("tool_choice", "is `required`, but there are no `tools`"))
        }
        ToolMode::Required => Ok((tools, ToolChoice::Required)),
    }
}
