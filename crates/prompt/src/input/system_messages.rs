//! Moves system messages to where a template renders them. Some templates silently drop all but the first or the
//! last, Mistral's drop it unless the chat ends with a user message, and some refuse the role.

use serde_json::Value;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SystemPlacement {
    AsGiven,
    /// Those that open the chat become one. Each later one starts the next user message.
    Merged,
    /// Likewise, but those that open the chat start the last user message, as in Mistral's templates.
    InUserMessages,
}

fn is_system(message: &Value) -> bool {
    message["role"] == "system"
}

fn get_content(message: &Value) -> &str {
    message["content"].as_str().unwrap_or_default()
}

fn join_contents(first: &Value, second: &Value) -> Value {
    format!("{}\n\n{}", get_content(first), get_content(second)).into()
}

/// Appends `marker` to each system message that has text, and returns how many that is.
pub fn mark_system_messages(messages: &mut [Value], marker: &str) -> usize {
    let has_text = |message: &&mut Value| is_system(message) && !get_content(message).trim().is_empty();
    let mark = |message: &mut Value| message["content"] = format!("{}{marker}", get_content(message)).into();
    messages.iter_mut().filter(has_text).map(mark).count()
}

impl SystemPlacement {
    /// From the least change to the most.
    pub const ALL: [Self; 3] = [Self::AsGiven, Self::Merged, Self::InUserMessages];

    pub fn apply(self, mut messages: Vec<Value>) -> Vec<Value> {
        let last_user = messages.iter().rposition(|message| message["role"] == "user");
        let Some(last_user) = last_user.filter(|_| self != Self::AsGiven) else { return messages };
        let opening_count = messages.iter().take_while(|message| is_system(message)).count();
        let kept_count = usize::from(self == Self::Merged && opening_count > 0);
        // Those after the last user message end it, in order.
        for index in last_user + 1..messages.len() {
            if is_system(&messages[index]) {
                messages[last_user]["content"] = join_contents(&messages[last_user], &messages[index]);
            }
        }
        let mut next_user = last_user;
        for index in (kept_count..last_user).rev() {
            if messages[index]["role"] == "user" {
                next_user = index;
            } else if index < opening_count && self == Self::Merged {
                messages[index - 1]["content"] = join_contents(&messages[index - 1], &messages[index]);
            } else if is_system(&messages[index]) {
                let target = if index < opening_count { last_user } else { next_user };
                messages[target]["content"] = join_contents(&messages[index], &messages[target]);
            }
        }
        let is_kept = |(index, message): &(usize, Value)| *index < kept_count || !is_system(message);
        messages.into_iter().enumerate().filter(is_kept).map(|(_, message)| message).collect()
    }
}
