//! A request's prompts, in each form that an engine may want. This is the heavy work, done once.

use std::sync::{Arc, LazyLock};

use roundhouse_api::{Conversation, Error, ErrorKind, Level, Offer, Prompt, Request};
use tokio::sync::Semaphore;

use crate::files::Files;
use crate::stops::Characters;
use crate::{Model, shield};

/// Requests heavier than this take turns to be read. That work cannot be cancelled, and must not
/// occupy every blocking thread while light requests wait.
const HEAVY: usize = 64 << 10;
static HEAVY_TURNS: LazyLock<Semaphore> = LazyLock::new(|| {
    Semaphore::new(std::thread::available_parallelism().map_or(1, |cores| cores.get().div_ceil(2)))
});
/// Bounds the tokenizing where nobody says what the context is.
const LARGEST_CONTEXT: usize = 16 << 20;

/// One prompt. A form is `None` if no engine wanted it, and an error if it would not be right.
#[derive(Default)]
pub(crate) struct Forms {
    pub(crate) tokens: Option<Result<Tokenized, Error>>,
    pub(crate) text: Option<Result<Spelled, Error>>,
    pub(crate) chat: Option<Result<Arc<Conversation>, Error>>,
    pub(crate) echo: Option<Echo>,
}

#[derive(Clone)]
pub(crate) struct Tokenized {
    pub(crate) ids: Arc<[u32]>,
    pub(crate) highest: u32,
}

#[derive(Clone)]
pub(crate) struct Spelled {
    pub(crate) text: Arc<str>,
    /// As the engine will count them; `None` with no tokenizer.
    pub(crate) tokens: Option<usize>,
}

pub(crate) struct Echo {
    pub(crate) text: String,
    pub(crate) ids: Vec<u32>,
    /// The character that each token starts at.
    pub(crate) offsets: Vec<usize>,
}

impl Model {
    /// Makes the forms that engines with these offers want.
    pub(crate) async fn read(
        self: Arc<Self>,
        request: Arc<Request>,
        offers: &[Arc<Offer>],
    ) -> Result<Vec<Forms>, Error> {
        let levels =
            |prompt| Vec::from_iter(offers.iter().filter_map(|offer| self.level(prompt, offer).ok()));
        let levels = Vec::from_iter(request.prompts.iter().map(levels));
        let context = offers.iter().map(|offer| self.context(offer).unwrap_or(LARGEST_CONTEXT)).max();
        let is_heavy = request.prompts.iter().map(Prompt::weight).sum::<usize>() > HEAVY;
        let is_quick = !is_heavy && self.files.is_none();
        let turn = if is_heavy { HEAVY_TURNS.acquire().await.ok() } else { None };
        let read = move || {
            let _turn = turn;
            let forms = |(prompt, levels): (_, Vec<_>)| {
                self.forms(prompt, &levels, request.echo, context.unwrap_or(0))
            };
            request.prompts.iter().zip(levels).map(forms).collect()
        };
        if is_quick {
            return Ok(read());
        }
        let failure = |_| Error::new(ErrorKind::Internal, "preparing the prompt failed");
        tokio::task::spawn_blocking(read).await.map_err(failure)
    }

    fn forms(&self, prompt: &Prompt, levels: &[Level], echo: bool, context: usize) -> Forms {
        let mut forms = Forms::default();
        if let (Prompt::Chat(chat), true) = (prompt, levels.contains(&Level::Chat)) {
            let shield = self
                .tokenizer()
                .map(|tokenizer| &tokenizer.shield)
                .filter(|_| !self.settings.allow_control_tokens);
            let is_unsafe =
                shield.is_some_and(|shield| chat.messages.iter().any(|said| shield.finds(&said.content)));
            forms.chat = Some(if is_unsafe { Err(spells_control()) } else { Ok(Arc::new(chat.clone())) });
        }
        if levels.iter().all(|level| *level == Level::Chat) {
            return forms;
        }
        let Some(files) = &self.files else {
            if let Prompt::Text(text) = prompt {
                let spelled = Spelled { text: text.as_str().into(), tokens: None };
                forms.text = Some(if text.is_empty() { Err(no_tokens("prompt")) } else { Ok(spelled) });
                forms.echo = echo.then(|| Echo { text: text.clone(), ids: vec![], offsets: vec![] });
            }
            return forms;
        };
        let read = tokenize(files, prompt, echo, context).map(|(ids, rendered, echo)| {
            forms.echo = echo;
            (Tokenized { highest: ids.iter().copied().max().unwrap_or(0), ids: ids.into() }, rendered)
        });
        forms.text = levels.contains(&Level::Text).then(|| {
            let (tokenized, rendered) = read.as_ref().map_err(Error::clone)?;
            self.spell(files, prompt, &tokenized.ids, rendered, context)
        });
        forms.tokens = Some(read.map(|(tokenized, _)| tokenized));
        forms
    }

    /// The text that an engine's own tokenizer turns into `ids`.
    fn spell(
        &self,
        files: &Files,
        prompt: &Prompt,
        ids: &[u32],
        rendered: &str,
        context: usize,
    ) -> Result<Spelled, Error> {
        let tokenizer = &files.tokenizer;
        let body = ids.strip_prefix(&tokenizer.opening[..]).unwrap_or(ids);
        let (text, tokens) = match prompt {
            Prompt::Text(text) => (text.clone(), ids.len()),
            Prompt::Tokens(_) if ids.len() > context => return Err(too_long("prompt", ids.len(), context)),
            Prompt::Tokens(_) => {
                let text = spell_ids(files, body).text;
                // SentencePiece puts a space before the first word.
                let trimmed = text.strip_prefix(' ').map(str::to_owned);
                let is_right =
                    |text: &String| tokenizer.encode_raw(text).is_ok_and(|(again, _)| again == ids);
                let wrong = || {
                    Error::unsupported(
                        "prompt",
                        "this model's engine takes text, and no text gives these ids",
                    )
                };
                ([text].into_iter().chain(trimmed).find(is_right).ok_or_else(wrong)?, ids.len())
            }
            Prompt::Chat(_) => {
                let keep = shield::unmark();
                let text: String = rendered.chars().filter(|c| keep(*c)).collect();
                let opening = spell_ids(files, &ids[..ids.len() - body.len()]).text;
                let plain = text.strip_prefix(&opening).unwrap_or(&text).to_owned();
                if text.len() == rendered.len() {
                    (plain, tokenizer.opening.len() + body.len())
                } else {
                    let (theirs, _) = tokenizer.encode_raw(&plain)?;
                    if !theirs.ends_with(body) && !self.settings.allow_control_tokens {
                        return Err(spells_control());
                    }
                    (plain, theirs.len())
                }
            }
        };
        // Engines read an empty text as no prompt at all.
        if text.is_empty() {
            return Err(Error::unsupported(prompt.param(), "this model's engine takes no empty text"));
        }
        Ok(Spelled { text: text.into(), tokens: Some(tokens) })
    }
}

/// A prompt's ids, and for a conversation the template's output.
fn tokenize(
    files: &Files,
    prompt: &Prompt,
    echo: bool,
    context: usize,
) -> Result<(Vec<u32>, String, Option<Echo>), Error> {
    let tokenizer = &files.tokenizer;
    let check_size = |text: &str| match tokenizer.far_beyond(text, context)? {
        Some(tokens) => Err(too_long(prompt.param(), format!("more than {tokens}"), context)),
        None => Ok(()),
    };
    let read = match prompt {
        Prompt::Tokens(ids) => {
            (ids.clone(), String::new(), (echo && ids.len() <= context).then(|| spell_ids(files, ids)))
        }
        Prompt::Text(text) => {
            check_size(text)?;
            let (ids, offsets) = tokenizer.encode_raw(text)?;
            let echo = echo.then(|| Echo { text: text.clone(), ids: ids.clone(), offsets });
            (ids, String::new(), echo)
        }
        Prompt::Chat(conversation) => {
            let missing =
                || Error::unsupported("messages", "this model has no chat template; send it a plain prompt");
            let text =
                files.template.as_ref().ok_or_else(missing)?.render(conversation, &tokenizer.shield)?;
            check_size(&text)?;
            (tokenizer.encode_rendered(&text)?, text, None)
        }
    };
    if read.0.is_empty() { Err(no_tokens(prompt.param())) } else { Ok(read) }
}

pub(crate) fn spell_ids(files: &Files, ids: &[u32]) -> Echo {
    let (mut characters, mut text, mut length) = (Characters::default(), String::new(), 0);
    let offsets = ids.iter().map(|id| {
        let (start, piece) = (length, characters.push(&files.tokenizer.bytes(*id)));
        length += piece.chars().count();
        text += &piece;
        start
    });
    Echo { offsets: offsets.collect(), text, ids: ids.to_vec() }
}

/// A prompt's tokens where nothing here can count them. It errs high for prose and code.
pub(crate) fn estimate(prompt: &Prompt) -> usize {
    const IMAGE: usize = 1000;
    match prompt {
        Prompt::Tokens(ids) => ids.len(),
        Prompt::Text(text) => text.len().div_ceil(3),
        Prompt::Chat(chat) => {
            let framing = chat.messages.iter().map(|said| 8 + IMAGE * said.images.len());
            chat.text_sizes().sum::<usize>().div_ceil(3) + framing.sum::<usize>()
        }
    }
}

fn no_tokens(param: &str) -> Error {
    Error::invalid(param, "must yield at least one token")
}

fn spells_control() -> Error {
    Error::unsupported("messages", "one spells a control token of this model, which its engine would obey")
}

/// Clients recognise this error by its code, or by the words "maximum context length".
pub(crate) fn too_long(param: &str, tokens: impl std::fmt::Display, context: usize) -> Error {
    let message = format!(
        "This model's maximum context length is {context} tokens, the reply included, but `{param}` has {tokens} tokens"
    );
    Error::new(ErrorKind::ContextLength, message).about(param)
}
