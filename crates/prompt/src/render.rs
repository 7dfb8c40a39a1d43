//! From a chat to its prompt: the template, then tokens, then spans.

use serde_json::{Map, Value};

use crate::format::ChatTemplate;
use crate::input::escaping::{TemplateEscaper, UnescapedText};
use crate::input::layout::{Layout, lay_out};
use crate::input::paragraphs::Encoded;
use crate::input::system_messages::{SystemPlacement, mark_system_messages};
use crate::input::template::Template;
use crate::{AnswerStyle, Chat, Paragraph, Prompt, PromptError, PromptFormat, Role, check_length};

impl PromptFormat {
    /// Renders a chat. One that leaves no room for an answer in `context` tokens is refused.
    pub fn render(&self, chat: &Chat, context: usize) -> Result<Prompt, PromptError> {
        self.refuse_oversized(chat, context)?;
        let mut escaper = TemplateEscaper::new(&self.openers);
        let mut layout = lay_out(chat, &mut escaper)?;
        let (rendered, style) = self.apply_template(chat, &mut layout, &mut escaper)?;
        let unescaped = escaper.unescape(&rendered, self.vocabulary.find_controls(&rendered));
        // A template can make much of little, as when it indents nested JSON.
        self.vocabulary.refuse_oversized(&[&unescaped.text], true, context)?;
        let encoding = self.vocabulary.encode(&unescaped.text, &unescaped.controls)?;
        if encoding.is_empty() {
            return Err(PromptError::invalid("messages", "the messages render to an empty prompt"));
        }
        check_length(encoding.len(), context)?;
        let encoded = Encoded { text: &unescaped.text, offsets: encoding.get_offsets() };
        let paragraphs = locate(chat, &layout, &unescaped, &encoded)?;
        let asked = layout.question.and_then(|piece| unescaped.place(piece)).unwrap_or_default();
        let question = paragraphs
            .last()
            .map(|last| encoded.span(&asked, last.tokens.end.max(last.frame.whole.end)..encoding.len()));
        let cited = paragraphs.iter().enumerate().filter(|_| chat.citations);
        let sentences = cited.flat_map(|(index, paragraph)| encoded.sentences(index, paragraph)).collect();
        let (tokens, question) = (encoding.get_ids().to_vec(), question.filter(|span| !span.is_empty()));
        Ok(Prompt { text: unescaped.text, tokens, paragraphs, question, sentences, style, asked })
    }

    fn refuse_oversized(&self, chat: &Chat, context: usize) -> Result<(), PromptError> {
        let structured: Vec<String> = chat.tools.iter().chain(chat.variables.values()).map(Value::to_string).collect();
        let mut texts: Vec<&str> = structured.iter().map(String::as_str).collect();
        for message in &chat.messages {
            texts.extend(
                [&message.content]
                    .into_iter()
                    .chain(&message.reasoning)
                    .chain(&message.tool_call_id)
                    .map(String::as_str),
            );
            texts.extend(message.tool_calls.iter().flat_map(|call| [&*call.id, &call.name, &call.arguments]));
        }
        for (_, document, _) in chat.passages() {
            texts.extend(document.title.iter().chain([&document.text]).map(String::as_str));
        }
        self.vocabulary.refuse_oversized(&texts, false, context)
    }

    fn apply_template(
        &self,
        chat: &Chat,
        layout: &mut Layout,
        escaper: &mut TemplateEscaper,
    ) -> Result<(String, AnswerStyle), PromptError> {
        let refuse = |message: String| PromptError::invalid("messages", message);
        let ChatTemplate { template, tool_format, drops_reasoning } = self
            .select_template(!chat.tools.is_empty())
            .ok_or_else(|| refuse("this model has no chat template; use /v1/completions".into()))?;
        // A final assistant message is continued: the prompt ends where its content does.
        let continued = chat.messages.last().filter(|last| last.role == Role::Assistant && last.tool_calls.is_empty());
        let end = continued.map(|_| escaper.track("").placeholder());
        if let Some((content, end)) = layout.contents.last_mut().zip(end.as_ref()) {
            *content += &format!("{end} ");
        }

        let mut variables: Map<_, _> =
            chat.variables.iter().map(|(name, value)| (name.clone(), escaper.escape_json(value))).collect();
        if !layout.passages.is_empty() {
            variables.entry("enable_thinking").or_insert(false.into());
        }
        if *drops_reasoning {
            expose_reasoning(chat, &mut layout.contents, escaper);
        }
        let witness = escaper.track("").placeholder();
        let (messages, tools) = tool_format.conversation(chat, std::mem::take(&mut layout.contents), &witness, escaper);
        variables.extend([("tools", tools), ("documents", Value::Null)].map(|(name, value)| (name.into(), value)));
        variables.insert("add_generation_prompt".into(), continued.is_none().into());
        let has_system_message = chat.messages.iter().any(|message| message.role == Role::System);
        let system_marker = has_system_message.then(|| escaper.track("").placeholder());
        let mut rendered = render_messages(template, &mut variables, messages, system_marker).map_err(refuse)?;

        if !chat.tools.is_empty() && !rendered.contains(&witness) {
            return Err(PromptError::invalid(
                "tools",
                "with these system messages, the model's chat template drops the tools",
            ));
        }
        if let Some(end) = end {
            let dropped = || refuse("the model's chat template drops the final assistant message".into());
            let (kept, rest) = rendered.rsplit_once(&end).ok_or_else(dropped)?;
            // A template that trims messages would have trimmed this one.
            rendered.truncate(if rest.starts_with(' ') { kept.len() } else { kept.trim_end().len() });
        }
        // Some templates open the reasoning themselves, and have no switch for it.
        let mut reasoning = self.thinking.is_some() && rendered.trim_end().ends_with("<think>");
        let thinking_off = variables.get("enable_thinking") == Some(&false.into());
        if reasoning && thinking_off {
            rendered += "\n</think>\n\n";
            reasoning = false;
        }
        let continues = continued.is_some_and(|message| !message.content.is_empty());
        Ok((rendered, AnswerStyle { continues, reasoning, may_reason: !continues && !thinking_off }))
    }
}

/// Renders with the first placement of the system messages that works. A trial run with `system_marker` at the end
/// of each shows whether all reach the text, without the marker changing how the template trims them.
fn render_messages(
    template: &Template,
    variables: &mut Map<String, Value>,
    messages: Vec<Value>,
    system_marker: Option<String>,
) -> Result<String, String> {
    let mut render = |messages: Vec<Value>| {
        variables.insert("messages".into(), messages.into());
        template
            .render(variables)
            .map_err(|error| format!("the model's chat template cannot render the messages: {error}"))
    };
    let mut render_with = |placement: SystemPlacement| {
        if let Some(marker) = &system_marker {
            let mut marked = messages.clone();
            let marked_count = mark_system_messages(&mut marked, marker);
            if render(placement.apply(marked))?.matches(marker).count() < marked_count {
                return Err("the model's chat template drops a system message".to_owned());
            }
        }
        render(placement.apply(messages.clone()))
    };
    let [as_given, fallbacks @ ..] = SystemPlacement::ALL;
    render_with(as_given)
        .or_else(|error| fallbacks.into_iter().find_map(|placement| render_with(placement).ok()).ok_or(error))
}

/// Shows the template where the reasoning in each earlier answer ends, so that it cuts it off as it would elsewhere.
fn expose_reasoning(chat: &Chat, contents: &mut [String], escaper: &TemplateEscaper) {
    let earlier = chat.messages.iter().rposition(|message| message.role == Role::User).unwrap_or(0);
    for (message, content) in chat.messages[..earlier].iter().zip(contents) {
        if let Some((_, answer)) = message.content.rsplit_once("</think>").filter(|_| message.role == Role::Assistant) {
            *content = format!("</think>{}", escaper.escape(answer));
        }
    }
}

fn locate(
    chat: &Chat,
    layout: &Layout,
    unescaped: &UnescapedText,
    encoded: &Encoded,
) -> Result<Vec<Paragraph>, PromptError> {
    let (mut paragraphs, mut done) = (Vec::new(), 0);
    for passage in &layout.passages {
        let dropped =
            || PromptError::invalid("messages", "the model's chat template drops the message that holds the documents");
        let place = unescaped.place(passage.piece).ok_or_else(dropped)?;
        let span = encoded.span(&place, done..encoded.offsets.len() - 1);
        done = span.end;
        paragraphs.extend(encoded.cut(passage, &place, span, chat.max_paragraph_tokens));
    }
    Ok(paragraphs)
}
