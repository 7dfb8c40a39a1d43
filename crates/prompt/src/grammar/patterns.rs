//! Questions about a schema's regular expressions, answered by the engine that llguidance compiles them with.

use llguidance::derivre::{Regex, RegexAst, RegexBuilder};
use llguidance::regex_to_lark;

const MAX_FUEL: u64 = 200_000;

fn compile_regex(ast: &RegexAst) -> Result<Regex, String> {
    let mut builder = RegexBuilder::new();
    let regex = builder.mk(ast).and_then(|expression| builder.to_regex_limited(expression, MAX_FUEL));
    regex.map_err(|error| get_cause(&error.to_string()))
}

/// A syntax error quotes the expression over several lines, and ends with the cause.
pub fn get_cause(error: &str) -> String {
    let cause = error.lines().find_map(|line| line.strip_prefix("error: "));
    cause.or(error.lines().next()).unwrap_or_default().into()
}

/// JSON Schema's patterns are unanchored, and their `\d` and `\w` are ASCII.
fn parse_pattern(pattern: &str) -> RegexAst {
    RegexAst::SearchRegex(regex_to_lark(pattern, "dw"))
}

pub fn check_pattern(pattern: &str) -> Result<(), String> {
    RegexBuilder::new().mk(&parse_pattern(pattern)).map(drop).map_err(|error| get_cause(&error.to_string()))
}

/// The `keys` that match, if no other string does.
pub fn find_exhaustive_matches<'a>(pattern: &str, keys: &'a [String]) -> Result<Option<Vec<&'a String>>, String> {
    let mut regex = compile_regex(&parse_pattern(pattern))?;
    let matches: Vec<&String> = keys.iter().filter(|key| regex.is_match(key)).collect();
    let listed = RegexAst::Or(matches.iter().map(|&key| RegexAst::Literal(key.clone())).collect());
    let mut others = compile_regex(&RegexAst::And(vec![parse_pattern(pattern), RegexAst::Not(listed.into())]))?;
    Ok(others.always_empty().then_some(matches))
}
