//! Adds an engine's tokens to a choice. An engine that gives only text has it tokenized again, to count it.

use roundhouse_api::{Error, Event, FinishReason, Scores, Token, TokenLogprobs};

use super::scores::no_logprobs;
use super::{ActiveJob, Choice, Events};

impl Choice {
    pub(super) fn token(
        &mut self,
        active: &mut ActiveJob,
        token: Token,
        events: &mut Events,
    ) -> Result<(), Error> {
        let fits = active.at_least.saturating_add(token.count) <= active.job.room;
        let tokens = self.count(active, token.count, token.count);
        let place = events.len();
        let job = &active.job.generation;
        let tokenizer = self.model.tokenizer();
        let id = if token.count == 1 && tokenizer.is_some() { token.id } else { None };
        let is_special = id.zip(tokenizer).is_some_and(|(id, tokenizer)| tokenizer.is_special(id));
        let bytes = match (id, token.bytes) {
            (Some(id), given) if is_special || job.capabilities.reports_every_id || given.is_none() => {
                self.detokenize(id)
            }
            (_, given) => given.unwrap_or_default(),
        };
        let item = self
            .token_events
            .then(|| self.entry(active, token.id, bytes.clone(), self.decoded, token.scores.clone()));
        if !fits || token.id.is_some_and(|id| job.ending_tokens().any(|end| end == id)) {
            self.send(String::new(), tokens, false, events)?;
            if fits {
                self.finish(active, FinishReason::Stop, false, events)?;
                self.push_token_events(active, Vec::from_iter(item), String::new(), place, events);
            } else {
                self.finish(active, FinishReason::Length, false, events)?;
            }
            return Ok(());
        }

        // A special token adds nothing to the text, unless the parser needs it.
        let is_hidden =
            is_special && !str::from_utf8(&bytes).is_ok_and(|token| self.output_state.reads(token));
        let text = if is_hidden { String::new() } else { self.utf8.push(&bytes) };
        match id {
            Some(id) => self.record(active, &[id], &text),
            None => self.record(active, &self.encode(active, &bytes), &text),
        }
        if let (true, Some(transcript)) = (is_hidden, &mut self.transcript) {
            transcript.hide_last();
        }
        if job.logprobs.is_some() && !bytes.is_empty() {
            let scores = token.scores.ok_or_else(no_logprobs)?;
            self.logprobs.push_back(self.entry(active, token.id, bytes, self.decoded, Some(scores)));
        }
        self.write(active, &text, tokens, events)?;
        self.push_token_events(active, item.into_iter().collect(), text, place, events);
        Ok(())
    }

    pub(super) fn text(
        &mut self,
        active: &mut ActiveJob,
        text: &str,
        mut scores: Vec<(Vec<u8>, Scores)>,
        events: &mut Events,
    ) -> Result<(), Error> {
        let ids = self.encode(active, text.as_bytes());
        // Some engines spell out special tokens.
        if let (&[id], Some(tokenizer)) = (&ids[..], self.model.tokenizer())
            && tokenizer.is_special(id)
        {
            return self.token(active, Token::of_id(id, scores.pop().map(|(_, scores)| scores)), events);
        }
        let at_least = scores.len().max(1);
        let likely = if active.job.exact { ids.len().max(1) } else { self.estimate(active, text) };
        let tokens = self.count(active, at_least, if at_least > 1 { at_least } else { likely });
        self.record(active, &ids, text);
        if active.job.generation.logprobs.is_none() {
            scores.clear();
        }
        let is_aligned = ids.len() == scores.len();
        let mut offset = self.decoded;
        let mut entries = Vec::new();
        for (place, (bytes, scores)) in scores.into_iter().enumerate() {
            // Engines spell a part of a character as U+FFFD.
            let id = is_aligned.then(|| ids[place]);
            let bytes = id.map_or(bytes, |id| self.detokenize(id));
            let length = bytes.utf8_chunks().map(|chunk| chunk.valid().chars().count()).sum::<usize>();
            entries.push(self.entry(active, id, bytes, offset, Some(scores)));
            offset += length;
        }
        let items = match &entries[..] {
            _ if !self.token_events => vec![],
            [] => vec![self.entry(active, ids.last().copied(), text.into(), self.decoded, None)],
            scored => scored.to_vec(),
        };
        self.logprobs.extend(entries);
        // Text that an engine held back may come after its logprobs, but the first cannot come without.
        if active.job.generation.logprobs.is_some() && active.at_least == 1 && self.logprobs.is_empty() {
            return Err(no_logprobs());
        }
        let place = events.len();
        self.write(active, text, tokens, events)?;
        self.push_token_events(active, items, text.into(), place, events);
        Ok(())
    }

    /// Inserts an event for each token after the event at `place`, which counts them. The last carries their
    /// text.
    fn push_token_events(
        &self,
        active: &ActiveJob,
        items: Vec<TokenLogprobs>,
        mut text: String,
        place: usize,
        events: &mut Events,
    ) {
        let mut is_last = self.is_finished() || self.is_stopped() || active.at_least >= active.job.room;
        for token in items.into_iter().rev() {
            let text = std::mem::take(&mut text);
            let is_last = std::mem::take(&mut is_last);
            events.insert(place + 1, Event::Token { choice: self.index, token: token.into(), text, is_last });
        }
    }

    /// The ids of a piece of output, or none if this job's tokens are not counted here.
    fn encode(&self, active: &ActiveJob, piece: &[u8]) -> Vec<u32> {
        match self.model.tokenizer() {
            Some(tokenizer) if active.job.exact => tokenizer.encode_piece(piece),
            _ => Vec::new(),
        }
    }

    fn record(&mut self, active: &ActiveJob, ids: &[u32], text: &str) {
        match &mut self.transcript {
            Some(transcript) if active.job.exact => transcript.push(ids, text, self.utf8.held() == 0),
            unknown => *unknown = None,
        }
    }
}
