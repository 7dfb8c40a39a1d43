//! A chat request, and the prompt made from it.

use std::ops::Range;

use dsas_method::focus::{LexicalFeatures, Text};
use dsas_method::{Span, Spans};
use serde_json::{Map, Value};

use crate::{AnswerStyle, Paragraph, Sentence};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    System,
    User,
    Assistant,
    Tool,
}

#[derive(Clone, Debug)]
pub struct Message {
    pub role: Role,
    pub content: String,
    pub reasoning: Option<String>,
    pub tool_calls: Vec<ToolCall>,
    pub tool_call_id: Option<String>,
}

impl Message {
    pub fn new(role: Role, content: impl Into<String>) -> Self {
        Self { role, content: content.into(), reasoning: None, tool_calls: Vec::new(), tool_call_id: None }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ToolCall {
    /// Empty in a call that the model has just made.
    pub id: String,
    pub name: String,
    /// JSON text.
    pub arguments: String,
}

#[derive(Clone, Debug, Default)]
pub struct Document {
    pub id: Option<String>,
    pub title: Option<String>,
    pub url: Option<String>,
    pub text: String,
}

impl Document {
    /// Each of a document's paragraphs repeats its id in the response.
    pub const MAX_ID_BYTES: usize = 4096;

    /// A record's `title` and `url`, and as its text the `text`, `snippet` or `content` followed by its other fields as
    /// `name: value` lines. `None` if that makes no line.
    pub fn from_fields(mut fields: Map<String, Value>) -> Option<Self> {
        let plain = |value: Value| value.as_str().map_or_else(|| value.to_string(), String::from);
        fields.retain(|_, value| !value.is_null());
        let [title, url] = ["title", "url"].map(|name| fields.shift_remove(name).map(plain));
        let body = ["text", "snippet", "content"].into_iter().find_map(|name| fields.shift_remove(name)).map(plain);
        let others = fields.into_iter().map(|(name, value)| format!("{name}: {}", plain(value)));
        let lines: Vec<_> = body.into_iter().chain(others).collect();
        (!lines.is_empty()).then(|| Self { id: None, title, url, text: lines.join("\n") })
    }
}

#[derive(Clone, Debug)]
pub struct Chat {
    pub messages: Vec<Message>,
    pub documents: Vec<Document>,
    /// The part of the last user message that is the question, if not all of it.
    pub question: Option<String>,
    pub max_paragraph_tokens: usize,
    /// Whether to find the sentences that an answer may cite.
    pub citations: bool,
    /// In OpenAI's shape.
    pub tools: Vec<Value>,
    /// Extra variables for the template.
    pub variables: Map<String, Value>,
}

impl Default for Chat {
    fn default() -> Self {
        let (messages, documents, question, tools, variables) = Default::default();
        Self { messages, documents, question, max_paragraph_tokens: 512, citations: false, tools, variables }
    }
}

#[derive(Clone, Debug)]
pub struct Prompt {
    pub text: String,
    pub tokens: Vec<u32>,
    pub paragraphs: Vec<Paragraph>,
    /// `None` unless there are paragraphs, and a question after them.
    pub question: Option<Span>,
    /// Empty unless the chat asked for citations.
    pub sentences: Vec<Sentence>,
    pub style: AnswerStyle,
    /// The question within the text.
    pub(crate) asked: Range<usize>,
}

impl Prompt {
    /// `None` without paragraphs. Without a question, the final token stands in for it.
    pub fn spans(&self) -> Option<Spans> {
        let length = self.tokens.len();
        (!self.paragraphs.is_empty()).then(|| Spans {
            paragraphs: self.paragraphs.iter().map(|paragraph| paragraph.tokens.clone()).collect(),
            question: self.question.clone().unwrap_or(length - 1..length),
            length,
        })
    }

    /// What the words of the question and the paragraphs tell. `documents` are the chat's.
    pub fn lexical_features(&self, documents: &[Document]) -> LexicalFeatures {
        let text = |paragraph: &Paragraph| Text {
            title: documents
                .get(paragraph.document)
                .filter(|_| paragraph.chars.start == 0)
                .and_then(|document| document.title.as_deref()),
            body: &self.text[paragraph.bytes.clone()],
        };
        LexicalFeatures::new(&self.text[self.asked.clone()], &self.paragraphs.iter().map(text).collect::<Vec<_>>())
    }
}
