//! Does to a text what sentence-transformers does before it tokenizes, so that embeddings and scores match its own.

use std::borrow::Cow;

use anyhow::{Result, bail};
use serde_json::Value;

use crate::preprocess::tokenizer::Tokenizer;

/// What a model's sentence-transformers files ask for. For a model without them, it changes nothing.
pub(crate) struct EncoderInputFormat {
    /// The prompt that `default_prompt_name` names.
    prompt: String,
    /// The prompt's tokens, with the special ones before it.
    pub(crate) prompt_len: usize,
    lowercases: bool,
}

impl EncoderInputFormat {
    /// The values are those of `config_sentence_transformers.json`, `sentence_bert_config.json` and
    /// `tokenizer_config.json`.
    pub(crate) fn new(
        model_settings: &Value,
        module_settings: &Value,
        tokenizer_settings: &Value,
        tokenizer: &Tokenizer,
    ) -> Result<Self> {
        let prompt = match model_settings["default_prompt_name"].as_str() {
            None => "",
            Some(name) => match model_settings["prompts"].get(name) {
                Some(prompt) => prompt.as_str().unwrap_or_default(),
                // Every model has these two, if only empty.
                None if ["query", "document"].contains(&name) => "",
                None => bail!(
                    "config_sentence_transformers.json has the `default_prompt_name` `{name}`, which is not among \
                     its `prompts`"
                ),
            },
        };
        let lowercases =
            module_settings["do_lower_case"] == true && tokenizer_settings["do_lower_case"] != true;
        let mut format = Self { prompt: prompt.into(), prompt_len: 0, lowercases };
        if !prompt.is_empty() {
            let ids = tokenizer.passage(None, &format.cased(prompt))?.ids;
            let has_closing_token = ids.last().is_some_and(|id| tokenizer.is_special(*id));
            format.prompt_len = ids.len() - usize::from(has_closing_token);
        }
        Ok(format)
    }

    /// A text to embed, or the query of a pair.
    pub(crate) fn prompted<'a>(&self, text: &'a str) -> Cow<'a, str> {
        if self.prompt.is_empty() {
            return self.cased(text);
        }
        [self.cased(&self.prompt), self.cased(text)].concat().into()
    }

    /// The document of a pair, which gets no prompt.
    pub(crate) fn cased<'a>(&self, text: &'a str) -> Cow<'a, str> {
        if self.lowercases { text.chars().flat_map(char::to_lowercase).collect() } else { text.into() }
    }
}
