//! Picks tool calls out of a stream of text. What only looks like a call stays content.

use std::collections::HashMap;

use serde_json::Deserializer;
use serde_json::value::RawValue;

use crate::input::tools::{ARGUMENTS_MARKER, CALL_ID_MARKER, CallSyntax};
use crate::output::matcher::StreamingMatcher;
use crate::vocabulary::Vocabulary;
use crate::{Delta, ToolCall};

pub struct CallParser {
    syntax: CallSyntax,
    names: Vec<String>,
    /// Where the markers are tokens, text that merely spells them, such as a quoted document, opens no call.
    opener_token: Option<u32>,
    closer_token: Option<u32>,
    /// The control tokens inside a call of [`CallSyntax::MistralNamed`].
    inner_tokens: Vec<(u32, &'static str)>,
    spelt_markers: StreamingMatcher,
    /// The text since the opener, while a call is being read.
    call: Option<String>,
    /// Whether nothing but spacing has followed the last call.
    after_call: bool,
}

impl CallParser {
    pub fn new(syntax: CallSyntax, names: Vec<String>, vocabulary: &Vocabulary) -> Self {
        let markers = [syntax.opener(), syntax.closer()];
        let [opener_token, closer_token] = markers.map(|marker| vocabulary.added_id(marker?));
        let spelt = markers.into_iter().flatten().filter(|_| opener_token.is_none()).map(String::from).collect();
        let call = syntax.opener().is_none().then(String::new);
        let inner_tokens = [CALL_ID_MARKER, ARGUMENTS_MARKER].into_iter();
        let inner_tokens = inner_tokens.filter_map(|text| Some((vocabulary.added_id(text)?, text))).collect();
        Self {
            syntax,
            names,
            opener_token,
            closer_token,
            inner_tokens,
            spelt_markers: StreamingMatcher::new(spelt),
            call,
            after_call: false,
        }
    }

    /// Takes a token if it is one of the markers.
    pub fn marker(&mut self, token: u32, out: &mut Vec<Delta>) -> bool {
        if let Some((call, (_, text))) = self.call.as_mut().zip(self.inner_tokens.iter().find(|inner| inner.0 == token))
        {
            *call += text;
            return true;
        }
        if Some(token) == self.opener_token {
            self.finish(out);
            self.call = Some(String::new());
        }
        Some(token) == self.opener_token || (Some(token) == self.closer_token && self.after_call && self.call.is_none())
    }

    pub fn push(&mut self, text: &str, out: &mut Vec<Delta>) {
        let Some(call) = &mut self.call else {
            let (before, found) = self.spelt_markers.push(text);
            self.content(&before, out);
            if let Some(found) = found {
                match found.pattern {
                    0 => self.call = Some(String::new()),
                    _ if self.after_call => {}
                    _ => self.content(self.syntax.closer().unwrap_or_default(), out),
                }
                self.push(&found.rest, out);
            }
            return;
        };
        *call += text;
        let mut json = call.trim_start_matches(|c: char| c.is_whitespace() || c == ';');
        let mut name = None;
        if matches!(self.syntax, CallSyntax::MistralList | CallSyntax::MistralNamed) && !json.starts_with(['{', '[']) {
            let Some(arguments_start) = json.find('{') else { return };
            // Markers, and perhaps an id, lie between the name and the arguments.
            name = json[..arguments_start].split('[').next().map(str::trim);
            json = &json[arguments_start..];
        }
        // Parsing is worth another try only once a bracket closes.
        if json.is_empty() || (json.starts_with(['{', '[']) && !text.contains(['}', ']'])) {
            return;
        }
        let mut values = Deserializer::from_str(json).into_iter::<&RawValue>();
        let calls = match values.next() {
            Some(Err(error)) if error.is_eof() && json.starts_with(['{', '[']) => return,
            Some(Ok(value)) => match name {
                Some(name) => Some(vec![create_call(name.into(), Some(value))]),
                None => parse_calls(value),
            },
            _ => None,
        };
        let calls = calls.filter(|calls| !calls.is_empty() && calls.iter().all(|call| self.names.contains(&call.name)));
        let Some(calls) = calls else { return self.finish(out) };
        let rest = json[values.byte_offset()..].to_owned();
        out.extend(calls.into_iter().map(Delta::Call));
        (self.call, self.after_call) = (self.syntax.opener().is_none().then(String::new), true);
        self.push(&rest, out);
    }

    /// Discards a call that the token limit has cut short, whose markup would otherwise become content.
    pub fn discard_unfinished_call(&mut self) {
        // Without an opener, only a tool's name tells a call from other JSON.
        let starts_call = |text: &str, name| text.trim_start().starts_with(&format!(r#"{{"name": "{name}""#));
        self.call
            .take_if(|text| self.syntax.opener().is_some() || self.names.iter().any(|name| starts_call(text, name)));
    }

    /// Releases as content whatever has not become a call.
    pub fn finish(&mut self, out: &mut Vec<Delta>) {
        let held = self.spelt_markers.flush();
        self.content(&held, out);
        if let Some(text) = self.call.take() {
            self.content(&format!("{}{text}", self.syntax.opener().unwrap_or_default()), out);
        }
    }

    fn content(&mut self, text: &str, out: &mut Vec<Delta>) {
        let text = if self.after_call { text.trim_start() } else { text };
        if !text.is_empty() {
            self.after_call = false;
            out.push(Delta::Content(text.into()));
        }
    }
}

/// One call, or a list of them.
fn parse_calls(value: &RawValue) -> Option<Vec<ToolCall>> {
    let parse_call = |call: &RawValue| {
        let fields: HashMap<String, &RawValue> = serde_json::from_str(call.get()).ok()?;
        let name = serde_json::from_str(fields.get("name")?.get()).ok()?;
        Some(create_call(name, fields.get("arguments").or(fields.get("parameters")).copied()))
    };
    serde_json::from_str(value.get()).unwrap_or(vec![value]).into_iter().map(parse_call).collect()
}

/// The arguments keep the model's own text, because parsing would round or refuse numbers that f64 cannot hold.
fn create_call(name: String, arguments: Option<&RawValue>) -> ToolCall {
    let text = arguments.map(RawValue::get).filter(|&text| text != "null").unwrap_or("{}");
    // Some models write the arguments as a JSON string.
    ToolCall { id: String::new(), name, arguments: serde_json::from_str(text).unwrap_or_else(|_| text.into()) }
}
