//! What a model tells without an engine's work: a prompt's tokens, and facts about itself.

use std::sync::Arc;

use roundhouse_api::{Ask, Error, Level, Offer, Prompt, Request, Task, Tokenized};

use crate::reading::{check_size, off_thread};
use crate::stops::Characters;
use crate::{Model, shield};

/// Of a prompt that is only to be counted, or the model's window if that is more.
const MAX_TOKENS: usize = 1 << 18;

#[derive(Clone, Default)]
pub struct Facts {
    pub task: Option<Task>,
    pub context: Option<usize>,
    pub max_prompt: Option<usize>,
    pub slots: Option<usize>,
    pub images: bool,
    pub is_adapter: bool,
    /// `None` where only the engine knows.
    pub thinks: Option<bool>,
    /// Whether its template has a switch for that, and a setting of how much.
    pub has_switch: bool,
    pub has_effort: bool,
}

impl Model {
    pub fn facts(&self, offer: &Offer, prompt: &Prompt) -> Facts {
        let template = self.files.as_ref().and_then(|files| files.template.as_ref());
        let is_relayed = self.level(prompt, offer) == Ok(Level::Chat);
        Facts {
            task: offer.task,
            context: self.context(offer),
            max_prompt: self.max_prompt(offer),
            slots: offer.slots,
            images: offer.images,
            is_adapter: self.settings.adapter.is_some(),
            thinks: template.map(|_| self.thought().is_some()),
            has_switch: template.is_some_and(|template| template.knows_switch)
                && !(is_relayed && offer.lacks_variables),
            has_effort: template.map_or(is_relayed, |template| template.knows_effort)
                && !(is_relayed && offer.lacks_effort),
        }
    }

    pub fn template(&self) -> Option<&str> {
        Some(&self.files.as_ref()?.template.as_ref()?.source)
    }

    /// Answers [`Ask::Tokenize`].
    pub async fn inspect(self: Arc<Self>, request: Arc<Request>) -> Result<Tokenized, Error> {
        let asked = request.clone();
        off_thread(&request, false, move || {
            let missing =
                || Error::unsupported("model", "only a model with a `tokenizer` can show or count tokens");
            let (files, prompt) = self.files.as_ref().zip(asked.prompts.first()).ok_or_else(missing)?;
            let (tokenizer, most) = (&files.tokenizer, MAX_TOKENS.max(files.window.unwrap_or(0)));
            let ids = match prompt {
                Prompt::Text(text) => {
                    check_size(files, prompt.param(), text, most)?;
                    return tokenizer.spans(text, asked.ask == Ask::Tokenize { adds_special: true });
                }
                Prompt::Chat(chat) => {
                    let (rendered, _) = self.render(files, chat)?;
                    check_size(files, prompt.param(), &rendered, most)?;
                    let keep = shield::unmark();
                    let text: String = rendered.chars().filter(|c| keep(*c)).collect();
                    let (ids, plain) =
                        (tokenizer.encode_rendered(&rendered)?, tokenizer.spans(&text, false)?);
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
            let (mut characters, mut text) = (Characters::default(), String::new());
            let spans = Vec::from_iter(ids.iter().map(|id| {
                let start = text.len();
                text += &characters.push(&tokenizer.bytes(*id));
                start..text.len()
            }));
            Ok(Tokenized { text, ids, spans })
        })
        .await
    }
}
