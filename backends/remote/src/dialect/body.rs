//! Writes a job as the JSON body of a request. Every setting is either written or refused.

use roundhouse_api::schema::enforceable;
use roundhouse_api::{Conversation, Error, Generation, Grammar, Input, Level, Sampling, ToolChoice};
use serde_json::{Map, Value, json};

use crate::dialect::FieldNames;
use crate::dialect::client::written;
use crate::dialect::ids::write_ids;

/// The settings whose fields an operator may rename, or declare missing.
pub const RENAMABLE: [&str; 20] = [
    "max_tokens",
    "min_tokens",
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
    "seed",
    "logit_bias",
    "stop",
    "reasoning_effort",
    "chat_template_kwargs",
    "parallel_tool_calls",
    "stream_options",
    "name",
    "reasoning_content",
    "reasoning_details",
    "extra_content",
];

/// Writes one job's body with one route's field names.
pub(crate) struct BodyWriter<'a> {
    pub(crate) names: &'a FieldNames,
    pub(crate) job: &'a Generation,
}

/// One value that a job wants sent, under our name for it.
struct Setting {
    name: &'static str,
    value: Value,
    /// The request's parameter that would be lost without it.
    needed_for: Option<&'static str>,
}

impl BodyWriter<'_> {
    fn has(&self, name: &str) -> bool {
        self.names.get(name).is_some()
    }

    /// Whether [`BodyWriter::body`] would succeed.
    pub(crate) fn check(&self) -> Result<(), Error> {
        self.settings().and(self.grammar()).map(drop)
    }

    fn settings(&self) -> Result<Vec<Setting>, Error> {
        let mut settings = self.wanted()?;
        for Setting { name, value, needed_for } in &mut settings {
            let limit = self
                .names
                .route
                .limits
                .iter()
                .find(|(limited, _)| limited == name)
                .map_or(f64::MAX, |limit| limit.1);
            let size = value.as_array().map(|list| list.len() as f64).or(value.as_f64());
            match (self.has(name), *needed_for) {
                (false, Some(param)) => {
                    return Err(Error::unhonoured(param));
                }
                (true, Some(param)) if self.job.capabilities.ignored_settings.contains(name) => {
                    return Err(Error::unsupported(
                        param,
                        "this release of the model's engine would ignore it",
                    ));
                }
                (true, Some(param)) if size > Some(limit) => {
                    return Err(Error::unsupported(
                        param,
                        format!("this model's engine takes at most {limit}"),
                    ));
                }
                _ => {
                    if let Some(list) = value.as_array_mut() {
                        list.truncate(limit as usize);
                    }
                }
            }
        }
        Ok(settings)
    }

    fn grammar(&self) -> Result<Value, Error> {
        let Some(constraint) = &self.job.constraint else { return Ok(Value::Null) };
        let unable = || Error::unsupported(constraint.param, "this model's engine cannot enforce it");
        let mut constraint = constraint.clone();
        if let Grammar::Schema(schema) = &*constraint.grammar {
            constraint.grammar = Grammar::Schema(enforceable(schema)).into();
        }
        (self.names.route.grammar)(&constraint).ok_or_else(unable)
    }

    pub(crate) fn body(&self) -> Result<Vec<u8>, Error> {
        let route = self.names.route;
        let settings = self.settings()?;
        let mut body = Value::Object(Map::with_capacity(settings.len()));
        settings.into_iter().for_each(|Setting { name, value, .. }| self.set(&mut body, name, value));
        add(&mut body, self.grammar()?);
        match &self.job.input {
            // The ids are written below. As a `Value`, each would take 72 bytes.
            Input::Tokens(_) => self.set(&mut body, "prompt", json!([])),
            Input::Text(text) => self.set(&mut body, "prompt", json!(text)),
            Input::Chat(chat) => {
                let messages = chat.messages.iter().map(|message| (route.message)(message, self.names));
                self.set(&mut body, "messages", messages.collect());
                if !chat.tools.is_empty() {
                    self.set(
                        &mut body,
                        "tools",
                        chat.tools.iter().map(|it| tool(it, chat.must_call())).collect(),
                    );
                }
            }
        }
        forward(&self.job.forwarded, &mut body, route.nest);
        (route.finish)(self.job, &mut body);
        if self.names.is_switched_off("stream_options")
            && let Some(fields) = body.as_object_mut()
        {
            fields.shift_remove("stream_options");
        }
        if let Some(host) = self.names.host {
            (host.finish)(&mut body);
        }
        let Input::Tokens(ids) = &self.job.input else { return Ok(written(&body)) };
        let name = self.names.get("prompt").map_or("prompt", |(theirs, _)| theirs);
        if let Some(fields) = body.as_object_mut() {
            fields.shift_remove(name);
        }
        let mut json = written(&body);
        json.pop();
        json.extend(format!(",\"{name}\":").bytes());
        write_ids(ids, &mut json);
        json.push(b'}');
        Ok(json)
    }

    fn set(&self, body: &mut Value, name: &str, value: Value) {
        match self.names.get(name) {
            Some(("", _)) | None => {}
            Some((theirs, true)) => body[self.names.route.nest][theirs] = value,
            Some((theirs, false)) => body[theirs] = value,
        }
    }

    /// Every setting that the job needs, whether or not the engine has a field for it.
    fn wanted(&self) -> Result<Vec<Setting>, Error> {
        let job = self.job;
        let mut all = Vec::with_capacity(16);
        let mut want = |name, value: Value, needed_for| {
            if !value.is_null() {
                all.push(Setting { name, value, needed_for });
            }
        };
        want("model", json!(Some(&job.capabilities.model).filter(|name| !name.is_empty())), None);
        want("adapter", json!(job.adapter), Some("model"));
        // To score a prompt alone, engines draw one token, which the caller drops.
        let max_tokens = job.max_tokens.map(|most| most.clamp(1, i32::MAX as usize));
        want("max_tokens", json!(max_tokens), None);

        // Engines refuse the `top_p` of 0 that leaves one token.
        let greedy = job.sampling.is_greedy();
        let sampling = if greedy {
            Sampling { temperature: 0.0, top_p: 1.0, top_k: 0, min_p: 0.0, ..job.sampling }
        } else {
            job.sampling
        };
        for ((name, value), (_, neutral)) in sampling.values().into_iter().zip(Sampling::default().values()) {
            let number =
                if name == "top_k" { json!(value.min(i32::MAX.into()) as u32) } else { json!(value) };
            let is_implied = self.names.host.is_some_and(|host| host.neutral_defaults.contains(&name));
            if value != neutral || !is_implied {
                want(name, number, (value != neutral).then_some(name));
            }
        }
        want("typical_p", json!(job.typical_p), Some("typical_p"));
        // Engines take a signed seed, and -1 means "random". Both halves count, for those that keep one.
        let seed = job.seed.map(|seed| (seed ^ (seed >> 63)) & i64::MAX as u64);
        want("seed", json!(seed), (!greedy).then_some("seed"));
        if !job.logit_bias.is_empty() {
            let biases = job.logit_bias.iter().map(|(id, bias)| (id.to_string(), json!(bias)));
            want("logit_bias", Map::from_iter(biases).into(), Some("logit_bias"));
        }

        // The caller can find its own stop tokens among ids, but cannot keep them from being drawn.
        let engine_stops = !job.stop_tokens.is_empty() && (job.min_tokens > 0 || !self.names.route.ids);
        let mut min_tokens = job.min_tokens;
        let mut stop_tokens = [&job.end_tokens[..], &job.stop_tokens].concat();
        if job.ignore_eos {
            // Most engines' own `ignore_eos` draws an end token and goes on. A minimum length bans them.
            if engine_stops {
                let reason = "this model's engine cannot combine it with `stop_token_ids`";
                return Err(Error::unsupported("ignore_eos", reason));
            }
            match max_tokens {
                Some(most) if self.has("min_tokens") => min_tokens = most,
                _ => want("ignore_eos", json!(true), Some("ignore_eos")),
            }
            stop_tokens = job.end_tokens.to_vec();
        }
        let min_tokens = min_tokens.min(max_tokens.unwrap_or(i32::MAX as usize));
        want("min_tokens", json!((min_tokens > 0).then_some(min_tokens)), Some("min_tokens"));
        want(
            "stop_token_ids",
            json!((!stop_tokens.is_empty()).then_some(stop_tokens)),
            engine_stops.then_some("stop_token_ids"),
        );
        want("stop", json!((!job.stop_hints.is_empty()).then_some(&job.stop_hints)), None);

        if let Some(alternatives) = job.logprobs {
            want("logprobs", json!(true), Some("logprobs"));
            // With none, some engines leave out the chosen token's too.
            let param = if self.names.route.level == Level::Chat { "top_logprobs" } else { "logprobs" };
            want("top_logprobs", json!(alternatives.max(1)), Some(param));
        }
        want("skip_special_tokens", json!(job.keep_special_tokens.then_some(false)), None);
        want("echo", json!(job.prompt_logprobs.then_some(true)), Some("echo"));
        // A digest is within every engine's rules for a salt, and keeps tenants' names from it.
        let salt = (!job.cache_salt.is_empty() && self.has("cache_salt"))
            .then(|| blake3::hash(job.cache_salt.as_bytes()).to_string());
        want("cache_salt", json!(salt), None);

        if let Input::Chat(chat) = &job.input {
            let Conversation { tools, reasoning_effort, template_variables, .. } = &**chat;
            if !tools.is_empty() {
                // They can be large, so they are copied only when the body is written.
                want("tools", json!([]), Some("tools"));
                let choice = match &chat.tool_choice {
                    ToolChoice::Auto => json!("auto"),
                    ToolChoice::None => json!("none"),
                    ToolChoice::Required => json!("required"),
                    ToolChoice::Named(name) => json!({"type": "function", "function": {"name": name}}),
                };
                want("tool_choice", choice, (chat.tool_choice != ToolChoice::Auto).then_some("tool_choice"));
                // Without it, the caller takes only the first call.
                want("parallel_tool_calls", json!(chat.single_call.then_some(false)), None);
                if tools.iter().any(|tool| tool["function"]["strict"] == true) {
                    want("strict", json!(true), Some("tools"));
                }
            }
            if chat
                .messages
                .iter()
                .flat_map(|message| &message.images)
                .any(|image| !image.url.starts_with("data:"))
            {
                want("image_urls", json!(true), Some("image_url"));
            }
            want("reasoning_effort", json!(reasoning_effort), Some("reasoning_effort"));
            let variables = (!template_variables.is_empty()).then_some(template_variables);
            want("chat_template_kwargs", json!(variables), Some("chat_template_kwargs"));
            // The first field implies the others.
            for (place, (name, value)) in chat.prompt_end.fields().iter().enumerate() {
                want(name, json!(value), (place == 0).then_some(name));
            }
        }
        Ok(all)
    }
}

/// Into `nest`, if it names a field. A forwarded field cannot replace one of ours.
pub(crate) fn forward(fields: &Map<String, Value>, body: &mut Value, nest: &str) {
    for (name, value) in fields {
        let place = if nest.is_empty() { &mut body[name] } else { &mut body[nest][name] };
        if place.is_null() {
            *place = value.clone();
        }
    }
}

/// An engine makes a grammar of a tool that is strict or must be called, and would refuse what none can enforce.
fn tool(tool: &Value, must_call: bool) -> Value {
    let mut tool = tool.clone();
    if (must_call || tool["function"]["strict"] == true)
        && let Some(parameters) = tool.pointer_mut("/function/parameters")
    {
        *parameters = enforceable(parameters);
    }
    tool
}

/// Sets each field of `fields` in `body`. An object that both have gets the fields of both.
pub(crate) fn add(body: &mut Value, fields: Value) {
    if let Value::Object(fields) = fields {
        for (name, value) in fields {
            match &mut body[name] {
                place if place.is_object() && value.is_object() => add(place, value),
                place => *place = value,
            }
        }
    }
}
