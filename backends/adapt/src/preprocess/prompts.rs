//! Converts a request's prompts into each form that an engine may want: ids, text or a conversation.
//! Rendering and tokenizing are slow, so this is done once for all attempts.

use std::sync::Arc;

use roundhouse_api::work::{self, Effort};
use roundhouse_api::{
    Capabilities, Conversation, Error, ErrorKind, ImageReader, Level, Prompt, PromptImage, Request,
    RequestKind,
};

use crate::Model;
use crate::estimate::Measure;
use crate::format::OutputSyntax;
use crate::preprocess::detokenize::{Detokenized, detokenize};
use crate::preprocess::files::ModelFiles;
use crate::preprocess::{escaper, images};

/// Past either of these, preparing a request is heavy work.
const HEAVY_PROMPT_BYTES: usize = 64 << 10;
const HEAVY_GRAMMAR_BYTES: usize = 1 << 20;
/// A prompt up to this size is rendered and tokenized in less time than another thread would take to wake.
pub(crate) const TINY_PROMPT_BYTES: usize = 4 << 10;
/// Without a tokenizer a prompt's tokens are only estimated, which is done in place up to this size.
pub(crate) const SMALL_PROMPT_BYTES: usize = 256 << 10;
/// Bounds the tokenizing where nobody says what the context is.
pub(crate) const LARGEST_CONTEXT: usize = 16 << 20;

/// One prompt at each level. A form is `None` if no engine wants it, and an error if it cannot be made
/// exactly.
#[derive(Default)]
pub(crate) struct PromptForms {
    pub(crate) tokens: Option<Result<PromptTokens, Error>>,
    /// Those among the tokens.
    pub(crate) images: Arc<[PromptImage]>,
    pub(crate) text: Option<Result<PromptText, Error>>,
    pub(crate) chat: Option<Result<Arc<Conversation>, Error>>,
    /// What the prompt consists of, if its tokens may have to be estimated.
    pub(crate) measure: Option<Box<Measure>>,
    pub(crate) echo: Option<Detokenized>,
    /// The syntax of the reply, if our template has rendered the conversation.
    pub(crate) syntax: Option<OutputSyntax>,
}

/// A prompt as token ids, with the highest of them to check against an engine's vocabulary.
#[derive(Clone)]
pub(crate) struct PromptTokens {
    pub(crate) ids: Arc<[u32]>,
    pub(crate) highest: u32,
}

/// A prompt as text, for an engine that tokenizes it itself.
#[derive(Clone)]
pub(crate) struct PromptText {
    pub(crate) text: Arc<str>,
    /// The number of tokens that the engine will make of the text. `None` if the model has no tokenizer.
    pub(crate) tokens: Option<usize>,
}

/// What holds for all prompts of a request as they are read.
#[derive(Clone, Copy)]
struct ReadContext<'a> {
    request: &'a Request,
    /// The longest context of any engine.
    context: usize,
    image_reader: Option<&'a dyn ImageReader>,
}

/// Runs `read` on a blocking thread, so that it holds up no stream. For prompts of fewer than
/// `in_place_bytes`, it runs in place.
pub(crate) async fn off_thread<T: Send + 'static>(
    request: &Request,
    in_place_bytes: usize,
    read: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    let query = if let RequestKind::Rerank(query) = &request.kind { query.len() } else { 0 };
    let prompt_bytes: usize = request.prompts.iter().map(|prompt| query + prompt.weight()).sum();
    let has_images =
        request.prompts.iter().any(|prompt| matches!(prompt, Prompt::Chat(chat) if chat.has_images()));
    let is_heavy = has_images || request.grammar_bytes()? > HEAVY_GRAMMAR_BYTES;
    if prompt_bytes < in_place_bytes && !is_heavy {
        read()
    } else if prompt_bytes > HEAVY_PROMPT_BYTES || is_heavy {
        work::run(&request.caller.tenant, Effort::Heavy, read).await
    } else {
        work::run(&request.caller.tenant, Effort::Light, read).await
    }
}

impl Model {
    /// Makes the forms that engines with these capabilities want.
    pub(crate) fn read(&self, request: &Request, all_capabilities: &[Arc<Capabilities>]) -> Vec<PromptForms> {
        let context = all_capabilities
            .iter()
            .map(|capabilities| self.context(capabilities).unwrap_or(LARGEST_CONTEXT))
            .max()
            .unwrap_or(0);
        let image_reader =
            all_capabilities.iter().find_map(|capabilities| capabilities.image_reader.as_deref());
        let reading = ReadContext { request, context, image_reader };
        let forms = |prompt: &Prompt| {
            let levels = Vec::from_iter(
                all_capabilities.iter().filter_map(|capabilities| self.level(prompt, capabilities).ok()),
            );
            match request
                .truncate
                .map(|most| self.truncate_to_end(prompt, most.min(context.saturating_sub(1))))
                .transpose()
            {
                Ok(cut) => self.forms(cut.flatten().as_ref().unwrap_or(prompt), &levels, reading),
                Err(error) => PromptForms {
                    tokens: Some(Err(error.clone())),
                    text: Some(Err(error)),
                    ..PromptForms::default()
                },
            }
        };
        // One prompt that no engine can take refuses the request, so those after it stay unread.
        let is_hopeless = |forms: &PromptForms| {
            let is_unfit =
                |read: &Result<PromptTokens, _>| !read.as_ref().is_ok_and(|read| read.ids.len() <= context);
            forms.chat.is_none() && forms.tokens.as_ref().is_some_and(is_unfit)
        };
        let mut all = Vec::with_capacity(request.prompts.len());
        for prompt in &request.prompts {
            if all.last().is_none_or(|last| !is_hopeless(last)) && work::check_cancelled().is_ok() {
                all.push(forms(prompt));
            }
        }
        all.resize_with(request.prompts.len(), PromptForms::default);
        all
    }

    /// The last tokens of a text that has more than `most`.
    fn truncate_to_end(&self, prompt: &Prompt, most: usize) -> Result<Option<Prompt>, Error> {
        let (Prompt::Text(text), Some(tokenizer)) = (prompt, self.tokenizer()) else {
            return Err(Error::unsupported("truncate", "it needs the model to have a `tokenizer`"));
        };
        let mut text = &text[..];
        while let half = &text[text.floor_char_boundary(text.len() / 2)..]
            && tokenizer.far_beyond(half, most)?.is_some()
        {
            text = half;
        }
        let ids = tokenizer.encode_raw(text)?;
        Ok((ids.len() > most).then(|| Prompt::Tokens(ids[ids.len() - most..].into())))
    }

    fn forms(&self, prompt: &Prompt, levels: &[Level], reading: ReadContext) -> PromptForms {
        let context = reading.context;
        let echo = reading.request.echo;
        let mut forms = PromptForms::default();
        if self.files.is_none() || levels.contains(&Level::Chat) {
            forms.measure = Some(Box::new(Measure::of_prompt(prompt)));
        }
        if let (Prompt::Chat(chat), true) = (prompt, levels.contains(&Level::Chat)) {
            let escaper = match self.tokenizer() {
                Some(tokenizer) if !self.settings.allow_control_tokens => Some(&tokenizer.escaper),
                _ => None,
            };
            let unsafe_param = escaper.and_then(|escaper| escaper.find_in_conversation(chat));
            forms.chat = Some(match chat.prefill.is_empty() {
                _ if let Some(param) = unsafe_param => Err(contains_control_token(param)),
                true => Ok(Arc::new(self.relayed(chat))),
                false => Err(Error::unsupported(
                    "messages",
                    "only a model with a `tokenizer` can go on from the assistant's words",
                )),
            });
        }
        if levels.iter().all(|level| *level == Level::Chat) {
            return forms;
        }
        let Some(files) = &self.files else {
            if let Prompt::Text(text) = prompt {
                let prompt_text = PromptText { text: text.as_str().into(), tokens: None };
                forms.text = Some(if text.is_empty() { Err(no_tokens("prompt")) } else { Ok(prompt_text) });
                forms.echo = echo.then(|| Detokenized { text: text.clone(), ids: vec![], offsets: vec![] });
            }
            return forms;
        };
        let read = self.tokenize(files, prompt, reading, &mut forms).map(|(ids, rendered)| {
            (PromptTokens { highest: ids.iter().copied().max().unwrap_or(0), ids: ids.into() }, rendered)
        });
        forms.text = levels.contains(&Level::Text).then(|| {
            let (tokenized, rendered) = read.as_ref().map_err(Error::clone)?;
            self.prompt_text(files, prompt, &tokenized.ids, rendered, context)
        });
        forms.tokens = Some(read.map(|(tokenized, _)| tokenized));
        forms
    }

    /// The text that an engine's own tokenizer turns into `ids`.
    fn prompt_text(
        &self,
        files: &ModelFiles,
        prompt: &Prompt,
        ids: &[u32],
        rendered: &str,
        context: usize,
    ) -> Result<PromptText, Error> {
        let tokenizer = &files.tokenizer;
        let body = ids.strip_prefix(&tokenizer.opening[..]).unwrap_or(ids);
        let (text, tokens) = match prompt {
            Prompt::Text(text) => (text.clone(), ids.len()),
            Prompt::Tokens(_) if ids.len() > context => return Err(too_long("prompt", ids.len(), context)),
            Prompt::Tokens(_) => {
                let text = detokenize(files, body).text;
                // SentencePiece puts a space before the first word.
                let trimmed = text.strip_prefix(' ').map(str::to_owned);
                let is_right = |text: &String| tokenizer.encode_raw(text).is_ok_and(|again| again == ids);
                let wrong = || {
                    Error::unsupported(
                        "prompt",
                        "this model's engine takes text, and no text gives these ids",
                    )
                };
                ([text].into_iter().chain(trimmed).find(is_right).ok_or_else(wrong)?, ids.len())
            }
            Prompt::Chat(chat) => {
                let keep = escaper::unmark();
                let text: String = rendered.chars().filter(|c| keep(*c)).collect();
                let opening = detokenize(files, &ids[..ids.len() - body.len()]).text;
                let plain = text.strip_prefix(&opening).unwrap_or(&text).to_owned();
                if text.len() == rendered.len() {
                    (plain, tokenizer.opening.len() + body.len())
                } else {
                    let theirs = tokenizer.encode_raw(&plain)?;
                    if !theirs.ends_with(body) && !self.settings.allow_control_tokens {
                        let param = tokenizer.escaper.find_in_conversation(chat).unwrap_or("messages");
                        return Err(contains_control_token(param));
                    }
                    (plain, theirs.len())
                }
            }
        };
        // Engines read an empty text as no prompt at all.
        if text.is_empty() {
            return Err(Error::unsupported(prompt.param(), "this model's engine takes no empty text"));
        }
        Ok(PromptText { text: text.into(), tokens: Some(tokens) })
    }

    /// A prompt's ids, and for a conversation the template's output. What else is learnt goes into `forms`.
    fn tokenize(
        &self,
        files: &ModelFiles,
        prompt: &Prompt,
        ReadContext { request, context, image_reader }: ReadContext,
        forms: &mut PromptForms,
    ) -> Result<(Vec<u32>, String), Error> {
        let echo = request.echo;
        let tokenizer = &files.tokenizer;
        let read = match prompt {
            Prompt::Tokens(ids) => {
                forms.echo = (echo && ids.len() <= context).then(|| detokenize(files, ids));
                (ids.clone(), String::new())
            }
            Prompt::Text(text) => {
                check_size(files, prompt.param(), text, context)?;
                let ids = tokenizer.encode_raw(text)?;
                if echo {
                    let offsets = tokenizer.token_starts(text)?;
                    forms.echo = Some(Detokenized { text: text.clone(), ids: ids.clone(), offsets });
                }
                (ids, String::new())
            }
            Prompt::Chat(conversation) => {
                let (text, syntax) = self.render(files, conversation)?;
                work::check_cancelled()?;
                check_size(files, prompt.param(), &text, context)?;
                forms.syntax = Some(syntax);
                let mut ids = tokenizer.encode_conversation(&text, &request.caller.cache_salt)?;
                if let (Some(reader), true) = (image_reader, conversation.has_images()) {
                    let placed;
                    (ids, placed) = images::expand(reader, tokenizer, conversation, &ids, context)?;
                    images::verify(reader, &placed, &request.caller.cache_salt)?;
                    forms.images = placed.into();
                }
                (ids, text)
            }
        };
        if read.0.is_empty() { Err(no_tokens(prompt.param())) } else { Ok(read) }
    }
}

/// Refuses a text that is far too long, before all of it is tokenized.
pub(crate) fn check_size(files: &ModelFiles, param: &str, text: &str, context: usize) -> Result<(), Error> {
    let Some(tokens) = files.tokenizer.far_beyond(text, context)? else { return Ok(()) };
    let error = too_long(param, tokens, context);
    Err(Error { message: error.message.replace(" has ", " has more than "), ..error })
}

fn no_tokens(param: &str) -> Error {
    Error::invalid(param, "must yield at least one token")
}

fn contains_control_token(param: &str) -> Error {
    Error::unsupported(param, "one spells a control token of this model, which its engine would obey")
}

/// Clients recognise this error by its code, or by the words "maximum context length".
pub(crate) fn too_long(param: &str, tokens: usize, context: usize) -> Error {
    let message = format!(
        "This model's maximum context length is {context} tokens, the reply included, but `{param}` has {tokens} tokens"
    );
    Error {
        excess: Some((tokens, context.saturating_sub(1))),
        ..Error::new(ErrorKind::ContextLength, message).about(param)
    }
}
