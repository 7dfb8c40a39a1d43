//! Places the documents and marks the question in a chat's messages, before the template sees them.

use std::ops::Range;

use crate::input::escaping::{Piece, TemplateEscaper};
use crate::input::sources::{Block, last_block};
use crate::{Chat, Document, PromptError, Role};

pub(super) const LEAD: &str = "Use these passages to answer.\n\n";

const LABEL: &str = "Passage ";

pub(super) const GAP: &str = "\n\n";

impl Chat {
    /// The documents that are not blank, each with its index and its header.
    pub(crate) fn passages(&self) -> impl Iterator<Item = (usize, &Document, String)> {
        let documents = self.documents.iter().enumerate().filter(|(_, document)| !document.text.trim().is_empty());
        documents.map(|(index, document)| {
            let title = document.title.as_ref().map(|title| format!(" {title}")).unwrap_or_default();
            (index, document, format!("{LABEL}{}:{title}\n", index + 1))
        })
    }

    /// The last block of Open WebUI sources, and the index of its message.
    pub(crate) fn find_source_block(&self) -> Option<(usize, Block)> {
        let mut carriers = self
            .messages
            .iter()
            .enumerate()
            .filter(|(_, message)| matches!(message.role, Role::System | Role::User))
            .rev();
        carriers.find_map(|(index, message)| Some((index, last_block(&message.content)?)))
    }

    /// Whether it has `documents`, or Open WebUI sources in their place.
    pub fn has_documents(&self) -> bool {
        !self.documents.is_empty() || self.find_source_block().is_some()
    }

    /// The text that the documents put before the first user message.
    pub fn documents_as_text(&self) -> String {
        let passages: String = self.passages().map(|(_, document, header)| header + &document.text + GAP).collect();
        if passages.is_empty() { passages } else { LEAD.to_owned() + &passages }
    }
}

/// A document as the prompt holds it.
pub struct Passage {
    pub document: usize,
    pub id: Option<String>,
    pub piece: Piece,
    /// The document's text within the piece, in bytes.
    pub text: Range<usize>,
    /// Its number within the piece, in bytes. Empty if it has no header.
    pub number: Range<usize>,
}

pub struct Layout {
    /// Each message's content, escaped.
    pub contents: Vec<String>,
    pub passages: Vec<Passage>,
    pub question: Option<Piece>,
}

pub fn lay_out(chat: &Chat, escaper: &mut TemplateEscaper) -> Result<Layout, PromptError> {
    // For each message, the tracked parts of its content, in order.
    let mut marks: Vec<Vec<(Range<usize>, Piece)>> = vec![Vec::new(); chat.messages.len()];
    let mut passages = Vec::new();
    let last_user = chat.messages.iter().rposition(|message| message.role == Role::User);
    let mut question_from = 0;

    if chat.documents.is_empty() {
        if let Some((index, block)) = chat.find_source_block() {
            for (document, source) in block.sources.into_iter().enumerate() {
                let text = &chat.messages[index].content[source.text.clone()];
                if !text.trim().is_empty() {
                    let piece = escaper.track(text);
                    passages.push(Passage { document, id: source.id, piece, text: 0..text.len(), number: 0..0 });
                    marks[index].push((source.text, piece));
                }
            }
            question_from = if last_user == Some(index) { block.bytes.end } else { 0 };
        }
    } else {
        let first_user = chat.messages.iter().position(|message| message.role == Role::User);
        let first_user = first_user.ok_or_else(|| PromptError::invalid("messages", "documents need a user message"))?;
        for (index, document, header) in chat.passages() {
            if passages.is_empty() {
                marks[first_user].push((0..0, escaper.track(LEAD)));
            }
            let piece = escaper.track(format!("{header}{}{GAP}", document.text));
            let text = header.len()..header.len() + document.text.len();
            let number = LABEL.len()..LABEL.len() + (index + 1).to_string().len();
            passages.push(Passage { document: index, id: document.id.clone(), piece, text, number });
            marks[first_user].push((0..0, piece));
        }
    }

    let asked = last_user.map_or("", |index| &chat.messages[index].content[question_from..]);
    let question = chat.question.as_deref().unwrap_or(asked).trim();
    let start = asked.rfind(question).filter(|_| !question.is_empty()).map(|start| question_from + start);
    if chat.question.is_some() && start.is_none() {
        return Err(PromptError::invalid("dsas.question", "dsas.question must be text found in the last user message"));
    }
    let question = last_user.zip(start).filter(|_| !passages.is_empty()).map(|(index, start)| {
        let piece = escaper.track(question);
        marks[index].push((start..start + question.len(), piece));
        piece
    });

    let contents = chat.messages.iter().zip(marks).map(|(message, marks)| {
        let (mut content, mut done) = (String::new(), 0);
        for (bytes, piece) in marks {
            content += &(escaper.escape(&message.content[done..bytes.start]) + &piece.placeholder());
            done = bytes.end;
        }
        content + &escaper.escape(&message.content[done..])
    });
    Ok(Layout { contents: contents.collect(), passages, question })
}
