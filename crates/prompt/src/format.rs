//! All that one model knows about text: its tokenizer, template and conventions.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::OnceLock;

use llguidance::ParserFactory;
use serde_json::{Value, json};

use crate::input::template::{Template, special_token};
use crate::input::tools::{CallSyntax, ToolFormat};
use crate::vocabulary::Vocabulary;
use crate::{Chat, Message, PromptError, Role};

/// A checkpoint's files about text. JSON files that it lacks are null.
pub struct ModelFiles {
    /// The text of `tokenizer.json`, and where it came from.
    pub tokenizer: (String, PathBuf),
    pub tokenizer_config: Value,
    pub config: Value,
    pub generation_config: Value,
    /// `chat_template.jinja`, which overrides the template in the tokenizer's config.
    pub chat_template: Option<String>,
    /// `additional_chat_templates/tool_use.jinja`, which goes with it.
    pub tool_template: Option<String>,
}

/// A template, and what probing it has shown.
pub(crate) struct ChatTemplate {
    pub template: Template,
    pub tool_format: ToolFormat,
    /// Whether the template cuts an earlier answer at its last `</think>`.
    pub drops_reasoning: bool,
}

impl ChatTemplate {
    fn compile(source: &str, tokenizer_config: &Value) -> Result<Self, String> {
        let template = Template::new(source.into(), tokenizer_config)
            .map_err(|error| format!("the model's chat template does not compile: {error}"))?;
        Ok(Self { tool_format: ToolFormat::of(&template), drops_reasoning: drops_reasoning(&template), template })
    }
}

pub struct PromptFormat {
    pub(crate) vocabulary: Vocabulary,
    default_template: Option<ChatTemplate>,
    /// It replaces the default in a chat with tools.
    tool_template: Option<ChatTemplate>,
    /// The first characters of the control tokens.
    pub(crate) openers: Vec<char>,
    /// The tokens that open and close a thinking model's reasoning.
    pub(crate) thinking: Option<(u32, u32)>,
    pub(crate) grammars: OnceLock<Result<ParserFactory, String>>,
    /// Every token that ends an answer, by any of the checkpoint's files.
    pub end_tokens: Vec<u32>,
}

impl PromptFormat {
    /// `logits` is the model's vocabulary size. Fails if the template cannot render a plain chat.
    pub fn load(files: &ModelFiles, logits: usize) -> Result<Self, String> {
        let config = &files.tokenizer_config;
        let vocabulary = Vocabulary::load(files, logits)
            .map_err(|error| format!("{}: cannot load the tokenizer: {error}", files.tokenizer.1.display()))?;
        let sources = match &files.chat_template {
            Some(source) => [Some(source.as_str()), files.tool_template.as_deref()],
            None => {
                let entry = &config["chat_template"];
                [entry.as_str().or(find_named_template(entry, "default")), find_named_template(entry, "tool_use")]
            }
        };
        let [default_template, tool_template] =
            sources.map(|source| source.map(|source| ChatTemplate::compile(source, config)).transpose());

        let listed = [&files.config, &files.generation_config].map(|file| &file["eos_token_id"]);
        let listed = listed.into_iter().flat_map(|ids| ids.as_array().map_or(std::slice::from_ref(ids), Vec::as_slice));
        let listed = listed.filter_map(Value::as_u64).filter(|&id| id < logits as u64).map(|id| id as u32);
        let named = special_token(config, "eos_token").and_then(|text| vocabulary.added_id(text));
        let openers: BTreeSet<char> = vocabulary.control_tokens().filter_map(|(_, text)| text.chars().next()).collect();
        let format = Self {
            default_template: default_template?,
            tool_template: tool_template?,
            openers: openers.into_iter().collect(),
            thinking: vocabulary.added_id("<think>").zip(vocabulary.added_id("</think>")),
            grammars: OnceLock::new(),
            end_tokens: named.into_iter().chain(listed).collect(),
            vocabulary,
        };
        if format.default_template.is_some() {
            let chat = Chat { messages: vec![Message::new(Role::User, "Hello")], ..Chat::default() };
            format.render(&chat, usize::MAX / 8).map_err(|error| error.to_string())?;
        }
        Ok(format)
    }

    pub(crate) fn select_template(&self, has_tools: bool) -> Option<&ChatTemplate> {
        self.tool_template.as_ref().filter(|_| has_tools).or(self.default_template.as_ref())
    }

    pub(crate) fn get_call_syntax(&self) -> CallSyntax {
        self.select_template(true).map(|template| template.tool_format.syntax).unwrap_or_default()
    }

    /// Encodes a raw prompt. Control tokens in it are parsed, and it starts with one BOS if the model has one.
    pub fn encode_raw(&self, text: &str, context: usize) -> Result<Vec<u32>, PromptError> {
        self.vocabulary.refuse_oversized(&[text], true, context)?;
        let encoding = self.vocabulary.encode(text, &self.vocabulary.find_controls(text))?;
        let begin = self.vocabulary.begin.filter(|begin| encoding.get_ids().first() != Some(begin));
        Ok(begin.into_iter().chain(encoding.get_ids().iter().copied()).collect())
    }

    /// Encodes text that holds no control tokens.
    pub fn encode_text(&self, text: &str) -> Result<Vec<u32>, PromptError> {
        Ok(self.vocabulary.encode(text, &[])?.get_ids().to_vec())
    }

    /// A token's text, which may be part of a character.
    pub fn token_bytes(&self, token: u32) -> &[u8] {
        self.vocabulary.bytes(token)
    }
}

fn find_named_template<'a>(templates: &'a Value, name: &str) -> Option<&'a str> {
    templates.as_array()?.iter().find(|named| named["name"] == name)?["template"].as_str()
}

fn drops_reasoning(template: &Template) -> bool {
    let question = json!({"role": "user", "content": "?"});
    let text =
        template.probe(json!({"messages": [question, {"role": "assistant", "content": "</think>probed"}, question]}));
    text.contains("probed") && !text.contains("</think>probed")
}
