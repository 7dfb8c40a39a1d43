//! Values written as Python writes them, since chat templates are made for its `json.dumps` and `str`.

use serde_json::Value;

#[derive(Clone, Copy, Default)]
pub struct JsonStyle<'a> {
    pub indent: Option<usize>,
    /// Between items, and after keys.
    pub separators: Option<(&'a str, &'a str)>,
    pub sort_keys: bool,
}

pub fn json(value: &Value, style: JsonStyle) -> String {
    let mut text = String::new();
    write(&mut text, value, style, 0, &Value::to_string);
    text
}

pub fn repr(value: &Value) -> String {
    let mut text = String::new();
    write(&mut text, value, JsonStyle::default(), 0, &|scalar| match scalar {
        Value::Null => "None".into(),
        Value::Bool(truth) => if *truth { "True" } else { "False" }.into(),
        Value::String(text) => {
            let escaped = text.replace('\\', r"\\").replace('\n', r"\n").replace('\r', r"\r").replace('\t', r"\t");
            match text.contains('\'') && !text.contains('"') {
                true => format!("\"{escaped}\""),
                false => format!("'{}'", escaped.replace('\'', r"\'")),
            }
        }
        integer => integer.to_string(),
    });
    text
}

fn write(text: &mut String, value: &Value, style: JsonStyle, depth: usize, scalar: &dyn Fn(&Value) -> String) {
    let (comma, colon) = style.separators.unwrap_or((if style.indent.is_some() { "," } else { ", " }, ": "));
    let (open, close, mut items): (_, _, Vec<(Option<&str>, &Value)>) = match value {
        Value::Array(items) => ('[', ']', items.iter().map(|item| (None, item)).collect()),
        Value::Object(fields) => ('{', '}', fields.iter().map(|(key, item)| (Some(key.as_str()), item)).collect()),
        _ => return *text += &value.as_f64().filter(|_| value.is_f64()).map_or_else(|| scalar(value), float),
    };
    if style.sort_keys {
        items.sort_by_key(|item| item.0);
    }
    let line = |depth: usize| style.indent.map(|indent| format!("\n{}", " ".repeat(indent * depth)));
    text.push(open);
    for (index, &(key, item)) in items.iter().enumerate() {
        text.extend((index > 0).then_some(comma));
        text.extend(line(depth + 1));
        text.extend(key.map(|key| scalar(&key.into()) + colon));
        write(text, item, style, depth + 1, scalar);
    }
    text.extend(line(depth).filter(|_| !items.is_empty()));
    text.push(close);
}

/// Rust's debug form turns to an exponent where Python does, but writes it with no sign or padding.
fn float(number: f64) -> String {
    let text = format!("{number:?}");
    let parts = text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?)));
    parts.map_or(text.clone(), |(digits, exponent)| format!("{digits}e{exponent:+03}"))
}
