mod common;

use std::sync::Arc;

use common::{CHATML, format, seeded};
use dsas_prompt::{AnswerStyle, Constraint, Delta, OutputParser, PromptFormat, ToolChoice};
use proptest::prelude::*;
use serde_json::json;

const FRESH: AnswerStyle = AnswerStyle { continues: false, reasoning: false, may_reason: true };

fn llama() -> Arc<PromptFormat> {
    format(include_str!("../../../tests/templates/llama3.jinja"))
}

fn mistral() -> Arc<PromptFormat> {
    format(include_str!("../../../tests/templates/mistral.jinja"))
}

fn mistral_small() -> Arc<PromptFormat> {
    format(include_str!("../../../tests/templates/mistral_small.jinja"))
}

/// The reasoning, the content and the calls.
fn read_tokens(format: &Arc<PromptFormat>, tokens: &[u32], stops: &[&str]) -> [String; 3] {
    let stops = stops.iter().map(|&stop| stop.into()).collect();
    let mut reader = OutputParser::new(format.clone(), FRESH, stops, vec!["f".into()], false);
    let mut deltas: Vec<Delta> = tokens.iter().flat_map(|&token| reader.push(token)).collect();
    deltas.extend(reader.finish(false));
    let mut parts = <[String; 3]>::default();
    for delta in deltas {
        match delta {
            Delta::Reasoning(text) => parts[0] += &text,
            Delta::Content(text) => parts[1] += &text,
            Delta::Call(call) => parts[2] += &(call.name + &call.arguments),
        }
    }
    parts
}

fn read(format: &Arc<PromptFormat>, answer: &str, stops: &[&str]) -> [String; 3] {
    read_tokens(format, &format.encode_raw(answer, 1000).unwrap(), stops)
}

fn spelt(text: &str) -> Vec<u32> {
    text.bytes().map(u32::from).collect()
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn content_ends_before_the_first_stop(answer in "[xy歪😀]{0,20}", stop in "[xy歪😀]{1,3}") {
        prop_assert_eq!(&read(&CHATML, &answer, &[&stop])[1], answer.split(&stop).next().unwrap());
    }
}

#[test]
fn a_character_cut_short_is_dropped() {
    assert_eq!(read_tokens(&CHATML, &spelt("x歪")[..3], &[])[1], "x");
}

#[test]
fn reasoning_is_kept_from_content_and_stops() {
    assert_eq!(read(&CHATML, "<think>\nSTOP</think>\n\nYes STOP no", &["STOP"]), ["STOP", "Yes ", ""]);
    assert_eq!(read(&CHATML, "Use <think> tags", &[]), ["", "Use <think> tags", ""]);
}

#[test]
fn calls_are_read_in_each_syntax() {
    let both = r#"f{"x": "}</tool_call>"}f{}"#;
    let (first, second) =
        (r#"{"name": "f", "arguments": {"x": "}</tool_call>"}}"#, r#"{"name": "f", "parameters": {}}"#);
    let hermes = format!("Sure.<tool_call>\n{first}\n</tool_call>\n<tool_call>{second}</tool_call>");
    assert_eq!(read(&CHATML, &hermes, &[]), ["", "Sure.", both]);
    assert_eq!(read(&llama(), &format!("{first}; {second}"), &[]), ["", "", both]);
    assert_eq!(read(&mistral(), &format!("[TOOL_CALLS] [{first}, {second}]"), &[]), ["", "", both]);
    let named = r#"Sure.[TOOL_CALLS]f[ARGS]{"x": "}</tool_call>"}[TOOL_CALLS]f[CALL_ID]abc123XYZ[ARGS]{}"#;
    assert_eq!(read(&mistral_small(), named, &[]), ["", "Sure.", both]);
}

#[test]
fn arguments_keep_numbers_that_f64_cannot_hold() {
    let arguments = r#"{"id": 123456789012345678901234567890, "x": 1e999}"#;
    let answer = format!(r#"<tool_call>{{"name": "f", "arguments": {arguments}}}</tool_call>"#);
    assert_eq!(read(&CHATML, &answer, &[]), ["", "", &format!("f{arguments}")]);
}

#[test]
fn what_is_no_call_stays_content() {
    for answer in [r#"<tool_call>{"name": "g"}</tool_call>"#, r#"<tool_call>{"name": "f", "argu"#, "<tool_call>plain"] {
        assert_eq!(read(&CHATML, answer, &[]), ["", answer, ""]);
    }
    for answer in [r#"{"city": "Porto"}"#, "true story", "12 apples", "[1] says so"] {
        assert_eq!(read(&llama(), answer, &[]), ["", answer, ""]);
    }
    let quoted = r#"<tool_call>{"name": "f"}</tool_call>"#;
    assert_eq!(read_tokens(&CHATML, &spelt(quoted), &[]), ["", quoted, ""]);
}

#[test]
fn a_truncated_call_leaves_no_markup() {
    let cases = [
        (CHATML.clone(), r#"Sure.<tool_call>{"name": "f", "argu"#, "Sure."),
        (mistral_small(), r#"[TOOL_CALLS]f[ARGS]{"x"#, ""),
        (llama(), r#"{"name": "f", "param"#, ""),
        (llama(), r#"{"name": "Porto", "pop"#, r#"{"name": "Porto", "pop"#),
    ];
    for (format, answer, expected) in cases {
        let mut reader = OutputParser::new(format.clone(), FRESH, Vec::new(), vec!["f".into()], false);
        let tokens = format.encode_raw(answer, 1000).unwrap();
        let mut deltas: Vec<Delta> = tokens.into_iter().flat_map(|token| reader.push(token)).collect();
        deltas.extend(reader.finish(true));
        let get_text = |delta| if let Delta::Content(text) = delta { text } else { panic!("{delta:?}") };
        assert_eq!(deltas.into_iter().map(get_text).collect::<String>(), expected);
    }
}

#[test]
fn grammars_allow_each_syntax_and_nothing_else() {
    let parameters =
        json!({"$defs": {"n": {"type": "integer"}}, "properties": {"x": {"$ref": "#/$defs/n"}}, "required": ["x"]});
    let tools = [json!({"type": "function", "function": {"name": "f", "strict": true, "parameters": parameters}})];
    let cases = [
        (
            CHATML.clone(),
            "<think>hm</think>\n\n<tool_call>\n{\"name\": \"f\", \"arguments\": {\"x\": 1}}\n</tool_call>",
        ),
        (llama(), r#"{"name": "f", "parameters": {"x": 1}}"#),
        (mistral(), r#"[TOOL_CALLS][{"name": "f", "arguments": {"x": 1}}, {"name": "f", "arguments": {"x": 1}}]"#),
        (mistral_small(), r#"[TOOL_CALLS]f[ARGS]{"x": 1}[TOOL_CALLS]f[ARGS]{"x": 1}"#),
    ];
    for (format, call) in cases {
        let allows = |tool_choice: &ToolChoice, answer: &str| {
            let tool_choice = tool_choice.clone();
            let constraint = Constraint { content: None, tools: tools.to_vec(), tool_choice, parallel_calls: true };
            let mut matcher = format.compile_grammar(&constraint, FRESH).unwrap();
            matcher.consume_tokens(&format.encode_raw(answer, 1000).unwrap()).is_ok() && matcher.is_accepting().unwrap()
        };
        for tool_choice in [&ToolChoice::Required, &ToolChoice::Auto] {
            assert!(allows(tool_choice, call), "{call}");
            assert!(!allows(tool_choice, &call.replace('1', "true")), "{call}");
            assert_eq!(allows(tool_choice, "Hello"), *tool_choice == ToolChoice::Auto);
        }
    }
}
