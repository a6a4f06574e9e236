//! Turns token ids back into text. A token may end inside a character, so its bytes cannot be decoded alone.

use crate::preprocess::files::ModelFiles;

/// The text of some token ids, and where each token starts in it.
pub(crate) struct Detokenized {
    pub(crate) text: String,
    pub(crate) ids: Vec<u32>,
    /// The character that each token starts at.
    pub(crate) offsets: Vec<usize>,
}

pub(crate) fn detokenize(files: &ModelFiles, ids: &[u32]) -> Detokenized {
    let mut utf8 = Utf8Decoder::default();
    let mut text = String::new();
    let mut offsets = Vec::with_capacity(ids.len());
    let mut num_characters = 0;
    for id in ids {
        offsets.push(num_characters);
        let piece = utf8.push(files.tokenizer.bytes(*id));
        num_characters += piece.chars().count();
        text += &piece;
    }
    Detokenized { text, ids: ids.to_vec(), offsets }
}

/// Decodes a stream of bytes, holding back the start of a character until the rest arrives. Bytes that are
/// still held at the end are dropped: the token limit cut a character short.
#[derive(Default)]
pub(crate) struct Utf8Decoder {
    held: Vec<u8>,
}

impl Utf8Decoder {
    pub(crate) fn push(&mut self, bytes: &[u8]) -> String {
        if self.held.is_empty()
            && let Ok(text) = str::from_utf8(bytes)
        {
            return text.into();
        }
        self.held.extend_from_slice(bytes);
        let tail = self.held.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let unfinished = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let whole = self.held.len() - if unfinished { tail.len() } else { 0 };
        let text = String::from_utf8_lossy(&self.held[..whole]).into_owned();
        self.held.drain(..whole);
        text
    }

    pub(crate) fn held(&self) -> usize {
        self.held.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_split_of_any_bytes_gives_the_same_characters() {
        let mut rng = fastrand::Rng::with_seed(1);
        let parts: [&[u8]; 6] = [b"a", "é".as_bytes(), "🚂".as_bytes(), b"\xf0\x9f", b"\x80", b"\xff"];
        for _ in 0..3000 {
            let mut bytes: Vec<u8> =
                (0..rng.usize(0..8)).flat_map(|_| parts[rng.usize(..parts.len())]).copied().collect();
            bytes.push(b'.');
            let mut characters = Utf8Decoder::default();
            let text: String = bytes.chunks(rng.usize(1..5)).map(|chunk| characters.push(chunk)).collect();
            assert_eq!(text, String::from_utf8_lossy(&bytes));
        }
    }
}
