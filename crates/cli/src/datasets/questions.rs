//! Labelled questions, from our own JSON Lines or the official files of HotpotQA, 2Wiki, MuSiQue and LongBench.

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use dsas_prompt::Document;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;

#[derive(Clone)]
pub struct Question {
    pub id: String,
    pub text: String,
    /// Any one of them is right. None is blank.
    pub answers: Vec<String>,
    pub documents: Vec<Document>,
    /// Whether the answer needs each document, if the file says.
    pub supporting: Option<Vec<bool>>,
}

impl Question {
    pub fn remove_titles(&mut self) {
        self.documents.iter_mut().for_each(|document| document.title = None);
    }
}

/// The message that asks for an answer short enough to compare with a label.
pub fn ask_briefly(question: &str) -> String {
    format!(
        "Answer the question from the passages above. Give only the answer, with no other words.\n\nQuestion: {question}\nAnswer:"
    )
}

/// The fields of every format.
#[derive(Deserialize)]
struct Row {
    #[serde(alias = "_id")]
    id: Option<Value>,
    #[serde(alias = "input")]
    question: String,
    answer: Option<Answer>,
    #[serde(alias = "answer_aliases")]
    answers: Option<Vec<Answer>>,
    #[serde(alias = "paragraphs")]
    documents: Option<Vec<Value>>,
    context: Option<Passages>,
    supporting_facts: Option<SupportingFacts>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string or a number")]
enum Answer {
    Text(String),
    Number(serde_json::Number),
}

#[derive(Deserialize)]
struct Paragraph {
    title: Option<String>,
    #[serde(alias = "paragraph_text")]
    text: String,
    #[serde(alias = "is_supporting")]
    supporting: Option<bool>,
}

/// Datasets on the Hugging Face hub store a list of records as one record of columns.
#[derive(Deserialize)]
#[serde(untagged, expecting = "`context` must be a text, or a list of titles with their sentences")]
enum Passages {
    Rows(Vec<(String, Vec<String>)>),
    Columns {
        title: Vec<String>,
        sentences: Vec<Vec<String>>,
    },
    /// LongBench's: `Passage N:`, the title and the text, each on their own lines.
    Joined(String),
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a list of titles with sentence numbers")]
enum SupportingFacts {
    Rows(Vec<(String, IgnoredAny)>),
    Columns { title: Vec<String> },
}

impl SupportingFacts {
    fn has_title(&self, expected: &String) -> bool {
        match self {
            Self::Rows(facts) => facts.iter().any(|(title, _)| title == expected),
            Self::Columns { title } => title.contains(expected),
        }
    }
}

/// The first `limit` questions of a file of JSON Lines, or of one JSON list.
pub fn load(path: &Path, limit: Option<usize>) -> Result<Vec<Question>> {
    let text = crate::text::read(path)?;
    let mut questions = Vec::new();
    let limit = limit.unwrap_or(usize::MAX);
    for value in serde_json::Deserializer::from_str(&text).into_iter() {
        let value = value.map_err(|error| anyhow!("{} is not JSON: {error}", path.display()))?;
        for row in if let Value::Array(rows) = value { rows } else { vec![value] } {
            if questions.len() == limit {
                return Ok(questions);
            }
            let number = questions.len() + 1;
            questions
                .push(convert(row, number).map_err(|error| anyhow!("{}, question {number}: {error}", path.display()))?);
        }
    }
    ensure!(!questions.is_empty(), "{} holds no questions", path.display());
    Ok(questions)
}

fn convert(row: Value, number: usize) -> Result<Question> {
    let row: Row = serde_path_to_error::deserialize(row)?;
    let join_sentences = |(title, sentences): (String, Vec<String>)| Paragraph {
        supporting: row.supporting_facts.as_ref().map(|facts| facts.has_title(&title)),
        text: sentences.iter().map(|sentence| sentence.trim()).collect::<Vec<_>>().join(" "),
        title: Some(title),
    };
    let paragraphs: Vec<_> = match (row.documents, row.context) {
        (Some(documents), _) => documents.into_iter().enumerate().map(parse_paragraph).collect::<Result<_>>()?,
        (None, Some(Passages::Joined(text))) => split_passages(&text),
        (None, Some(Passages::Rows(passages))) => passages.into_iter().map(join_sentences).collect(),
        (None, Some(Passages::Columns { title, sentences })) => {
            ensure!(
                title.len() == sentences.len(),
                "`context` has {} titles for {} lists of sentences",
                title.len(),
                sentences.len()
            );
            title.into_iter().zip(sentences).map(join_sentences).collect()
        }
        (None, None) => bail!("it has no `documents`, `paragraphs` or `context`"),
    };
    paragraphs.iter().find(|paragraph| !paragraph.text.trim().is_empty()).context("its documents hold no text")?;
    ensure!(!row.question.trim().is_empty(), "its question is blank");
    let labelled = paragraphs.iter().any(|paragraph| paragraph.supporting.is_some());
    let document = |Paragraph { title, text, .. }| Document {
        title: title.filter(|title| !title.trim().is_empty()),
        text,
        ..Document::default()
    };
    let answers = row.answer.into_iter().chain(row.answers.unwrap_or_default()).map(|answer| match answer {
        Answer::Text(text) => text,
        Answer::Number(number) => number.to_string(),
    });
    Ok(Question {
        id: row.id.map_or(number.to_string(), |id| id.as_str().map_or(id.to_string(), String::from)),
        text: row.question.trim().into(),
        answers: answers.filter(|answer| !answer.trim().is_empty()).collect(),
        supporting: labelled.then(|| paragraphs.iter().map(|paragraph| paragraph.supporting == Some(true)).collect()),
        documents: paragraphs.into_iter().map(document).collect(),
    })
}

fn parse_paragraph((index, document): (usize, Value)) -> Result<Paragraph> {
    match document {
        Value::String(text) => Ok(Paragraph { title: None, text, supporting: None }),
        document => serde_json::from_value(document).map_err(|error| anyhow!("documents[{index}]: {error}")),
    }
}

fn split_passages(text: &str) -> Vec<Paragraph> {
    let header = regex::Regex::new(r"(?m)^Passage \d+:\n").expect("a valid pattern");
    let paragraph = |(index, passage): (usize, &str)| {
        let (title, text) =
            passage.split_once('\n').filter(|_| index > 0).map_or((None, passage), |(title, text)| (Some(title), text));
        Paragraph { title: title.map(String::from), text: text.trim().into(), supporting: None }
    };
    header.split(text).enumerate().map(paragraph).filter(|paragraph| !paragraph.text.is_empty()).collect()
}
