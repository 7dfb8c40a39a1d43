//! Reads an OpenAI-style stream of server-sent events.

use std::collections::VecDeque;

use reqwest::Response;

pub struct EventReader {
    response: Response,
    /// The start of a line that has not ended yet.
    pending: Vec<u8>,
    ready: VecDeque<Vec<u8>>,
    /// Whether `[DONE]` was read.
    pub is_done: bool,
}

impl EventReader {
    pub fn new(response: Response) -> Self {
        Self { response, pending: Vec::new(), ready: VecDeque::new(), is_done: false }
    }

    /// The next `data` line. `None` after `[DONE]`, or when the body ends without it.
    pub async fn read_data(&mut self) -> reqwest::Result<Option<Vec<u8>>> {
        while self.ready.is_empty() && !self.is_done {
            let Some(bytes) = self.response.chunk().await? else { break };
            let complete_length =
                bytes.iter().rposition(|&byte| byte == b'\n').map_or(0, |end| self.pending.len() + end + 1);
            self.pending.extend(bytes);
            for line in self.pending.drain(..complete_length).as_slice().split(|&byte| byte == b'\n') {
                match line.strip_prefix(b"data:").map(<[u8]>::trim_ascii) {
                    Some(b"[DONE]") => self.is_done = true,
                    Some(b"") | None => {}
                    Some(data) => self.ready.push_back(data.into()),
                }
            }
        }
        Ok(self.ready.pop_front())
    }
}
