//! From a request to the jobs that one backend can run, or to the reason why it cannot.

use roundhouse_api::{Error, ErrorKind, Generation, Prompt, Request, Status};

use crate::Model;
use crate::stops::Characters;

/// One prompt, ready for the engine.
pub(crate) struct Prepared {
    pub(crate) job: Generation,
    pub(crate) echo: Option<Echo>,
}

pub(crate) struct Echo {
    pub(crate) text: String,
    pub(crate) ids: Vec<u32>,
    /// The character that each token starts at.
    pub(crate) offsets: Vec<usize>,
}

impl Model {
    pub(crate) fn prepare(&self, request: &Request, status: Status) -> Result<Vec<Prepared>, Error> {
        self.check_features(request, status)?;
        let vocabulary = status.vocabulary.unwrap_or(self.tokenizer.size());
        check_ids("logit_bias", request.logit_bias.iter().map(|(id, _)| id), vocabulary)?;
        check_ids("stop_token_ids", &request.stop_token_ids, vocabulary)?;

        let end_tokens: Vec<u32> =
            self.end_tokens.iter().copied().filter(|id| (*id as usize) < vocabulary).collect();
        let (ending, banned) = if request.ignore_eos { (vec![], end_tokens) } else { (end_tokens, vec![]) };
        let prepare = |prompt: &Prompt| {
            let (param, context) = (prompt.param(), status.context);
            let (ids, echo) = self.tokenize(prompt, request.echo, context)?;
            check_ids(param, &ids, vocabulary)?;
            if ids.is_empty() {
                return Err(Error::invalid(param, "must yield at least one token"));
            }
            let room =
                context.checked_sub(ids.len()).filter(|room| *room > 0 || request.max_tokens == Some(0));
            let room = room.ok_or_else(|| too_long(param, ids.len(), context))?;
            let job = Generation {
                prompt: ids,
                max_tokens: request.max_tokens.map_or(room, |wanted| wanted.min(room)),
                min_tokens: request.min_tokens,
                sampling: request.sampling.over(self.defaults),
                seed: request.seed.unwrap_or_else(|| fastrand::u64(..)),
                logit_bias: request.logit_bias.clone(),
                stop_tokens: [&request.stop_token_ids[..], &ending].concat(),
                banned_end_tokens: banned.clone(),
                logprobs: request.logprobs,
                prompt_logprobs: request.echo && request.logprobs.is_some(),
                cache_salt: request.caller.cache_salt.clone(),
                forwarded: request.forwarded.clone(),
            };
            Ok(Prepared { job, echo })
        };
        request.prompts.iter().map(prepare).collect()
    }

    fn check_features(&self, request: &Request, status: Status) -> Result<(), Error> {
        let Status { features, max_sequences, .. } = status;
        if let Some(most) = max_sequences.filter(|most| request.n * request.prompts.len() > *most) {
            return Err(Error::unsupported(
                "n",
                format!("this model's engine takes at most {most} choices at once"),
            ));
        }
        if request.min_tokens > 0 && !features.min_tokens {
            return Err(Error::unsupported("min_tokens", "this model's engine cannot enforce it"));
        }
        if request.echo && request.logprobs.is_some() && !features.prompt_logprobs {
            return Err(Error::unsupported(
                "echo",
                "with `logprobs` it needs the prompt's, which this model's engine does not give",
            ));
        }
        let is_partial = |id: &&u32| str::from_utf8(&self.tokenizer.bytes(**id)).is_err();
        match request.stop_token_ids.iter().filter(|_| !features.every_id).find(is_partial) {
            Some(id) => Err(Error::unsupported(
                "stop_token_ids",
                format!("this model's engine does not report {id}, which is part of a character"),
            )),
            None => Ok(()),
        }
    }

    fn tokenize(
        &self,
        prompt: &Prompt,
        echo: bool,
        context: usize,
    ) -> Result<(Vec<u32>, Option<Echo>), Error> {
        let check_size = |text: &str| match self.tokenizer.far_beyond(text, context)? {
            Some(tokens) => Err(too_long(prompt.param(), format!("more than {tokens}"), context)),
            None => Ok(()),
        };
        match prompt {
            Prompt::Tokens(ids) => Ok((ids.clone(), (echo && ids.len() <= context).then(|| self.spell(ids)))),
            Prompt::Text(text) => {
                check_size(text)?;
                let (ids, offsets) = self.tokenizer.encode_raw(text)?;
                let echo = echo.then(|| Echo { text: text.clone(), ids: ids.clone(), offsets });
                Ok((ids, echo))
            }
            Prompt::Chat(conversation) => {
                let missing = || {
                    Error::unsupported("messages", "this model has no chat template; send it a plain prompt")
                };
                let text = self
                    .template
                    .as_ref()
                    .ok_or_else(missing)?
                    .render(conversation, &self.tokenizer.shield)?;
                check_size(&text)?;
                Ok((self.tokenizer.encode_rendered(&text)?, None))
            }
        }
    }

    fn spell(&self, ids: &[u32]) -> Echo {
        let (mut characters, mut text, mut length) = (Characters::default(), String::new(), 0);
        let offsets = ids.iter().map(|id| {
            let (start, piece) = (length, characters.push(&self.tokenizer.bytes(*id)));
            length += piece.chars().count();
            text += &piece;
            start
        });
        Echo { offsets: offsets.collect(), text, ids: ids.to_vec() }
    }
}

fn check_ids<'a>(
    param: &str,
    ids: impl IntoIterator<Item = &'a u32>,
    vocabulary: usize,
) -> Result<(), Error> {
    match ids.into_iter().find(|id| **id as usize >= vocabulary) {
        Some(id) => Err(Error::invalid(
            param,
            format!("has the token id {id}; this model's are from 0 to {}", vocabulary.saturating_sub(1)),
        )),
        None => Ok(()),
    }
}

/// Clients recognise this error by its code, or by the words "maximum context length".
fn too_long(param: &str, tokens: impl std::fmt::Display, context: usize) -> Error {
    let message = format!(
        "This model's maximum context length is {context} tokens, the reply included, but `{param}` has {tokens} tokens"
    );
    Error::new(ErrorKind::ContextLength, message).about(param)
}
