//! Bounds a JSON text before any value is built, because a few bytes of it can cost a hundred in memory.

/// Templates indent nested JSON, so depth multiplies its size.
const MAX_DEPTH: i32 = 48;
/// serde_json parses this key's string value as JSON again, which would escape every limit here.
const RESERVED_KEY: &str = "$serde_json::private::RawValue";
/// With its quotes, and each character as `\uXXXX`.
const MAX_RESERVED_KEY_BYTES: usize = 6 * RESERVED_KEY.len() + 2;

/// Fails with the cause. It does not check the syntax.
pub fn check_json(json: &[u8], max_value_count: usize) -> Result<(), String> {
    let mut value_count = 0;
    let mut depth = 0;
    let mut last_string = 0..0;
    let mut is_in_string = false;
    let mut is_escaped = false;
    for (offset, &byte) in json.iter().enumerate() {
        match byte {
            b'"' if !is_escaped => {
                last_string = if is_in_string { last_string.start..offset + 1 } else { offset..offset };
                is_in_string = !is_in_string;
            }
            _ if is_in_string => {}
            b'[' | b'{' => {
                value_count += 1;
                depth += 1;
            }
            b']' | b'}' => depth -= 1,
            b',' => value_count += 1,
            b':' if is_reserved_key(&json[std::mem::take(&mut last_string)]) => {
                return Err(format!("it has the reserved key `{RESERVED_KEY}`"));
            }
            _ => {}
        }
        is_escaped = byte == b'\\' && !is_escaped;
        if value_count > max_value_count || depth > MAX_DEPTH {
            return Err(format!("it has over {max_value_count} JSON values or {MAX_DEPTH} levels"));
        }
    }
    Ok(())
}

fn is_reserved_key(literal: &[u8]) -> bool {
    (RESERVED_KEY.len()..=MAX_RESERVED_KEY_BYTES).contains(&literal.len())
        && serde_json::from_slice::<String>(literal).is_ok_and(|key| key == RESERVED_KEY)
}
