//! Answers questions that need no work from an engine: how a prompt is tokenized, and what a model can do.

use std::borrow::Cow;
use std::sync::Arc;

use roundhouse_api::{
    Capabilities, Error, ErrorKind, ImageReader, Level, Prompt, Request, RequestKind, Task, Tokenized,
};

use crate::Model;
use crate::preprocess::detokenize::Utf8Decoder;
use crate::preprocess::prompts::{check_size, off_thread};
use crate::preprocess::{escaper, images};

/// The most tokens in a prompt that is only counted, unless the model's window is larger.
const MAX_TOKENS: usize = 1 << 18;

/// What a model can do on one engine, for the routes that describe models to clients.
#[derive(Clone, Default)]
pub struct ModelFeatures {
    pub task: Option<Task>,
    pub context: Option<usize>,
    pub max_prompt: Option<usize>,
    pub slots: Option<usize>,
    pub images: bool,
    pub is_adapter: bool,
    /// `None` where only the engine knows.
    pub thinks: Option<bool>,
    /// Whether the template lets a request turn reasoning on and off.
    pub has_thinking_switch: bool,
    /// Whether a request can set `reasoning_effort`.
    pub has_reasoning_effort: bool,
}

impl Model {
    pub fn model_features(&self, capabilities: &Capabilities, prompt: &Prompt) -> ModelFeatures {
        let template = self.files.as_ref().and_then(|files| files.template.as_ref());
        let is_relayed = self.level(prompt, capabilities) == Ok(Level::Chat);
        ModelFeatures {
            task: capabilities.task,
            context: self.context(capabilities),
            max_prompt: self.max_prompt(capabilities),
            slots: capabilities.slots,
            images: capabilities.images,
            is_adapter: self.settings.adapter.is_some(),
            thinks: self.format.as_ref().map(|format| format.compiled.description.reasoning.is_some()),
            has_thinking_switch: template.is_some_and(|template| template.findings.controls.switch.is_some())
                && !(is_relayed && capabilities.lacks_template_kwargs),
            has_reasoning_effort: template
                .map_or(is_relayed, |template| template.findings.controls.effort.is_some())
                && !(is_relayed && capabilities.lacks_reasoning_effort),
        }
    }

    pub fn template(&self) -> Option<&str> {
        Some(&self.files.as_ref()?.template.as_ref()?.source)
    }

    /// Answers [`RequestKind::Tokenize`]. Without a reader of images, those are left out.
    pub async fn inspect(
        self: Arc<Self>,
        request: Arc<Request>,
        image_reader: Option<Arc<dyn ImageReader>>,
    ) -> Result<Tokenized, Error> {
        let asked = request.clone();
        off_thread(&request, 0, move || {
            let missing =
                || Error::unsupported("model", "only a model with a `tokenizer` can show or count tokens");
            let (files, prompt) = self.files.as_ref().zip(asked.prompts.first()).ok_or_else(missing)?;
            let tokenizer = &files.tokenizer;
            let most = MAX_TOKENS.max(files.window.unwrap_or(0));
            let RequestKind::Tokenize { adds_special, shows_text } = asked.kind else {
                return Err(Error::new(ErrorKind::Internal, "the request asks for no tokens"));
            };
            let only_ids = |ids| Tokenized { ids, ..Tokenized::default() };
            let ids = match prompt {
                Prompt::Text(text) => {
                    check_size(files, prompt.param(), text, most)?;
                    return match shows_text {
                        true => tokenizer.spans(text, adds_special),
                        false => tokenizer.encode(text, adds_special).map(only_ids),
                    };
                }
                Prompt::Chat(chat) => {
                    let reader =
                        image_reader.as_deref().filter(|_| chat.has_images() && images::are_inline(chat));
                    let mut shown = Cow::Borrowed(chat);
                    if chat.has_images() && reader.is_none() {
                        shown.to_mut().messages.iter_mut().for_each(|message| message.images.clear());
                    }
                    let (rendered, _) = self.render(files, &shown)?;
                    check_size(files, prompt.param(), &rendered, most)?;
                    let mut ids = tokenizer.encode_rendered(&rendered)?;
                    if let Some(reader) = reader {
                        (ids, _) = images::expand(reader, tokenizer, chat, &ids, most)?;
                    }
                    if !shows_text {
                        return Ok(only_ids(ids));
                    }
                    let keep = escaper::unmark();
                    let text: String = rendered.chars().filter(|c| keep(*c)).collect();
                    let plain = tokenizer.spans(&text, false)?;
                    if plain.ids == ids {
                        return Ok(plain);
                    }
                    ids
                }
                Prompt::Tokens(ids) => ids.clone(),
            };
            if let Some(id) = ids.iter().find(|id| **id as usize >= tokenizer.size()) {
                return Err(Error::invalid(
                    "tokens",
                    format!("has the id {id}; this model's are below {}", tokenizer.size()),
                ));
            }
            let mut utf8 = Utf8Decoder::default();
            let mut text = String::new();
            let mut spans = Vec::with_capacity(ids.len());
            for id in &ids {
                let start = text.len();
                text += &utf8.push(tokenizer.bytes(*id));
                spans.push(start..text.len());
            }
            Ok(Tokenized { text, ids, spans })
        })
        .await
    }
}
