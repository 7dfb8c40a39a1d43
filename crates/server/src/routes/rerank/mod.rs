//! `/v1/rerank`: the documents' scores, with no answer.

mod types;

use axum::Json;
use dsas_method::ranking;
use dsas_pipeline::{ScorerSession, WindowedScorer};
use dsas_prompt::Document;
use serde_json::{Map, Value};

use self::types::{Ranked, RankedText, Ranking, RerankRequest};
use crate::context::RequestContext;
use crate::protocol::body::{JsonBody, Payload};
use crate::protocol::documents::convert_document;
use crate::protocol::envelope::generate_id;
use crate::protocol::error::{ApiError, ErrorResponse};
use crate::protocol::options::check_model_name;

const MAX_RANK_FIELDS: usize = 64;

/// Ranks documents by how much an answer to the query needs them. Also at `/rerank` and `/v2/rerank`.
#[utoipa::path(post, path = "/v1/rerank", tag = "rerank", request_body = RerankRequest, responses(
    (status = 200, description = "The documents, best first.", body = Ranking),
    (status = "default", description = "An error.", body = ErrorResponse),
))]
pub async fn rerank(context: RequestContext, mut payload: Payload) -> Result<Json<Ranking>, ApiError> {
    let mut admission = context.admit(&mut payload)?;
    let (request, documents) = context.parse(payload, parse_request).await?;
    let RequestContext { app, model, log, caller } = &context;
    log.lock_stats().mode = Some("rerank");
    let query = &request.query;
    let top_k = app.settings.focus_params.top_k;
    let max_tokens = app.settings.limits.rerank_tokens;
    let scope = caller.get_cache_scope(request.cache_salt.as_deref());
    let on_window = &|token_count, cached_token_count| log.count_prompt("rerank", token_count, cached_token_count);
    let scores = if let Some(scorer) = model.load_scorer().await? {
        let mut session = ScorerSession::new(&scorer, &mut admission.queue_permit, scope);
        let scores = session.score_documents(query, &documents, top_k, max_tokens).await?;
        on_window(session.usage.token_count, session.usage.cached_token_count);
        log.metrics.count_scorer_tokens(session.usage);
        scores
    } else {
        let permit = admission.queue_permit.share();
        let scorer = WindowedScorer { model: model.get_local()?, query, top_k, max_tokens, permit, scope, on_window };
        scorer.score_documents(&documents).await?
    };
    let results = ranking(&scores).into_iter().take(request.top_n.unwrap_or(usize::MAX)).map(|index| Ranked {
        index,
        relevance_score: scores[index],
        document: (request.return_documents == Some(true)).then(|| RankedText { text: documents[index].text.clone() }),
    });
    Ok(Json(Ranking {
        id: generate_id("rerank-"),
        model: model.get_name().into(),
        results: results.collect(),
        usage: log.get_usage(),
    }))
}

fn parse_request(mut body: JsonBody, context: &RequestContext) -> Result<(RerankRequest, Vec<Document>), ApiError> {
    let mut request: RerankRequest = body.take_fields()?;
    check_model_name(request.model.as_deref(), context.model.get_name())?;
    let rank_fields = request.rank_fields.take().unwrap_or_default();
    if request.query.trim().is_empty() {
        return Err(ApiError::invalid("query", "must not be blank"));
    } else if request.top_n == Some(0) {
        return Err(ApiError::invalid("top_n", "must be at least 1"));
    } else if rank_fields.len() > MAX_RANK_FIELDS {
        return Err(ApiError::invalid(
            "rank_fields",
            format!("has {} items, and the limit is {MAX_RANK_FIELDS}", rank_fields.len()),
        ));
    }
    let documents =
        request.documents.drain(..).enumerate().map(|(index, value)| parse_document(index, value, &rank_fields));
    let documents = documents.collect::<Result<_, _>>()?;
    Ok((request, documents))
}

fn parse_document(index: usize, value: Value, rank_fields: &[String]) -> Result<Document, ApiError> {
    let refuse = |problem: &str| ApiError::invalid(format!("documents[{index}]"), problem);
    match value {
        Value::Object(record) if !rank_fields.is_empty() => {
            select_fields(record, rank_fields).ok_or_else(|| refuse("has none of the `rank_fields`"))
        }
        Value::Object(record) if !record.contains_key("text") && !record.contains_key("data") => {
            Document::from_fields(record).ok_or_else(|| refuse("has no text"))
        }
        value => convert_document(
            index,
            serde_json::from_value(value).map_err(|error| refuse(&format!("is invalid: {error}")))?,
        ),
    }
}

/// The named fields of a record, or of its `data`. `None` if it has none of them.
fn select_fields(mut record: Map<String, Value>, names: &[String]) -> Option<Document> {
    if let Some(Value::Object(data)) = record.get_mut("data") {
        let data = std::mem::take(data);
        record.extend(data);
    }
    let values = names.iter().filter_map(|name| record.remove(name)).filter(|value| !value.is_null());
    let lines: Vec<_> = values.map(|value| value.as_str().map_or_else(|| value.to_string(), String::from)).collect();
    (!lines.is_empty()).then(|| Document { text: lines.join("\n"), ..Document::default() })
}
