//! Turns a generation's bytes into the text that each token releases.

use super::run::End;

#[derive(Default)]
pub struct Text {
    pub stop_words: Vec<String>,
    pub keeps_stop: bool,
    /// Not yet a character.
    pub bytes: Vec<u8>,
    /// May become a stop string.
    pub held: String,
}

impl Text {
    /// Holds everything back while it ends inside a character. Most engines never flush that.
    pub fn decode(&mut self, flush: bool) -> String {
        let tail = self.bytes.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        if !flush && str::from_utf8(tail).is_err_and(|error| error.error_len().is_none()) {
            return String::new();
        }
        String::from_utf8_lossy(&std::mem::take(&mut self.bytes)).into()
    }

    /// Cuts at a stop string, and holds back what may become one.
    pub fn release(&mut self, decoded: String, end: &mut Option<End>) -> String {
        let held = &mut self.held;
        *held += &decoded;
        if let Some((at, word)) =
            self.stop_words.iter().filter_map(|word| Some((held.find(word)?, word))).min()
        {
            *end = Some(End::Word(word.clone()));
            return held[..at + if self.keeps_stop { word.len() } else { 0 }].to_owned();
        }
        let may_stop = |at: &usize| self.stop_words.iter().any(|word| word.starts_with(&held[*at..]));
        let from = held.char_indices().map(|(at, _)| at).find(may_stop).filter(|_| end.is_none());
        held.drain(..from.unwrap_or(held.len())).collect()
    }

    /// TGI holds nothing back, and sees a stop string only where a token ends with it.
    pub fn watch(&mut self, decoded: String, end: &mut Option<End>) -> String {
        self.held += &decoded;
        let word = self.stop_words.iter().find(|word| self.held.ends_with(*word));
        *end = end.take().or(word.cloned().map(End::Word));
        decoded
    }
}
