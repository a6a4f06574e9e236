//! A model's folder as another engine reads it, with none of the gateway's code.

use std::num::NonZeroUsize;
use std::path::Path;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use roundhouse_engine::{Engine, Options, Placement};
use serde_json::{Value, json};
use tokenizers::Tokenizer;

use super::Kind::{self, *};
use super::errors::{Answer, Halt, require};
use super::fields::{items, pick};

pub struct Model {
    pub native: Engine,
    pub context: usize,
    pub vocabulary: usize,
    /// The tokenizer's comes first.
    pub ends: Vec<u32>,
    /// The sampling values of `generation_config.json`.
    pub defaults: Value,
    pub template: String,
    /// `bos_token` and `eos_token`.
    pub named: Value,
    tokenizer: Tokenizer,
    byte_level: bool,
}

impl Model {
    pub fn load(kind: Kind, folder: &Path) -> Self {
        let text = |name: &str| std::fs::read_to_string(folder.join(name)).ok();
        let [settings, config, generation] =
            ["tokenizer_config.json", "config.json", "generation_config.json"]
                .map(|name| text(name).map_or(Value::Null, |text| serde_json::from_str(&text).unwrap()));
        let mut tokenizer = Tokenizer::from_file(folder.join("tokenizer.json")).unwrap();
        tokenizer.with_padding(None).with_truncation(None).unwrap();
        let token =
            |name: &str| settings[name].get("content").unwrap_or(&settings[name]).as_str().unwrap_or("");
        // These take `config.json` only as a substitute for `generation_config.json`.
        let hidden = matches!(kind, Vllm | Nim | Triton | Trtllm | Lmdeploy) && !generation.is_null();
        let files = [&config, &generation].into_iter().skip(hidden.into());
        let ends =
            files.flat_map(|file| items(&file["eos_token_id"])).filter_map(|id| Some(id.as_u64()? as u32));
        let ends = tokenizer.token_to_id(token("eos_token")).into_iter().chain(ends);
        let options = Options {
            device: Some(Placement::Cpu),
            threads: NonZeroUsize::new(1),
            kv_cache_tokens: NonZeroUsize::new(8192),
            max_queued: Some(1024),
            ..Options::default()
        };
        let native = Engine::load(folder, options).unwrap();
        Self {
            context: native.limits().context,
            vocabulary: native.limits().vocabulary,
            native,
            ends: ends.collect(),
            defaults: pick(json!({}), &generation, "temperature top_k top_p min_p repetition_penalty"),
            template: text("chat_template.jinja")
                .unwrap_or(settings["chat_template"].as_str().unwrap_or("").into()),
            named: json!({"bos_token": token("bos_token"), "eos_token": token("eos_token")}),
            byte_level: json!(tokenizer.get_decoder()).to_string().contains("ByteLevel"),
            tokenizer,
        }
    }

    /// With `special`, the tokenizer adds its BOS, even where the text starts with one.
    pub fn encode(&self, text: &str, special: bool) -> Vec<u32> {
        self.tokenizer.encode_fast(text, special).unwrap().get_ids().to_vec()
    }

    /// Text gets a BOS, and ids stay as they are.
    pub fn prompt(&self, prompt: &Value) -> Answer<Vec<u32>> {
        match prompt.as_str() {
            Some(text) => Ok(self.encode(text, true)),
            None => serde_json::from_value(prompt.clone())
                .map_err(|_| Halt::Malformed("the prompt must be a string or a list of token ids".into())),
        }
    }

    /// The template's text for the `messages`, `tools` and `chat_template_kwargs` of a request.
    pub fn render(&self, request: &Value) -> Answer<String> {
        let mut messages = items(&request["messages"]).to_vec();
        let well_formed = !messages.is_empty() && messages.iter().all(|message| message["role"].is_string());
        require(well_formed, "messages must be a list of one message or more, each with a role")?;
        require(!self.template.is_empty(), "the model has no chat template")?;
        for message in &mut messages {
            let parts = items(&message["content"]).iter();
            let texts: Vec<_> = parts.filter_map(|part| part.as_str().or(part["text"].as_str())).collect();
            message["content"] = texts.join("\n").into();
        }
        let variables =
            json!({"messages": messages, "tools": request["tools"], "add_generation_prompt": true});
        let mut variables = pick(variables, &self.named, "bos_token eos_token");
        for (name, value) in request["chat_template_kwargs"].as_object().into_iter().flatten() {
            variables[name] = value.clone();
        }
        let mut jinja = minijinja::Environment::new();
        jinja.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build().unwrap());
        jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        jinja.render_str(&self.template, Serde(&variables)).map_err(|error| Halt::Invalid(error.to_string()))
    }

    pub fn chat(&self, request: &Value) -> Answer<Vec<u32>> {
        Ok(self.encode(&self.render(request)?, false))
    }

    pub fn is_special(&self, id: u32) -> bool {
        self.tokenizer.get_added_vocabulary().is_special_token(&self.piece(id))
    }

    fn piece(&self, id: u32) -> String {
        self.tokenizer.id_to_token(id).unwrap_or_default()
    }

    pub fn bytes(&self, id: u32) -> Vec<u8> {
        let piece = self.piece(id);
        if self.tokenizer.get_added_vocabulary().get_vocab().contains_key(&piece) {
            return piece.into();
        }
        if self.byte_level {
            let mut hidden = (0..=255u8).filter(|byte| !matches!(byte, 0x21..=0x7e | 0xa1..=0xac | 0xae..));
            let hidden: [u8; 68] = std::array::from_fn(|_| hidden.next().unwrap());
            return piece
                .chars()
                .map(|c| u8::try_from(c).unwrap_or_else(|_| hidden[c as usize - 256]))
                .collect();
        }
        let byte = piece.strip_prefix("<0x").and_then(|hex| u8::from_str_radix(hex.get(..2)?, 16).ok());
        byte.map_or_else(|| piece.replace('▁', " ").into(), |byte| vec![byte])
    }

    /// Tokens decoded by themselves, with U+FFFD for a part of a character.
    pub fn detokenize(&self, ids: &[u32]) -> String {
        String::from_utf8_lossy(&ids.iter().flat_map(|id| self.bytes(*id)).collect::<Vec<_>>()).into()
    }
}
