//! Grammars that hold an answer to a format, or to calls of the given tools.

mod keywords;
mod patterns;
mod schema;

use std::sync::Arc;

use itertools::Itertools;
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory, regex_to_lark};
use serde_json::{Value, json};

use self::patterns::get_cause;
use self::schema::{Enforcement, prepare_schema};
use crate::input::tools::{ARGUMENTS_MARKER, CallSyntax};
use crate::{AnswerStyle, PromptError, PromptFormat};

/// The most values in the schemas of one request.
const MAX_SIZE: usize = 8192;
/// The compiler recurses along chains of `$ref`, so its stack must hold the longest chain that fits `MAX_SIZE`.
const COMPILER_STACK: usize = 64 << 20;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum ToolChoice {
    #[default]
    Auto,
    Required,
    Named(String),
}

pub enum ContentFormat {
    JsonSchema(Value),
    Regex(String),
    Choice(Vec<String>),
}

/// What an answer may be.
#[derive(Default)]
pub struct Constraint {
    /// The content's format, and the request field that holds it.
    pub content: Option<(ContentFormat, &'static str)>,
    /// In OpenAI's shape.
    pub tools: Vec<Value>,
    pub tool_choice: ToolChoice,
    pub parallel_calls: bool,
}

fn is_strict(tool: &Value) -> bool {
    tool["function"]["strict"] == true
}

impl Constraint {
    pub fn requires_call(&self) -> bool {
        self.tool_choice != ToolChoice::Auto
    }

    pub fn needs_grammar(&self) -> bool {
        self.content.is_some() || self.requires_call() || self.tools.iter().any(is_strict)
    }

    /// The request field to name if the grammar as a whole fails.
    pub fn get_param(&self) -> &'static str {
        self.content.as_ref().filter(|_| !self.requires_call()).map_or("tools", |&(_, param)| param)
    }

    pub fn list_tool_names(&self) -> Vec<String> {
        self.tools.iter().filter_map(|tool| tool["function"]["name"].as_str()).map(String::from).collect()
    }

    fn list_callable_tools(&self) -> impl Iterator<Item = &Value> {
        self.tools.iter().filter(|tool| match &self.tool_choice {
            ToolChoice::Named(name) => tool["function"]["name"] == *name,
            ToolChoice::Auto | ToolChoice::Required => true,
        })
    }

    fn check_size(&self) -> Result<(), PromptError> {
        let content_size = match &self.content {
            Some((ContentFormat::JsonSchema(schema), _)) => count_values(schema),
            Some((ContentFormat::Regex(regex), _)) => count_text(regex),
            Some((ContentFormat::Choice(choices), _)) => choices.iter().map(|choice| count_text(choice)).sum(),
            None => 0,
        };
        match content_size + self.list_callable_tools().map(count_values).sum::<usize>() {
            ..=MAX_SIZE => Ok(()),
            size => {
                Err(refuse(self.get_param(), format!("it is too large ({size} values, and the limit is {MAX_SIZE})")))
            }
        }
    }
}

fn refuse(param: &'static str, cause: String) -> PromptError {
    PromptError::invalid(param, format!("`{param}` cannot be enforced: {cause:.400}"))
}

impl PromptFormat {
    /// For a constraint that [needs one](Constraint::needs_grammar). Reasoning before the answer is always free.
    pub fn compile_grammar(&self, constraint: &Constraint, style: AnswerStyle) -> Result<Matcher, PromptError> {
        constraint.check_size()?;
        let result = std::thread::scope(|scope| {
            let compiler = std::thread::Builder::new().stack_size(COMPILER_STACK);
            compiler.spawn_scoped(scope, || self.build_grammar(constraint, style)).ok()?.join().ok()
        });
        result.unwrap_or_else(|| Err(refuse(constraint.get_param(), "the compiler failed".into())))
    }

    /// Each part is first compiled alone, so that an error names the part at fault.
    fn build_grammar(&self, constraint: &Constraint, style: AnswerStyle) -> Result<Matcher, PromptError> {
        let mut rules = vec!["TEXT: /(?s:.*)/".to_owned()];
        let mut alternatives = Vec::new();
        if let Some((format, param)) = constraint.content.as_ref().filter(|_| !constraint.requires_call()) {
            rules.push(format!("content: {}", self.build_content_rule(format).map_err(|cause| refuse(param, cause))?));
            alternatives.push("content");
        }
        if !constraint.tools.is_empty() {
            rules.extend(self.build_call_rules(constraint)?);
            let opener = self.get_call_syntax().opener().and_then(|opener| self.vocabulary.added_id(opener));
            alternatives.push(match opener {
                _ if constraint.requires_call() || constraint.content.is_some() => "calls",
                Some(_) => "TEXT calls?",
                None => r"/[^{<\[\s](?s:.*)/ | calls",
            });
        }
        let reasoning = match self.thinking {
            Some((_, close)) if style.reasoning => format!(r"TEXT <[{close}]> /\s{{0,2}}/"),
            Some((open, close)) if style.may_reason => format!(r"(<[{open}]> TEXT <[{close}]> /\s{{0,2}}/)?"),
            _ => String::new(),
        };
        let start = format!("{reasoning} ({})\n{}", alternatives.join(" | "), rules.join("\n"));
        self.compile_rule(&start).map_err(|cause| refuse(constraint.get_param(), cause))
    }

    fn compile_rule(&self, start: &str) -> Result<Matcher, String> {
        let factory = self.grammars.get_or_init(|| self.create_parser_factory()).as_ref()?;
        let mut matcher = Matcher::new(factory.create_parser(TopLevelGrammar::from_lark(format!("start: {start}"))));
        // The first mask finds what compiling alone does not, before any work is done.
        match matcher.compute_mask().map_err(|error| get_cause(&error.to_string())) {
            Ok(_) => Ok(matcher),
            Err(cause) if cause.contains("panic") => Err("it is too complex".into()),
            Err(cause) if cause.contains("NoExtension") => Err("no output satisfies it".into()),
            Err(cause) if cause.contains("coerce_one_of") => {
                Err("the branches of a `oneOf` may overlap; use `anyOf`".into())
            }
            // The prefix is a position in the generated grammar.
            Err(cause) => Err(cause.split_once("JSON schema: ").map_or(&*cause, |(_, cause)| cause).into()),
        }
    }

    fn build_content_rule(&self, format: &ContentFormat) -> Result<String, String> {
        let rule = match format {
            ContentFormat::JsonSchema(schema) => return self.build_json_rule(schema.clone(), Enforcement::Strict),
            ContentFormat::Regex(regex) => format!("/{}/", regex_to_lark(regex, "")),
            // One regular expression, because the lexer would not backtrack from a longer literal to a shorter one.
            ContentFormat::Choice(choices) => {
                format!("/{}/", regex_to_lark(&choices.iter().map(|choice| regex::escape(choice)).join("|"), ""))
            }
        };
        self.compile_rule(&rule).map(|_| rule)
    }

    fn build_json_rule(&self, schema: Value, enforcement: Enforcement) -> Result<String, String> {
        let mut schema = prepare_schema(schema, enforcement)?;
        // Spacing is fixed, because a model that may add whitespace can do so until the context is full.
        let options = json!({
            "whitespace_flexible": false,
            "item_separator": ", ",
            "key_separator": ": ",
            "lenient": enforcement == Enforcement::BestEffort,
        });
        schema.as_object_mut().ok_or("no output satisfies it")?.insert("x-guidance".into(), options);
        let rule = format!("%json {schema}");
        self.compile_rule(&rule).map(|_| rule)
    }

    fn build_arguments_rule(&self, tool: &Value) -> Result<String, PromptError> {
        let function = &tool["function"];
        let mut schema = function["parameters"].as_object().cloned().unwrap_or_default();
        schema.entry("type").or_insert("object".into());
        if schema.len() == 1 {
            schema.insert("properties".into(), json!({}));
        }
        let rule = if is_strict(tool) {
            self.build_json_rule(schema.into(), Enforcement::Strict)
        } else {
            self.build_json_rule(schema.into(), Enforcement::BestEffort)
                .or_else(|_| self.build_json_rule(json!({"type": "object"}), Enforcement::Strict))
        };
        rule.map_err(|cause| refuse("tools", format!("in the parameters of {}, {cause}", function["name"])))
    }

    fn build_call_rules(&self, constraint: &Constraint) -> Result<Vec<String>, PromptError> {
        let syntax = self.get_call_syntax();
        let build_marker = |text: Option<&str>| match text.and_then(|text| self.vocabulary.added_id(text)) {
            Some(id) => format!("<[{id}]>"),
            None => Value::from(text.unwrap_or_default()).to_string(),
        };
        let mut rules = Vec::new();
        let mut calls = Vec::new();
        for (index, tool) in constraint.list_callable_tools().enumerate() {
            rules.push(format!("arguments_{index}: {}", self.build_arguments_rule(tool)?));
            let name = &tool["function"]["name"];
            let build_object =
                |key| format!(r#"{} arguments_{index} "}}""#, Value::from(format!(r#"{{"name": {name}, "{key}": "#)));
            calls.push(match syntax {
                CallSyntax::MistralNamed => {
                    format!("{name} {} arguments_{index}", build_marker(Some(ARGUMENTS_MARKER)))
                }
                CallSyntax::Llama => build_object("parameters"),
                CallSyntax::Hermes | CallSyntax::MistralList => build_object("arguments"),
            });
        }
        let open = build_marker(syntax.opener());
        let allows_several = constraint.parallel_calls && !matches!(constraint.tool_choice, ToolChoice::Named(_));
        let repeat = |rule: String, separator: &str| match allows_several {
            true => format!("{rule} ({separator} {rule})*"),
            false => rule,
        };
        let sequence = match syntax {
            CallSyntax::Hermes => {
                repeat(format!(r#"{open} "\n" call "\n" {}"#, build_marker(syntax.closer())), r#""\n""#)
            }
            CallSyntax::Llama => "call".into(),
            CallSyntax::MistralList => format!(r#"{open} " "? "[" {} "]""#, repeat("call".into(), r#"", ""#)),
            CallSyntax::MistralNamed => repeat(format!("{open} call"), ""),
        };
        rules.extend([format!("call: {}", calls.join(" | ")), format!("calls: {sequence}")]);
        Ok(rules)
    }

    fn create_parser_factory(&self) -> Result<ParserFactory, String> {
        let size = self.vocabulary.size() as u32;
        let mut words: Vec<Vec<u8>> = (0..size).map(|token| self.vocabulary.bytes(token).to_vec()).collect();
        // Marked, so that no text in a grammar matches them.
        self.vocabulary
            .control_tokens()
            .for_each(|(id, _)| words[id as usize].insert(0, TokTrie::SPECIAL_TOKEN_MARKER));
        let &end = self.end_tokens.first().ok_or("the model has no end token")?;
        let trie = TokTrie::from(&TokRxInfo::new(size, end), &words).with_eos_tokens(&self.end_tokens);
        let environment: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        let mut factory = ParserFactory::new_simple(&environment).map_err(|error| error.to_string())?;
        // An object's optional properties each take a few items.
        factory.quiet().limits_mut().max_items_in_row = 8 * MAX_SIZE;
        Ok(factory)
    }
}

/// A long string counts as several values.
fn count_text(text: &str) -> usize {
    1 + text.len() / 256
}

fn count_values(value: &Value) -> usize {
    match value {
        Value::String(text) => count_text(text),
        Value::Array(items) => 1 + items.iter().map(count_values).sum::<usize>(),
        Value::Object(fields) => {
            1 + fields.iter().map(|(key, item)| count_text(key) - 1 + count_values(item)).sum::<usize>()
        }
        _ => 1,
    }
}
