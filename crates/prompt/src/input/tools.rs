//! How a model is told of tools and past calls. Whatever its template would drop is written out here.

use std::hash::{DefaultHasher, Hash, Hasher};

use itertools::Itertools;
use serde_json::{Value, json};

use crate::input::escaping::TemplateEscaper;
use crate::input::python::{self, JsonStyle};
use crate::input::template::Template;
use crate::{Chat, Role, ToolCall};

pub const ARGUMENTS_MARKER: &str = "[ARGS]";
pub const CALL_ID_MARKER: &str = "[CALL_ID]";

/// How a model writes a call.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum CallSyntax {
    /// `<tool_call>{"name", "arguments"}</tool_call>`: Qwen, SmolLM3, and models that have no syntax of their own.
    #[default]
    Hermes,
    /// A bare `{"name", "parameters"}`.
    Llama,
    /// `[TOOL_CALLS][{"name", "arguments"}, ...]`.
    MistralList,
    /// `[TOOL_CALLS]name[ARGS]{...}` for each call, from Mistral Small 3.2 on.
    MistralNamed,
}

impl CallSyntax {
    pub fn opener(self) -> Option<&'static str> {
        match self {
            Self::Hermes => Some("<tool_call>"),
            Self::Llama => None,
            Self::MistralList | Self::MistralNamed => Some("[TOOL_CALLS]"),
        }
    }

    pub fn closer(self) -> Option<&'static str> {
        (self == Self::Hermes).then_some("</tool_call>")
    }
}

#[derive(Clone, Copy, Default)]
pub struct ToolFormat {
    pub syntax: CallSyntax,
    /// Whether the template renders tools and their results.
    renders_tools: bool,
    renders_calls: bool,
    /// Whether it renders several calls in one message.
    renders_parallel_calls: bool,
}

impl ToolFormat {
    /// Finds out what a template renders by trying it.
    pub fn of(template: &Template) -> Self {
        let function =
            json!({"name": "probed_tool", "description": "", "parameters": {"type": "object", "properties": {}}});
        let call = |id, name| json!({"id": id, "type": "function", "function": {"name": name, "arguments": {}}});
        let question = json!({"role": "user", "content": "?"});
        let renders = |messages: Value, name: &str| {
            template
                .probe(json!({"messages": messages, "tools": [{"type": "function", "function": function}]}))
                .contains(name)
        };
        if !renders(json!([question]), "probed_tool") {
            return Self::default();
        }
        let syntax = if template.source.contains(ARGUMENTS_MARKER) {
            CallSyntax::MistralNamed
        } else if template.source.contains("[TOOL_CALLS]") {
            CallSyntax::MistralList
        } else if template.source.contains("<tool_call>") {
            CallSyntax::Hermes
        } else {
            CallSyntax::Llama
        };
        let calls = [call("123456789", "probed_call"), call("987654321", "probed_second_call")];
        let renders_calls = |count: usize, name| {
            renders(json!([question, {"role": "assistant", "content": "", "tool_calls": calls[..count]}]), name)
        };
        Self {
            syntax,
            renders_tools: true,
            renders_calls: renders_calls(1, "probed_call"),
            renders_parallel_calls: renders_calls(2, "probed_second_call"),
        }
    }

    /// The template's `messages` and `tools`. `contents` are the messages' contents, already escaped.
    /// `witness` follows the first tool's name, to show whether the tools reached the prompt.
    pub fn conversation(
        &self,
        chat: &Chat,
        contents: Vec<String>,
        witness: &str,
        escaper: &TemplateEscaper,
    ) -> (Vec<Value>, Value) {
        let mut messages: Vec<Value> = Vec::new();
        for (index, (message, mut content)) in chat.messages.iter().zip(contents).enumerate() {
            let mut entry = json!({"role": format!("{:?}", message.role).to_lowercase()});
            let calls: Vec<Value> = message.tool_calls.iter().map(|call| self.call(call, escaper)).collect();
            if self.renders_calls && !calls.is_empty() {
                entry["tool_calls"] = calls.into();
            } else {
                for call in calls {
                    let call = python::json(&call["function"], JsonStyle::default());
                    content +=
                        &format!("{}<tool_call>\n{call}\n</tool_call>", if content.is_empty() { "" } else { "\n" });
                }
            }
            if message.role == Role::Tool && !self.renders_tools {
                (entry["role"], content) = ("user".into(), format!("<tool_response>\n{content}\n</tool_response>"));
                // Results of parallel calls share a turn, since some templates insist that roles alternate.
                if index > 0 && chat.messages[index - 1].role == Role::Tool {
                    let earlier = messages.pop().unwrap_or_default();
                    content = format!("{}\n{content}", earlier["content"].as_str().unwrap_or_default());
                }
            } else if let Some(id) = &message.tool_call_id {
                entry["tool_call_id"] = self.id(id, escaper).into();
            }
            if let Some(reasoning) = &message.reasoning {
                entry["reasoning_content"] = escaper.escape(reasoning).into();
            }
            entry["content"] = content.into();
            messages.push(entry);
        }
        if !self.renders_parallel_calls {
            messages = pair_calls_with_results(messages);
        }

        let mut tools: Vec<Value> = chat.tools.iter().map(|tool| escaper.escape_json(tool)).collect();
        if let Some(Value::String(name)) = tools.first_mut().and_then(|tool| tool.pointer_mut("/function/name")) {
            *name += witness;
        }
        if tools.is_empty() {
            return (messages, Value::Null);
        } else if self.renders_tools {
            return (messages, tools.into());
        }
        match messages.first_mut().filter(|first| first["role"] == "system").map(|system| &mut system["content"]) {
            Some(Value::String(system)) => *system += &format!("\n\n{}", instructions(&tools)),
            _ => messages.insert(0, json!({"role": "system", "content": instructions(&tools)})),
        }
        (messages, Value::Null)
    }

    fn call(&self, call: &ToolCall, escaper: &TemplateEscaper) -> Value {
        // Templates expect an object, though OpenAI sends its JSON text.
        let text = if call.arguments.trim().is_empty() { "{}" } else { &call.arguments };
        let arguments = serde_json::from_str(text).unwrap_or_else(|_| Value::from(text));
        let function = escaper.escape_json(&json!({"name": call.name, "arguments": arguments}));
        json!({"id": self.id(&call.id, escaper), "type": "function", "function": function})
    }

    fn id(&self, id: &str, escaper: &TemplateEscaper) -> String {
        // Mistral's templates take only ids of nine letters and digits.
        let is_mistral = matches!(self.syntax, CallSyntax::MistralList | CallSyntax::MistralNamed);
        if is_mistral && !(id.len() == 9 && id.bytes().all(|byte| byte.is_ascii_alphanumeric())) {
            let mut hasher = DefaultHasher::new();
            id.hash(&mut hasher);
            return format!("{:09x}", hasher.finish() >> 28);
        }
        escaper.escape(id)
    }
}

/// Splits each message with several calls into one message for each call, followed by that call's result.
fn pair_calls_with_results(messages: Vec<Value>) -> Vec<Value> {
    let mut paired = Vec::new();
    let mut messages = messages.into_iter().peekable();
    while let Some(mut message) = messages.next() {
        let Some(Value::Array(calls)) = message.get_mut("tool_calls").map(Value::take) else {
            paired.push(message);
            continue;
        };
        let mut results: Vec<Value> = messages.peeking_take_while(|message| message["role"] == "tool").collect();
        for call in calls {
            let is_result = |result: &Value| result.get("tool_call_id").is_none_or(|id| *id == call["id"]);
            let result = results.iter().position(is_result).map(|index| results.remove(index));
            message["tool_calls"] = json!([call]);
            paired.push(std::mem::replace(&mut message, json!({"role": "assistant", "content": ""})));
            paired.extend(result);
        }
        paired.extend(results);
    }
    paired
}

fn instructions(tools: &[Value]) -> String {
    let tools: Vec<String> = tools.iter().map(|tool| python::json(tool, JsonStyle::default())).collect();
    format!(
        "You can call these functions:\n<tools>\n{}\n</tools>\n\nTo call one, reply with its name and arguments in this form:\n\
         <tool_call>\n{{\"name\": \"function name\", \"arguments\": {{\"argument name\": \"value\"}}}}\n</tool_call>",
        tools.join("\n")
    )
}
