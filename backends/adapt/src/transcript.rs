//! What a choice has generated so far, as ids that another engine can go on from.

use crate::tokenizer::Tokenizer;

#[derive(Default)]
pub(crate) struct Transcript {
    ids: Vec<u32>,
    /// While the last character is incomplete: how many ids end on a whole one, and the text since them.
    partial: Option<(usize, String)>,
}

impl Transcript {
    /// `ids` released `text`. `whole` is whether they end with a character.
    pub(crate) fn push(&mut self, ids: &[u32], text: &str, whole: bool) {
        if whole {
            self.partial = None;
        } else {
            self.partial.get_or_insert((self.ids.len(), String::new())).1 += text;
        }
        self.ids.extend(ids);
    }

    pub(crate) fn ends_inside_a_character(&self) -> bool {
        self.partial.is_some()
    }

    /// Without `partial`, an incomplete last character is left out, to be generated again.
    pub(crate) fn ids(&self, tokenizer: &Tokenizer, partial: bool) -> Vec<u32> {
        match self.partial.as_ref().filter(|_| !partial) {
            Some((whole, text)) => [&self.ids[..*whole], &tokenizer.encode_piece(text.as_bytes())].concat(),
            None => self.ids.clone(),
        }
    }

    /// How many fewer ids that is than were generated.
    pub(crate) fn shortfall(&self, ids: &[u32]) -> usize {
        self.ids.len().saturating_sub(ids.len())
    }

    /// Returns the shortfall.
    pub(crate) fn drop_partial(&mut self, tokenizer: &Tokenizer) -> usize {
        let ids = self.ids(tokenizer, false);
        let shortfall = self.shortfall(&ids);
        *self = Self { ids, partial: None };
        shortfall
    }
}
