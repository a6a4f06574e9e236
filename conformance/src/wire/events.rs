//! Server-sent events, from bytes that arrive in any pieces.

use serde_json::Value;
use tokio::time::Instant;

/// One server-sent event, and when it arrived.
pub(crate) struct Event {
    pub(crate) name: String,
    pub(crate) data: String,
    /// Null if `data` is not JSON.
    pub(crate) json: Value,
    pub(crate) at: Instant,
}

#[derive(Default)]
pub(super) struct Parser {
    line: Vec<u8>,
    after_return: bool,
    name: String,
    data: Option<String>,
}

impl Parser {
    pub(super) fn push(&mut self, bytes: &[u8], events: &mut Vec<Event>) {
        let at = Instant::now();
        for &byte in bytes {
            match byte {
                b'\n' if self.after_return => {}
                b'\n' | b'\r' => events.extend(self.end_line(at)),
                _ => self.line.push(byte),
            }
            self.after_return = byte == b'\r';
        }
    }

    fn end_line(&mut self, at: Instant) -> Option<Event> {
        let line = std::mem::take(&mut self.line);
        if line.is_empty() {
            let name = std::mem::take(&mut self.name);
            let data = self.data.take()?;
            return Some(Event { name, json: serde_json::from_str(&data).unwrap_or_default(), data, at });
        }
        let line = String::from_utf8_lossy(&line);
        let (field, value) = line.split_once(':').unwrap_or((&line, ""));
        let value = value.strip_prefix(' ').unwrap_or(value);
        match (field.trim_start_matches('\u{feff}'), &mut self.data) {
            ("event", _) => self.name = value.to_owned(),
            ("data", Some(data)) => data.extend(["\n", value]),
            ("data", None) => self.data = Some(value.to_owned()),
            _ => {}
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn events_do_not_depend_on_line_endings_or_on_how_the_bytes_are_split() {
        let text = "\u{feff}data: 🚂\n\n: comment\n\nevent: a\ndata:1\ndata:  2\nid: 7\n\ndata: unfinished\n";
        for seed in 0..300 {
            let mut random = fastrand::Rng::with_seed(seed);
            let text = text.replace('\n', ["\n", "\r\n", "\r"][seed as usize % 3]);
            let mut parser = Parser::default();
            let mut events = Vec::new();
            let mut rest = text.as_bytes();
            while !rest.is_empty() {
                let piece;
                (piece, rest) = rest.split_at(random.usize(..=rest.len().min(6)));
                parser.push(piece, &mut events);
            }
            let events = Vec::from_iter(events.iter().map(|event| (&*event.name, &*event.data)));
            assert_eq!(events, [("", "🚂"), ("a", "1\n 2")]);
        }
    }
}
