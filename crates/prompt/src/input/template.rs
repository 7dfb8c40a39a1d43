//! A model's chat template, in the Jinja environment that transformers gives it.

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Serde, ValueKind};
use minijinja::{Environment, Error, ErrorKind, Value};
use regex::Regex;
use serde_json::Map;

use crate::input::python::{self, JsonStyle};

const NAME: &str = "chat template";

pub struct Template {
    environment: Environment<'static>,
    pub source: String,
}

impl Template {
    /// `config` is `tokenizer_config.json`, whose special tokens become variables.
    pub fn new(source: String, config: &serde_json::Value) -> Result<Self, Error> {
        let mut environment = Environment::new();
        environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        // Debug output would quote the request.
        environment.set_debug(false);
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_filter("tojson", tojson);
        environment.add_filter("string", string);
        environment.add_function("raise_exception", |message: String| Err::<String, _>(failure(message)));
        environment.add_function("strftime_now", |format: &str| {
            jiff::fmt::strtime::format(format, &jiff::Zoned::now()).map_err(failure)
        });
        for name in ["bos_token", "eos_token", "unk_token", "pad_token"] {
            if let Some(text) = special_token(config, name) {
                environment.add_global(name, text.to_owned());
            }
        }
        // `generation` blocks only mark the answer for training.
        let generation = Regex::new(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})").expect("a valid pattern");
        environment.add_template_owned(NAME, generation.replace_all(&source, "${1}with${2}").into_owned())?;
        Ok(Self { environment, source })
    }

    /// The text for some made-up variables, or nothing if the template refuses them.
    pub fn probe(&self, variables: serde_json::Value) -> String {
        variables.as_object().and_then(|variables| self.render(variables).ok()).unwrap_or_default()
    }

    pub fn render(&self, variables: &Map<String, serde_json::Value>) -> Result<String, Error> {
        self.environment.get_template(NAME)?.render(Serde(variables))
    }
}

pub fn special_token<'a>(config: &'a serde_json::Value, name: &str) -> Option<&'a str> {
    config[name].as_str().or(config[name]["content"].as_str())
}

fn failure(message: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.to_string())
}

fn tojson(value: &Value, options: Kwargs) -> Result<String, Error> {
    let separators: Option<Vec<String>> = options.get("separators")?;
    let style = JsonStyle {
        indent: options.get("indent")?,
        separators: separators.as_deref().and_then(|pair| Some((pair.first()?.as_str(), pair.get(1)?.as_str()))),
        sort_keys: options.get::<Option<bool>>("sort_keys")?.unwrap_or(false),
    };
    Ok(python::json(&serde_json::to_value(value).map_err(failure)?, style))
}

fn string(value: &Value) -> Result<String, Error> {
    match value.kind() {
        ValueKind::String | ValueKind::Undefined => Ok(value.to_string()),
        _ => Ok(python::repr(&serde_json::to_value(value).map_err(failure)?)),
    }
}
