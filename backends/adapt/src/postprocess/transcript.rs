//! What a choice has generated so far, as ids that another engine can go on from.

use crate::preprocess::tokenizer::Tokenizer;

/// The token ids of a choice's output, with the prefixes that were written for the model.
#[derive(Clone, Default)]
pub(crate) struct Transcript {
    ids: Vec<u32>,
    /// While the last character is incomplete: how many ids end on a whole one, and the text since them.
    partial: Option<(usize, String)>,
    /// The number of ids before the current segment and its prefix.
    segment: usize,
    /// The places of the special tokens that added nothing to the text, in order.
    hidden: Vec<usize>,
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

    /// Notes that the last id added nothing to the text.
    pub(crate) fn hide_last(&mut self) {
        self.hidden.extend(self.ids.len().checked_sub(1));
    }

    /// Begins a segment with a prefix that the model did not write.
    pub(crate) fn steer(&mut self, ids: &[u32]) {
        self.segment = self.ids.len();
        self.partial = None;
        self.ids.extend(ids);
    }

    pub(crate) fn rewind_segment(&mut self) {
        self.ids.truncate(self.segment);
        self.hidden.retain(|place| *place < self.segment);
    }

    /// Takes back the last `bytes` of the text.
    pub(crate) fn rewind(&mut self, mut bytes: usize, tokenizer: &Tokenizer) {
        while bytes > 0
            && let Some(id) = self.ids.pop()
        {
            if self.hidden.pop_if(|place| *place == self.ids.len()).is_some() {
                continue;
            }
            let text = tokenizer.bytes(id);
            if text.len() > bytes {
                self.ids.extend(tokenizer.encode_piece(&text[..text.len() - bytes]));
            }
            bytes = bytes.saturating_sub(text.len());
        }
    }

    pub(crate) fn ends_inside_a_character(&self) -> bool {
        self.partial.is_some()
    }

    /// Without `partial`, an incomplete last character is left out, to be generated again.
    pub(crate) fn ids(&self, tokenizer: &Tokenizer, partial: bool) -> Vec<u32> {
        match &self.partial {
            Some((whole, text)) if !partial => {
                [&self.ids[..*whole], &tokenizer.encode_piece(text.as_bytes())].concat()
            }
            _ => self.ids.clone(),
        }
    }

    /// How many fewer tokens `ids` has than were generated.
    pub(crate) fn shortfall(&self, ids: &[u32]) -> usize {
        self.ids.len().saturating_sub(ids.len())
    }

    /// Drops an incomplete last character, and returns the number of tokens lost.
    pub(crate) fn drop_partial(&mut self, tokenizer: &Tokenizer) -> usize {
        let ids = self.ids(tokenizer, false);
        let shortfall = self.shortfall(&ids);
        self.ids = ids;
        self.partial = None;
        shortfall
    }
}
