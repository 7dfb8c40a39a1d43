//! What a separate scorer reads of a chat. It depends on neither the documents' order nor their numbers.

use dsas_method::Span;
use dsas_method::focus::{LexicalFeatures, Text};

use super::layout::GAP;
use super::paragraphs::Encoded;
use super::sources::last_block;
use crate::{Chat, Document, Message, Paragraph, Prompt, PromptError, PromptFormat, Role, TextRange, sentences};

/// Scores are relative, so a paragraph that would be alone is read beside this.
pub const DISTRACTOR: &str = "This page is left blank.";
/// Every paragraph of a document repeats its title.
const MAX_TITLE_BYTES: usize = 256;
/// A longer question loses its middle.
const MAX_QUESTION_BYTES: usize = 2048;
const MAX_MESSAGE_BYTES: usize = 768;
/// The earlier turns that a follow-up question may refer to.
const MAX_HISTORY_MESSAGES: usize = 4;
const INSTRUCTION: &str = "\nAnswer in a few words.";
const PASSAGE_HEADER: &str = "\nPassage:";

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Passage {
    title: Option<String>,
    body: String,
    starts_document: bool,
}

#[derive(Clone)]
pub struct ScoringInput {
    /// The distinct paragraphs, sorted.
    passages: Vec<Passage>,
    /// For each of the prompt's paragraphs, the index of its passage.
    pub passage_indexes: Vec<usize>,
    question: String,
    /// The first system message, and the latest turns before the question.
    history: Vec<Message>,
}

/// The scorer's prompt around its passages.
#[derive(Clone)]
pub struct EncodedQuery {
    pub preamble: Vec<u32>,
    /// What each passage is encoded after. It starts with the prompt's first token, which is the attention sink.
    pub passage_header: Vec<u32>,
    pub tokens: Vec<u32>,
    /// Within `tokens`.
    pub question: Span,
}

pub struct EncodedPassage {
    pub tokens: Vec<u32>,
    /// Each sentence within the paragraph's text, and its tokens. The title goes with the first.
    pub sentences: Vec<(TextRange, Span)>,
}

impl ScoringInput {
    /// `prompt` is `chat` under any model's format.
    pub fn new(chat: &Chat, prompt: &Prompt) -> Self {
        let create_passage = |paragraph: &Paragraph| {
            let title = chat.documents.get(paragraph.document).and_then(|document| document.title.as_deref());
            Passage {
                title: title.map(|title| take_start(title, MAX_TITLE_BYTES).into()),
                body: prompt.text[paragraph.bytes.clone()].into(),
                starts_document: paragraph.chars.start == 0,
            }
        };
        let in_order: Vec<_> = prompt.paragraphs.iter().map(create_passage).collect();
        let mut passages = in_order.clone();
        passages.sort_unstable();
        passages.dedup();
        let passage_indexes =
            in_order.iter().map(|passage| passages.partition_point(|other| other < passage)).collect();
        if passages.len() == 1 {
            passages.push(Passage { title: None, body: DISTRACTOR.into(), starts_document: true });
        }
        let question = prompt.text[prompt.asked.clone()].into();
        Self { passages, passage_indexes, question, history: collect_history(&chat.messages) }
    }

    /// The same passages, with the earlier user turns as the start of the question. `None` without such turns.
    pub fn join_earlier_questions(&self) -> Option<Self> {
        let filter_role = |role| self.history.iter().filter(move |message| message.role == role);
        let earlier: String = filter_role(Role::User).map(|message| format!("{} ", message.content.trim())).collect();
        (!earlier.is_empty()).then(|| Self {
            question: earlier + &self.question,
            history: filter_role(Role::System).cloned().collect(),
            ..self.clone()
        })
    }

    pub fn count_passages(&self) -> usize {
        self.passages.len()
    }

    /// Of the passages.
    pub fn compute_lexical_features(&self) -> LexicalFeatures {
        let texts = self.passages.iter().map(|Passage { title, body, starts_document }| Text {
            title: title.as_deref().filter(|_| *starts_document),
            body,
        });
        LexicalFeatures::new(&self.question, &texts.collect::<Vec<_>>())
    }

    pub fn encode_query(&self, format: &PromptFormat) -> Result<EncodedQuery, PromptError> {
        let head = take_start(&self.question, MAX_QUESTION_BYTES / 2);
        let tail_start = self.question.ceil_char_boundary(self.question.len().saturating_sub(MAX_QUESTION_BYTES / 2));
        let question = [head, &self.question[tail_start.max(head.len())..]].concat();
        let message = Message::new(Role::User, format!("Question: {question}{INSTRUCTION}"));
        let chat = Chat {
            messages: self.history.iter().cloned().chain([message]).collect(),
            documents: vec![Document { text: DISTRACTOR.into(), ..Document::default() }],
            // It is located by its last occurrence, which must not be in the instruction.
            question: (!INSTRUCTION.contains(&question)).then_some(question),
            ..Chat::default()
        };
        let prompt = format.render(&chat, usize::MAX / 8)?;
        let spans = prompt.spans().expect("the chat has a document");
        let Span { start, end } = spans.paragraphs[0];
        Ok(EncodedQuery {
            preamble: prompt.tokens[..start].to_vec(),
            passage_header: [&prompt.tokens[..1], &format.encode_text(PASSAGE_HEADER)?].concat(),
            tokens: prompt.tokens[end..].to_vec(),
            question: spans.question.start - end..spans.question.end - end,
        })
    }

    pub fn encode_passage(
        &self,
        format: &PromptFormat,
        index: usize,
        finds_sentences: bool,
    ) -> Result<EncodedPassage, PromptError> {
        let Passage { title, body, .. } = &self.passages[index];
        let title_line = title.as_ref().map_or("\n".into(), |title| format!(" {title}\n"));
        let text = format!("{title_line}{}{GAP}", body.trim_end());
        let encoding = format.vocabulary.encode(&text, &[])?;
        let encoded = Encoded { text: &text, offsets: encoding.get_offsets() };
        let mut end = 0;
        let locate = |sentence: TextRange| {
            let start = end;
            end = encoded.span(&(0..title_line.len() + sentence.bytes.end), start..encoding.len()).end;
            (sentence, start..end)
        };
        let ranges = if finds_sentences { sentences(body) } else { Vec::new() };
        Ok(EncodedPassage { tokens: encoding.get_ids().to_vec(), sentences: ranges.into_iter().map(locate).collect() })
    }
}

fn take_start(text: &str, max_bytes: usize) -> &str {
    &text[..text.floor_char_boundary(max_bytes)]
}

fn collect_history(messages: &[Message]) -> Vec<Message> {
    let shorten = |message: &Message| {
        let content = &message.content;
        let sources = last_block(content).map_or(0..0, |block| block.bytes);
        let [before, after] = [&content[..sources.start], &content[sources.end..]];
        let text = [before, after].map(|part| take_start(part, MAX_MESSAGE_BYTES)).concat();
        Message::new(message.role, text)
    };
    let last_user = messages.iter().rposition(|message| message.role == Role::User).unwrap_or(0);
    let is_turn =
        |message: &&Message| matches!(message.role, Role::User | Role::Assistant) && !message.content.is_empty();
    let turns: Vec<_> = messages[..last_user].iter().rev().filter(is_turn).take(MAX_HISTORY_MESSAGES).collect();
    let turns = turns.into_iter().rev().skip_while(|message| message.role != Role::User);
    messages.iter().find(|message| message.role == Role::System).into_iter().chain(turns).map(shorten).collect()
}
