//! Request bodies: read within the limits of size and time, and parsed once, with errors that name the field.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::Request;
use axum::http::{StatusCode, header};
use dsas_engine::Overloaded;
use futures_util::StreamExt;
use serde::de::{DeserializeOwned, IgnoredAny, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::error::ApiError;
use super::json::check_json;
use crate::settings::Limits;

/// A JSON object, not yet parsed.
pub struct Payload {
    bytes: Vec<u8>,
    /// Its share of the bytes that waiting requests may hold.
    pub memory_permit: Option<OwnedSemaphorePermit>,
}

impl Payload {
    /// Each byte takes a permit from `queue_bytes`.
    pub async fn read(request: Request, limits: &Limits, queue_bytes: &Arc<Semaphore>) -> Result<Self, ApiError> {
        let &Limits { body_bytes, timeout, .. } = limits;
        let (head, body) = request.into_parts();
        let get_header = |name| head.headers.get(name).and_then(|value| value.to_str().ok());
        // A page on another site may post a form without asking first, but not JSON.
        if get_header(header::ORIGIN).is_some()
            && !get_header(header::CONTENT_TYPE).is_some_and(|kind| kind.starts_with("application/json"))
        {
            return Err(ApiError::new(
                StatusCode::UNSUPPORTED_MEDIA_TYPE,
                "not_json",
                "Content-Type must be application/json.",
            ));
        }
        let declared = get_header(header::CONTENT_LENGTH).and_then(|length| length.parse().ok()).unwrap_or(0);
        let check_size = |size: usize| match size > body_bytes {
            true => {
                let message = format!("The request body is larger than the limit of {body_bytes} bytes.");
                Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "body_too_large", message))
            }
            false => Ok(()),
        };
        check_size(declared)?;

        let read = async {
            let mut payload = Self { bytes: Vec::new(), memory_permit: None };
            let mut frames = body.into_data_stream();
            while let Some(frame) = frames.next().await {
                let frame = frame.map_err(|_| create_json_error("it was cut short"))?;
                check_size(payload.bytes.len() + frame.len())?;
                let share = queue_bytes.clone().try_acquire_many_owned(frame.len() as u32).map_err(|_| Overloaded {
                    reason: "the waiting requests hold too many bytes".into(),
                    retry_after: Duration::from_secs(1),
                })?;
                match &mut payload.memory_permit {
                    Some(memory_permit) => memory_permit.merge(share),
                    none => *none = Some(share),
                }
                payload.bytes.extend(frame);
            }
            Ok(payload)
        };
        let on_timeout = |_| {
            ApiError::new(
                StatusCode::REQUEST_TIMEOUT,
                "timeout",
                format!("The request took over {timeout:?} to arrive."),
            )
        };
        tokio::time::timeout(timeout, read).await.map_err(on_timeout)?
    }

    pub fn parse(self, limits: &Limits) -> Result<JsonBody, ApiError> {
        let bytes = self.bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&self.bytes);
        if !bytes.trim_ascii_start().starts_with(b"{") {
            return Err(create_json_error("it must be a JSON object in UTF-8"));
        }
        let limited_lists = [("documents", limits.documents), ("messages", limits.messages)];
        if let Err(cause) = check_json(bytes, limits.json_values) {
            // A list that is too long is the more useful error.
            if let Ok(ListLengths { documents, messages }) = serde_json::from_slice(bytes) {
                check_lengths(limited_lists, [documents.len(), messages.len()])?;
            }
            return Err(create_json_error(&cause));
        }
        let fields: Map<String, Value> =
            serde_json::from_slice(bytes).map_err(|error| create_json_error(&error.to_string()))?;
        check_lengths(
            limited_lists,
            limited_lists.map(|(name, _)| fields.get(name).and_then(Value::as_array).map_or(0, Vec::len)),
        )?;
        Ok(JsonBody(fields))
    }
}

/// Lists whose items take no memory.
#[derive(Default, Deserialize)]
#[serde(default)]
struct ListLengths {
    documents: Vec<IgnoredAny>,
    messages: Vec<IgnoredAny>,
}

fn check_lengths(limits: [(&str, usize); 2], lengths: [usize; 2]) -> Result<(), ApiError> {
    match limits.into_iter().zip(lengths).find(|&((_, limit), length)| length > limit) {
        Some(((param, limit), length)) => {
            Err(ApiError::invalid(param, format!("has {length} items, and the limit is {limit}")))
        }
        None => Ok(()),
    }
}

fn create_json_error(cause: &str) -> ApiError {
    ApiError::new(StatusCode::BAD_REQUEST, "invalid_json", format!("The request body cannot be read: {cause}."))
}

/// A field that would change the answer and is not supported: its name, the JSON of a value that would not, and
/// what to do instead.
pub type UnsupportedField = (&'static str, &'static str, &'static str);

/// The fields of a request that no struct has taken yet.
pub struct JsonBody(Map<String, Value>);

impl JsonBody {
    /// Moves a struct's fields out. Unlike `#[serde(flatten)]`, this keeps the path of an error.
    pub fn take_fields<T: DeserializeOwned>(&mut self) -> Result<T, ApiError> {
        serde_path_to_error::deserialize(self).map_err(|error| {
            // The message may quote a value of any length.
            let path = format!("{:.200}", error.path().to_string());
            let cause = format!("{:.300}", error.inner().to_string());
            match cause.strip_prefix("missing field `").and_then(|rest| rest.split_once('`')) {
                Some((field, _)) => ApiError::invalid(format!("{path}.{field}").trim_start_matches('.'), "is required"),
                None => ApiError::invalid(path, format!("is invalid: {cause}")),
            }
        })
    }

    pub fn into_fields(self) -> Map<String, Value> {
        self.0
    }

    pub fn refuse_unsupported(&self, fields: &[UnsupportedField]) -> Result<(), ApiError> {
        for &(name, neutral_value, advice) in fields {
            if self.0.get(name).is_some_and(|value| !value.is_null() && value.to_string().as_str() != neutral_value) {
                let separator = if advice.is_empty() { "" } else { "; " };
                return Err(ApiError::invalid(name, format!("is not supported{separator}{advice}")));
            }
        }
        Ok(())
    }
}

impl<'de> Deserializer<'de> for &mut JsonBody {
    type Error = serde_json::Error;

    fn deserialize_struct<V: Visitor<'de>>(self, _: &str, fields: &[&str], visitor: V) -> serde_json::Result<V::Value> {
        fields.iter().filter_map(|&name| self.0.remove_entry(name)).collect::<Map<_, _>>().deserialize_any(visitor)
    }

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> serde_json::Result<V::Value> {
        std::mem::take(&mut self.0).deserialize_any(visitor)
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf option unit unit_struct
        newtype_struct seq tuple tuple_struct map enum identifier ignored_any
    }
}
