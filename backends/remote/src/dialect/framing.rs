//! Finds the events among the lines of a reply: server-sent events, lines of JSON, or one JSON body. An event may
//! span several lines, and not every server ends one with a blank line, so it ends where its JSON does.

use roundhouse_api::Error;
use roundhouse_api::surrogates::{REPLACEMENT, lone_surrogates};

use crate::dialect::client::MAX_MESSAGE_BYTES;
use crate::dialect::refusal::{bad_backend, unexpected};

/// Joins lines into events.
#[derive(Default)]
pub(super) struct Framer {
    event: String,
    /// The event's lines have no `data:` before them.
    is_bare: bool,
    /// The brackets that are open in the event.
    depth: usize,
    in_string: bool,
    is_escaped: bool,
}

impl Framer {
    pub(super) fn is_between_events(&self) -> bool {
        self.event.is_empty()
    }

    /// Takes a line, and returns the event that it completes.
    pub(super) fn push(&mut self, line: &str) -> Result<Option<String>, Error> {
        let line = line.trim_start_matches('\u{feff}');
        if self.event.is_empty() {
            self.is_bare = line.starts_with(['{', '[']);
        }
        let piece = match line.split_once(':') {
            _ if self.is_bare => line,
            Some(("data", piece)) => piece.strip_prefix(' ').unwrap_or(piece),
            Some(("" | "event" | "id" | "retry", _)) => return Ok(None),
            None if line == "data" || (line.trim().is_empty() && self.event.is_empty()) => return Ok(None),
            _ => return Err(unexpected()),
        };
        if self.event.len() + piece.len() > MAX_MESSAGE_BYTES {
            return Err(bad_backend("the engine sent an endless event"));
        }
        self.scan(piece);
        self.event += piece;
        if self.depth > 0 {
            return Ok(None);
        }
        let event = std::mem::take(self).event;
        Ok((!event.trim().is_empty()).then_some(event))
    }

    fn scan(&mut self, piece: &str) {
        for byte in piece.bytes() {
            match byte {
                _ if self.is_escaped => self.is_escaped = false,
                b'\\' => self.is_escaped = true,
                b'"' => self.in_string = !self.in_string,
                b'{' | b'[' if !self.in_string => self.depth += 1,
                b'}' | b']' if !self.in_string => self.depth = self.depth.saturating_sub(1),
                _ => {}
            }
        }
    }
}

/// Joins a character that an engine has split between two events, as the halves of a surrogate pair.
#[derive(Default)]
pub(super) struct SurrogateJoiner {
    /// The escape of the first half, which ended a string of an earlier event.
    held: Option<String>,
}

impl SurrogateJoiner {
    /// Returns `event` with whole characters only. A half that is neither held nor joined becomes U+FFFD.
    pub(super) fn mend(&mut self, event: String) -> String {
        if !event.contains(r"\u") {
            return event;
        }
        let mut mended = String::new();
        let mut from = 0;
        for half in lone_surrogates(event.as_bytes()) {
            let escape = &event[half.place.clone()];
            mended += &event[from..half.place.start];
            from = half.place.end;
            if half.is_high && event[from..].starts_with('"') {
                self.held = Some(escape.into());
            } else if !half.is_high
                && mended.ends_with('"')
                && let Some(first) = self.held.take()
            {
                mended += &(first + escape);
            } else {
                mended += REPLACEMENT;
            }
        }
        mended + &event[from..]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn events(reply: &str) -> Result<Vec<String>, Error> {
        let mut framer = Framer::default();
        reply.lines().filter_map(|line| framer.push(line).transpose()).collect()
    }

    #[test]
    fn an_event_ends_where_its_json_does() {
        for reply in [
            "\u{feff}data: {\"a\":\n: ping\ndata\ndata:[\"}\\\"\"]\ndata: }\n\nevent: b\ndata: {}\n\ndata:\n\n",
            "data: {\"a\":[\"}\\\"\"]}\ndata: {}\n",
            "{\"a\":\n\n[\"}\\\"\"]\n}\n{}\n",
        ] {
            assert_eq!(events(reply).unwrap(), [r#"{"a":["}\""]}"#, "{}"], "{reply}");
        }
    }

    #[test]
    fn an_event_that_is_cut_short_or_endless_is_an_error() {
        assert!(events("data: {\"a\":\n\ndata: 1}\n\n").is_err());
        let line = format!("data: [\"{}\",\n", "a".repeat(MAX_MESSAGE_BYTES / 2));
        assert!(events(&line.repeat(2)).unwrap_err().message.contains("endless"));
    }
}
