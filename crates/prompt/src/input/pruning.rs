//! A chat's kept paragraphs as message text, for a server that applies its own template.

use std::ops::Range;
use std::sync::LazyLock;

use dsas_method::focus::{PassageSpan, Splice};
use regex::Regex;

use super::layout::{GAP, LEAD};
use crate::{Chat, Paragraph, Role};

/// The forms of the common model families' control tokens. The other server's own list is unknown.
static CONTROL_TOKEN: LazyLock<Regex> = LazyLock::new(|| {
    let forms = [
        r"<[^<>\s|｜]{0,64}[|｜][^<>\s]{0,64}>",
        r"</?(s|bos|eos|think|tool_call|tool_response|start_of_turn|end_of_turn)>",
        r"\[/?(INST|SYSTEM_PROMPT|THINK|ARGS|AVAILABLE_TOOLS|TOOL_[A-Z]+)\]",
    ];
    Regex::new(&forms.join("|")).expect("a valid pattern")
});

/// Inserts a zero-width space into what a tokenizer would parse as a control token.
fn escape_control_tokens(text: &str) -> String {
    let escape = |captures: &regex::Captures| format!("{}\u{200b}{}", &captures[0][..1], &captures[0][1..]);
    CONTROL_TOKEN.replace_all(text, escape).into_owned()
}

impl Chat {
    /// The index of the message that holds the documents, and its content with them. `paragraphs` are this chat's under
    /// any tokenizer. `pruning` says which are kept, and gives their scores.
    pub fn write_documents(
        &self,
        paragraphs: &[Paragraph],
        pruning: Option<(&[bool], &[f64])>,
    ) -> Option<(usize, String)> {
        let (message_index, content, passages) = self.locate_passages()?;
        let Some((kept, scores)) = pruning else { return Some((message_index, escape_control_tokens(&content))) };
        let mut spans = Vec::new();
        let mut passage_spans = Vec::new();
        for (group, passage) in paragraphs.chunk_by(|a, b| a.document == b.document).zip(passages) {
            let translate = |byte: usize| passage.body.start + byte - group[0].bytes.start;
            spans
                .extend(group.iter().map(|paragraph| translate(paragraph.bytes.start)..translate(paragraph.bytes.end)));
            passage_spans.extend(std::iter::repeat_n(passage, group.len()));
        }
        let bytes = Splice::new(&spans, &passage_spans, kept, scores, content.len()).apply(content.as_bytes());
        Some((message_index, escape_control_tokens(str::from_utf8(&bytes).expect("paragraphs end between characters"))))
    }

    /// That message's index, its whole content, and the bytes of each passage in it.
    fn locate_passages(&self) -> Option<(usize, String, Vec<PassageSpan>)> {
        if self.documents.is_empty() {
            let (index, block) = self.find_source_block()?;
            let content = &self.messages[index].content;
            let texts = block.sources.into_iter().map(|source| source.text);
            let texts = texts.filter(|text: &Range<usize>| !content[text.clone()].trim().is_empty());
            return Some((
                index,
                content.clone(),
                texts.map(|body| PassageSpan { whole: body.clone(), body }).collect(),
            ));
        }
        let index = self.messages.iter().position(|message| message.role == Role::User)?;
        let mut end = LEAD.len();
        let passages = self.passages().map(|(_, document, header)| {
            let start = end;
            end += header.len() + document.text.len() + GAP.len();
            PassageSpan { whole: start..end, body: start + header.len()..end - GAP.len() }
        });
        let passages = passages.collect();
        Some((index, self.documents_as_text() + &self.messages[index].content, passages))
    }
}
