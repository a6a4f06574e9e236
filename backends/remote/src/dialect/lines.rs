//! Splits a reply's body into lines, without copying each.

use futures::TryStreamExt;
use roundhouse_api::Error;

use crate::dialect::client::MAX_MESSAGE_BYTES;
use crate::dialect::refusal::bad_backend;
use crate::transport::Body;

/// The lines of a reply that is still arriving.
pub(crate) struct Lines {
    /// `None` once it has ended.
    body: Option<Body>,
    buffer: Vec<u8>,
    /// Where the next line starts in the buffer, and how far its end has been looked for.
    start: usize,
    searched: usize,
}

impl Lines {
    pub(crate) fn new(body: Body) -> Self {
        Self { body: Some(body), buffer: Vec::new(), start: 0, searched: 0 }
    }

    /// The next of the lines that have arrived whole, without its line ending.
    pub(super) fn buffered(&mut self) -> Option<&[u8]> {
        let Some(distance) = memchr::memchr(b'\n', &self.buffer[self.searched..]) else {
            self.searched = self.buffer.len();
            return None;
        };
        let line = &self.buffer[self.start..self.searched + distance];
        self.searched += distance + 1;
        self.start = self.searched;
        Some(line.strip_suffix(b"\r").unwrap_or(line))
    }

    /// Waits for more of the body, and returns false at its end. Nothing is lost if the future is dropped.
    pub(super) async fn receive(&mut self) -> Result<bool, Error> {
        let Some(body) = &mut self.body else { return Ok(false) };
        self.buffer.drain(..self.start);
        self.searched -= std::mem::take(&mut self.start);
        if self.buffer.len() > MAX_MESSAGE_BYTES {
            return Err(bad_backend("the engine sent an endless line"));
        }
        let broken = |error| bad_backend(format!("the engine's stream broke off: {error}"));
        match body.try_next().await.map_err(broken)? {
            Some(part) if self.buffer.is_empty() => self.buffer = part.into(),
            Some(part) => self.buffer.extend_from_slice(&part),
            None => {
                // The last line needs no line ending.
                self.buffer.extend(self.buffer.last().map(|_| b'\n'));
                self.body = None;
            }
        }
        Ok(true)
    }

    /// Reads to the body's end, so that its connection can be used again, unless it has more to say.
    pub(super) async fn skip_blank_rest(&mut self) {
        loop {
            match self.buffered().map(<[u8]>::is_empty) {
                Some(true) => {}
                None if self.receive().await == Ok(true) => {}
                _ => return,
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::{FutureExt, stream};

    use super::*;

    #[test]
    fn any_split_of_a_body_gives_the_same_lines() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let text: String =
                (0..rng.usize(..20)).map(|_| ["a", "é", "\n", "\r\n"][rng.usize(..4)]).collect();
            let parts =
                Vec::from_iter(text.as_bytes().chunks(rng.usize(1..9)).map(|part| Ok(part.to_vec().into())));
            let mut lines = Lines::new(Box::pin(stream::iter(parts)));
            let mut read = Vec::new();
            while lines.receive().now_or_never().unwrap().unwrap() {
                while let Some(line) = lines.buffered() {
                    read.push(String::from_utf8(line.to_vec()).unwrap());
                }
            }
            assert_eq!(read, Vec::from_iter(text.lines()));
        }
    }
}
