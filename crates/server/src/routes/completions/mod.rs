//! `/v1/completions`: raw prompts, with no template and no steering.

mod types;

use std::future::ready;
use std::pin::pin;

use axum::Json;
use axum::response::{IntoResponse, Response};
use dsas_pipeline::{
    ChosenToken, GenerationEvent, GenerationInput, GenerationRequest, PreparedRequest, RawPrompt, TokenEvent,
};
use dsas_prompt::{Constraint, Delta};
use futures_util::TryStreamExt;

use self::types::{CompletionFields, CompletionRequest, RawPrompts, TextChoice, TextLogprobs};
use crate::context::RequestContext;
use crate::protocol::body::{JsonBody, Payload, UnsupportedField};
use crate::protocol::constraints::parse_content_format;
use crate::protocol::envelope::Envelope;
use crate::protocol::error::{ApiError, ErrorResponse};
use crate::protocol::options::{Delivery, MAX_TOP_LOGPROBS, check_range};
use crate::served::ServedModel;
use crate::sse::{StreamEvent, stream_chunks};
use crate::upstream;

const MAX_PROMPTS: usize = 64;
const USE_CHAT: &str = "use /v1/chat/completions";
const STEERING_FIELDS: [UnsupportedField; 4] =
    [("documents", "[]", USE_CHAT), ("dsas", "", USE_CHAT), ("alpha", "", USE_CHAT), ("beta", "", USE_CHAT)];
const UNSUPPORTED: [UnsupportedField; 3] =
    [("response_format", r#"{"type":"text"}"#, USE_CHAT), ("suffix", "\"\"", ""), ("best_of", "1", "use `n`")];

/// Continues raw prompts.
#[utoipa::path(post, path = "/v1/completions", tag = "completions", request_body = CompletionRequest, responses(
    (status = 200, description = "The text. With `stream`, each event holds a part, and `[DONE]` ends them.", content(
        (Envelope<TextChoice> = "application/json"), (StreamEvent = "text/event-stream"),
    )),
    (status = "default", description = "An error.", body = ErrorResponse),
))]
pub async fn complete(context: RequestContext, mut payload: Payload) -> Result<Response, ApiError> {
    let admission = context.admit(&mut payload)?;
    if let ServedModel::Upstream(model) = context.model.clone() {
        return upstream::forward_completion(context, &model, payload, admission, &STEERING_FIELDS).await;
    }
    let (request, delivery, mut writers) = context.parse(payload, prepare_completion).await?;
    let has_logprobs = request.options.sampling.logprobs.is_some();
    let choice_count = writers.len();
    let parts = context.generate(request, admission).await?.try_filter_map(move |event| {
        let GenerationEvent::Token(event) = event else { return ready(Ok(None)) };
        ready(Ok(Some(writers[event.choice].create_part(event))))
    });

    let mut envelope = Envelope::new("cmpl-", "text_completion", context.model.get_name());
    if let Delivery::Stream { include_usage } = delivery {
        let usage_chunk = include_usage.then(|| envelope.create_chunk(Vec::new()));
        return Ok(stream_chunks(context, parts.map_ok(move |part| envelope.create_chunk(vec![part])), usage_chunk));
    }
    envelope.choices.extend((0..choice_count).map(|index| TextChoice {
        index,
        text: String::new(),
        logprobs: has_logprobs.then(TextLogprobs::default),
        finish_reason: None,
    }));
    let mut parts = pin!(parts);
    while let Some(part) = parts.try_next().await? {
        envelope.choices[part.index].append(part);
    }
    Ok(Json(Envelope { usage: Some(context.log.get_usage()), ..envelope }).into_response())
}

fn prepare_completion(
    mut body: JsonBody,
    context: &RequestContext,
) -> Result<(PreparedRequest, Delivery, Vec<ChoiceWriter>), ApiError> {
    let (mut options, delivery) = context.take_options(&mut body)?;
    body.refuse_unsupported(&STEERING_FIELDS)?;
    body.refuse_unsupported(&UNSUPPORTED)?;
    let CompletionFields { prompt, logprobs, echo } = body.take_fields()?;
    options.sampling.logprobs = check_range("logprobs", logprobs, 0..=MAX_TOP_LOGPROBS)?;
    options.max_tokens.get_or_insert(16);
    let echo = echo.unwrap_or(false);
    if echo && logprobs.is_some() {
        return Err(ApiError::invalid("echo", "is not supported with `logprobs`"));
    }
    let prompts: Vec<_> = match prompt {
        RawPrompts::Text(text) => vec![RawPrompt::Text(text)],
        RawPrompts::Texts(texts) => texts.into_iter().map(RawPrompt::Text).collect(),
        RawPrompts::Tokens(tokens) => vec![RawPrompt::Tokens(tokens)],
        RawPrompts::TokenLists(lists) => lists.into_iter().map(RawPrompt::Tokens).collect(),
    };
    if prompts.len() > MAX_PROMPTS {
        return Err(ApiError::invalid("prompt", format!("lists more than {MAX_PROMPTS} prompts")));
    }
    let constraint = Constraint { content: parse_content_format(body.take_fields()?, None)?, ..Constraint::default() };
    let input = GenerationInput::Raw(prompts.clone());
    let model = context.model.get_local()?;
    let request = model.prepare(GenerationRequest { input, options, constraint })?;

    let writers = prompts.into_iter().flat_map(|prompt| {
        let echo = match prompt {
            _ if !echo => String::new(),
            RawPrompt::Text(text) => text,
            RawPrompt::Tokens(tokens) => {
                let bytes: Vec<u8> =
                    tokens.iter().flat_map(|&token| model.format.token_bytes(token)).copied().collect();
                String::from_utf8_lossy(&bytes).into()
            }
        };
        vec![ChoiceWriter { echo, offset: 0 }; request.options.choice_count]
    });
    let writers = writers.collect();
    Ok((request, delivery, writers))
}

/// Writes one choice's parts.
#[derive(Clone)]
struct ChoiceWriter {
    echo: String,
    /// Where the next token starts in the text, in code points.
    offset: usize,
}

impl ChoiceWriter {
    fn create_part(
        &mut self,
        TokenEvent { choice, deltas, logprobs: tokens, finish_reason, .. }: TokenEvent,
    ) -> TextChoice {
        let mut text = std::mem::take(&mut self.echo);
        text.extend(
            deltas.into_iter().filter_map(|delta| if let Delta::Content(text) = delta { Some(text) } else { None }),
        );
        let mut logprobs = None::<TextLogprobs>;
        for ChosenToken { chosen, top_logprobs } in tokens {
            let logprobs = logprobs.get_or_insert_default();
            logprobs.text_offset.push(self.offset);
            // Every byte but a continuation byte starts a character.
            self.offset += chosen.bytes.iter().filter(|&&byte| byte & 0xc0 != 0x80).count();
            logprobs.token_logprobs.push(chosen.logprob);
            logprobs.tokens.push(format_token(chosen.bytes));
            logprobs
                .top_logprobs
                .push(top_logprobs.into_iter().map(|top| (format_token(top.bytes), top.logprob.into())).collect());
        }
        TextChoice { index: choice, text, logprobs, finish_reason }
    }
}

/// Tokens are keys here, so parts of characters are escaped as OpenAI does, to keep them apart.
fn format_token(bytes: Vec<u8>) -> String {
    String::from_utf8(bytes).unwrap_or_else(|error| format!("bytes:{}", error.as_bytes().escape_ascii()))
}
