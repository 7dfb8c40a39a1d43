//! `dsas ask`: an answer from files, and the evidence behind it.

mod evidence;
mod pdf;
mod sources;

use std::io::{IsTerminal, Write};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Error, Result, anyhow, ensure};
use dsas_pipeline::{Citation, Mode, Report};
use indicatif::ProgressBar;
use serde_json::{Value, json};

use crate::client::local::LocalServer;
use crate::client::{ApiError, Client, document_json};
use crate::config::model::ModelArgs;
use crate::text::printable;
use sources::Source;

/// About a paragraph of prose, so that evidence is a few lines and not a page.
const PARAGRAPH_TOKENS: usize = 160;

#[derive(clap::Args)]
pub struct Args {
    question: String,
    /// Text, Markdown, JSON Lines or PDF files, folders, or - [default: standard input]
    files: Vec<PathBuf>,
    /// Ask a running server instead of loading a model
    #[arg(long, env = "DSAS_URL")]
    url: Option<String>,
    /// That server's key
    #[arg(long, env = "DSAS_API_KEY", hide_env_values = true, value_delimiter = ',')]
    api_key: Vec<String>,
    /// off, paper or focus [default: the model's]
    #[arg(long, value_parser = crate::config::server::parse_mode)]
    mode: Option<Mode>,
    /// How many of the best paragraphs to list; cited ones are always listed
    #[arg(long, default_value_t = 4)]
    top: usize,
    /// The most tokens in the answer
    #[arg(long, default_value_t = 512, value_parser = clap::value_parser!(u32).range(1..))]
    max_tokens: u32,
    /// Print one JSON object, with every paragraph
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelArgs,
}

pub async fn run(mut args: Args) -> Result<()> {
    ensure!(!args.question.trim().is_empty(), "the question is blank");
    if args.files.is_empty() {
        ensure!(!std::io::stdin().is_terminal(), "name some files or folders, or pipe text in");
        args.files.push("-".into());
    }
    let sources = sources::gather(&args.files)?;
    let client = match &args.url {
        Some(url) => Client::new(url, args.api_key.first().cloned())?,
        None => {
            // A line and not a spinner, because a download draws its own bar.
            eprintln!("Loading {}...", args.model.name());
            Client::new(&LocalServer::start(args.model.clone(), args.mode).await?.url, None)?
        }
    };
    let request = json!({
        "messages": [{"role": "user", "content": args.question}],
        "documents": sources.iter().map(|source| document_json(&source.document)).collect::<Value>(),
        "dsas": {"mode": args.mode, "citations": true, "max_paragraph_tokens": PARAGRAPH_TOKENS},
        "max_tokens": args.max_tokens, "temperature": 0, "stream": true,
    });
    let spinner =
        ProgressBar::new_spinner().with_message("Reading...").with_finish(indicatif::ProgressFinish::AndClear);
    spinner.enable_steady_tick(Duration::from_millis(100));
    let mut chunks = client.stream(&request).await.map_err(|error| advise(error, &sources))?;

    let (mut out, mut answer) = (std::io::stdout(), String::new());
    let [mut report, mut citations, mut finish] = [Value::Null, json!([]), Value::Null];
    while let Some(chunk) = chunks.next().await? {
        spinner.finish_and_clear();
        let choice = &chunk["choices"][0];
        for (kept, value) in [
            (&mut report, &chunk["dsas"]),
            (&mut citations, &choice["delta"]["citations"]),
            (&mut finish, &choice["finish_reason"]),
        ] {
            if !value.is_null() {
                *kept = value.clone();
            }
        }
        let text = choice["delta"]["content"].as_str().unwrap_or_default();
        answer += text;
        if !args.json {
            write!(out, "{}", printable(text)).and_then(|()| out.flush())?;
        }
    }

    let report: Report =
        serde_json::from_value(report).context("the server sent no evidence, so it is not a dsas server")?;
    let citations: Vec<Citation> = serde_json::from_value(citations)?;
    let evidence = evidence::rank(&sources, &report, &citations)?;
    if args.json {
        let Report { mode, reason, .. } = report;
        let all =
            json!({"answer": answer, "finish_reason": finish, "mode": mode, "reason": reason, "evidence": evidence});
        return Ok(writeln!(out, "{}", crate::text::printable_json(&all))?);
    }
    let cut =
        if finish == "length" { "\n(The answer was cut off: raise --max-tokens, or pass less text.)" } else { "" };
    Ok(write!(out, "{cut}\n\n{}", printable(&evidence::list(&evidence, &report, args.top)))?)
}

/// Adds what to do to a refusal for size.
fn advise(error: Error, sources: &[Source]) -> Error {
    let size = |sources: &[Source]| sources.iter().map(|source| source.document.text.chars().count()).sum::<usize>();
    let files = || sources.chunk_by(|a, b| a.file == b.file);
    match (error.downcast_ref::<ApiError>(), files().max_by_key(|file| size(file))) {
        (Some(refusal), Some(largest)) if refusal.is_for_size() => {
            anyhow!(
                "{refusal} The {} file(s) hold {} characters, {} of them in {}. Pass fewer or smaller files, or use a model with a longer context.",
                files().count(),
                size(sources),
                size(largest),
                largest[0].file
            )
        }
        _ => error,
    }
}
