//! An engine's tokens, or its text, into a choice's.

use roundhouse_api::{Error, Event, FinishReason, Scores, Token, TokenLogprobs};

use super::scores::no_logprobs;
use super::{Choice, Events, Run};
use crate::course::Course;
use crate::tokenizer::Tokenizer;

/// What a token adds to the text. A special one adds nothing, unless it marks a call or reasoning.
pub(super) fn shown(tokenizer: &Tokenizer, course: &Course, id: u32) -> Option<Vec<u8>> {
    let bytes = tokenizer.bytes(id);
    (!tokenizer.is_special(id) || str::from_utf8(&bytes).is_ok_and(|token| course.reads(token)))
        .then_some(bytes)
}

impl Choice {
    pub(super) fn token(&mut self, run: &mut Run, token: Token, events: &mut Events) -> Result<(), Error> {
        let fits = run.at_least.saturating_add(token.count) <= run.job.room;
        let (tokens, place) = (self.count(run, token.count, token.count), events.len());
        let (job, model) = (&run.job.generation, self.model.clone());
        let tokenizer = model.tokenizer();
        let id = token.id.filter(|_| token.count == 1 && tokenizer.is_some());
        let is_special = id.zip(tokenizer).is_some_and(|(id, tokenizer)| tokenizer.is_special(id));
        let bytes = match (id, token.bytes) {
            (Some(id), given) if is_special || job.offer.every_id || given.is_none() => self.spell(id),
            (_, given) => given.unwrap_or_default(),
        };
        let item = self
            .itemises
            .then(|| self.entry(run, token.id, bytes.clone(), self.decoded, token.scores.clone()));
        if !fits || token.id.is_some_and(|id| job.ending_tokens().any(|end| end == id)) {
            self.send(String::new(), tokens, false, events)?;
            self.finish(run, if fits { FinishReason::Stop } else { FinishReason::Length }, false, events)?;
            self.itemise(run, item.filter(|_| fits).into_iter().collect(), String::new(), place, events);
            return Ok(());
        }

        let is_hidden =
            is_special && id.zip(tokenizer).is_some_and(|(id, it)| shown(it, &self.course, id).is_none());
        let text = if is_hidden { String::new() } else { self.characters.push(&bytes) };
        match id {
            Some(id) => self.record(run, &[id], &text),
            None => self.record(run, &self.encode(run, &bytes), &text),
        }
        if job.logprobs.is_some() && !bytes.is_empty() {
            let scores = token.scores.ok_or_else(no_logprobs)?;
            self.logprobs.push_back(self.entry(run, token.id, bytes, self.decoded, Some(scores)));
        }
        self.write(run, &text, tokens, events)?;
        self.itemise(run, item.into_iter().collect(), text, place, events);
        Ok(())
    }

    pub(super) fn text(
        &mut self,
        run: &mut Run,
        text: &str,
        mut scores: Vec<(Vec<u8>, Scores)>,
        events: &mut Events,
    ) -> Result<(), Error> {
        let ids = self.encode(run, text.as_bytes());
        // Some engines spell out special tokens.
        if let (&[id], Some(tokenizer)) = (&ids[..], self.model.tokenizer())
            && tokenizer.is_special(id)
        {
            return self.token(run, Token::of_id(id, scores.pop().map(|(_, scores)| scores)), events);
        }
        let at_least = scores.len().max(1);
        let tokens = self.count(run, at_least, if at_least > 1 { at_least } else { ids.len().max(1) });
        self.record(run, &ids, text);
        let (mut offset, mut entries, is_aligned) = (self.decoded, Vec::new(), ids.len() == scores.len());
        for (place, (bytes, scores)) in
            scores.into_iter().enumerate().filter(|_| run.job.generation.logprobs.is_some())
        {
            // Engines spell a part of a character as U+FFFD.
            let id = is_aligned.then(|| ids[place]);
            let bytes = id.map_or(bytes, |id| self.spell(id));
            let length = bytes.utf8_chunks().map(|chunk| chunk.valid().chars().count()).sum::<usize>();
            entries.push(self.entry(run, id, bytes, offset, Some(scores)));
            offset += length;
        }
        let items = match &entries[..] {
            _ if !self.itemises => vec![],
            [] => vec![self.entry(run, ids.last().copied(), text.into(), self.decoded, None)],
            scored => scored.to_vec(),
        };
        self.logprobs.extend(entries);
        // Text that an engine held back may come after its logprobs, but the first cannot come without.
        if run.job.generation.logprobs.is_some() && run.at_least == 1 && self.logprobs.is_empty() {
            return Err(no_logprobs());
        }
        let place = events.len();
        self.write(run, text, tokens, events)?;
        self.itemise(run, items, text.into(), place, events);
        Ok(())
    }

    /// Puts an event for each token after the one at `place`, which counts them. The last has their text.
    fn itemise(
        &self,
        run: &Run,
        items: Vec<TokenLogprobs>,
        mut text: String,
        place: usize,
        events: &mut Events,
    ) {
        let mut is_last = self.is_finished() || self.is_stopped() || run.at_least >= run.job.room;
        for token in items.into_iter().rev() {
            let (text, is_last) = (std::mem::take(&mut text), std::mem::take(&mut is_last));
            events.insert(place + 1, Event::Token { choice: self.index, token: token.into(), text, is_last });
        }
    }

    fn encode(&self, run: &Run, piece: &[u8]) -> Vec<u32> {
        let tokenizer = self.model.tokenizer().filter(|_| run.job.exact);
        tokenizer.map(|tokenizer| tokenizer.encode_piece(piece)).unwrap_or_default()
    }

    fn record(&mut self, run: &Run, ids: &[u32], text: &str) {
        match &mut self.transcript {
            Some(transcript) if run.job.exact => transcript.push(ids, text, self.characters.held() == 0),
            unknown => *unknown = None,
        }
    }
}
