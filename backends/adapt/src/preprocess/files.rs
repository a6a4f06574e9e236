//! Loads the files beside a model's weights, so that the gateway can tokenize and apply the template itself.

use std::collections::BTreeMap;
use std::io::ErrorKind::NotFound;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use anyhow::{Context, Result};
use roundhouse_api::SamplingOverrides;
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::preprocess::template::{SPECIAL_TOKENS, Template};
use crate::preprocess::tokenizer::Tokenizer;

/// The files that a model is read from. Only the first must exist.
pub const TOKENIZER_FILES: [&str; 6] = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "config.json",
    "generation_config.json",
];

/// The contents of those of [`TOKENIZER_FILES`] that a model has, by file name.
pub(crate) type Texts = BTreeMap<&'static str, String>;

/// A model's tokenizer, chat template, end tokens and defaults.
pub(crate) struct ModelFiles {
    pub(crate) tokenizer: Arc<Tokenizer>,
    pub(crate) template: Option<Template>,
    pub(crate) end_tokens: Vec<u32>,
    /// The context that the model was made for.
    pub(crate) window: Option<usize>,
    /// The sampling values in `generation_config.json`, if there is one.
    pub(crate) defaults: Option<SamplingOverrides>,
}

impl ModelFiles {
    /// `chat_template` is a file that replaces the model's own. This blocks.
    pub(crate) fn load(origin: &Path, mut texts: Texts, chat_template: Option<&Path>) -> Result<Self> {
        let [tokenizer, settings, special, template, config, generation] =
            TOKENIZER_FILES.map(|name| (name, texts.remove(name)));
        let text = tokenizer.1.with_context(|| format!("{} has no tokenizer.json", origin.display()))?;
        let tokenizer = shared_tokenizer(&text)
            .with_context(|| format!("cannot load the tokenizer of {}", origin.display()))?;
        // Null if there is no such file.
        let json = |(name, text): (&str, Option<String>)| {
            serde_json::from_str::<Value>(text.as_deref().unwrap_or("null"))
                .with_context(|| format!("{} is not valid", origin.join(name).display()))
        };
        let settings = json(settings)?;
        let special = json(special)?;
        let config = json(config)?;
        let generation = json(generation)?;

        let special_tokens: Map<String, Value> = SPECIAL_TOKENS
            .into_iter()
            .filter_map(|name| {
                let token = [&settings[name], &special[name]].into_iter().find(|token| !token.is_null())?;
                Some((name.to_owned(), token.get("content").unwrap_or(token).clone()))
            })
            .collect();

        // The three files often disagree, and the model may have been trained to end with any of them.
        let listed = [&config, &generation].map(|file| &file["eos_token_id"]);
        let listed = listed
            .into_iter()
            .flat_map(|ids| ids.as_array().map_or(std::slice::from_ref(ids), Vec::as_slice));
        let named = special_tokens.get("eos_token").and_then(|token| tokenizer.id(token.as_str()?));
        let mut end_tokens: Vec<u32> =
            listed.filter_map(|id| u32::deserialize(id).ok()).chain(named).collect();
        end_tokens.sort_unstable();
        end_tokens.dedup();

        let source = match chat_template {
            Some(path) => Some(read(path)?.with_context(|| format!("{} does not exist", path.display()))?),
            None => template.1.or_else(|| embedded_template(&settings["chat_template"])),
        };
        let template = source.map(|source| Template::compile(&source, special_tokens)).transpose();
        let template = template.with_context(|| {
            format!("the chat template in {} is not valid", chat_template.unwrap_or(origin).display())
        })?;

        let window = [&config, &config["text_config"]].map(|config| &config["max_position_embeddings"]);
        let window = window.into_iter().find_map(|window| usize::deserialize(window).ok());
        let defaults = (!generation.is_null()).then(|| generation_defaults(&generation));
        Ok(Self { tokenizer, template, end_tokens, window, defaults })
    }
}

/// A tokenizer takes up to a second and 200 MB, and each of a model's adapters is a model with the same one.
fn shared_tokenizer(json: &str) -> Result<Arc<Tokenizer>> {
    static LOADED: Mutex<BTreeMap<[u8; 32], Weak<Tokenizer>>> = Mutex::new(BTreeMap::new());
    let mut loaded = LOADED.lock().unwrap_or_else(PoisonError::into_inner);
    let known = loaded.entry(blake3::hash(json.as_bytes()).into()).or_default();
    let tokenizer = known.upgrade().map_or_else(|| Tokenizer::parse(json).map(Arc::new), Ok)?;
    *known = Arc::downgrade(&tokenizer);
    Ok(tokenizer)
}

/// `None` if there is no such file.
fn read(path: &Path) -> Result<Option<String>> {
    match std::fs::read_to_string(path) {
        Ok(text) => Ok(Some(text.trim_start_matches('\u{feff}').to_owned())),
        Err(error) if error.kind() == NotFound => Ok(None),
        Err(error) => Err(error).with_context(|| format!("cannot read {}", path.display())),
    }
}

pub(crate) fn read_folder(folder: &Path) -> Result<Texts> {
    let texts =
        TOKENIZER_FILES.into_iter().map(|name| Ok(read(&folder.join(name))?.map(|text| (name, text))));
    texts.filter_map(Result::transpose).collect()
}

/// A template, or a list of named ones.
fn embedded_template(value: &Value) -> Option<String> {
    let named = |list: &Vec<Value>| {
        list.iter().find(|entry| entry["name"] == "default").map(|entry| entry["template"].clone())
    };
    value.as_array().map_or(Some(value.clone()), named)?.as_str().map(str::to_owned)
}

fn generation_defaults(generation: &Value) -> SamplingOverrides {
    let top_k = u32::deserialize(&generation["top_k"]).ok();
    let mut defaults = SamplingOverrides { top_k, ..SamplingOverrides::default() };
    for (name, value, _) in defaults.numbers() {
        *value = generation[name].as_f64();
    }
    if generation["do_sample"] == false {
        defaults.temperature = Some(0.0);
    }
    defaults
}
