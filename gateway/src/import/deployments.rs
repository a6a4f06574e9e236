//! LiteLLM's `model_list`. Each entry becomes a backend, and the entries of one `model_name` a model.

use std::collections::HashMap;

use serde_json::{Map, Value};
use toml::Table;

use super::draft::{Draft, set};
use super::providers::{self, Provider};
use super::section::{Section, count, number, text};

/// Each with the least and the most that a model's `defaults` take.
const SAMPLING: [(&str, f64, f64); 4] = [
    ("temperature", 0.0, 2.0),
    ("top_p", 0.001, 1.0),
    ("presence_penalty", -2.0, 2.0),
    ("frequency_penalty", -2.0, 2.0),
];
const SERVED_MODES: [&str; 5] = ["chat", "completion", "embedding", "rerank", "responses"];

/// What all entries have, unless they say otherwise.
pub(super) struct Shared {
    pub(super) timeout_seconds: Option<i64>,
    /// The fields of each entry of `credential_list`.
    pub(super) credentials: HashMap<String, Map<String, Value>>,
}

/// One entry of the list.
pub(super) struct Deployment {
    pub(super) model_name: String,
    backend: Table,
    weight: Option<i64>,
    pub(super) rpm: Option<i64>,
    pub(super) tpm: Option<i64>,
    /// Entries of a higher order are used only when those of a lower one fail.
    order: i64,
    defaults: Table,
}

/// `None` for an entry that cannot be served, which is then among the remarks.
pub(super) fn read(mut entry: Section, shared: &Shared, draft: &mut Draft) -> Option<Deployment> {
    let model_name = entry.take("model_name", text).unwrap_or_default();
    let mut params = entry.section("litellm_params");
    let mut info = entry.section("model_info");
    if let Some(values) =
        params.take("litellm_credential_name", |name| shared.credentials.get(name.as_str()?))
    {
        params.fill_from(values);
    }
    let mode = info.take("mode", text);
    let backend = match mode.as_deref() {
        _ if model_name.is_empty() => Err("it has no `model_name`".into()),
        _ if model_name.contains(['*', '$']) => {
            Err("a model's name takes no wildcard and no variable".into())
        }
        Some(mode) if !SERVED_MODES.contains(&mode) => Err(format!("the mode {mode:.40} is not served")),
        _ => connection(&mut params, draft),
    };
    let mut backend = match backend {
        Ok(backend) => backend,
        Err(reason) => {
            draft.not_carried(&format!("{} ({model_name:.100})", entry.path()), &reason);
            return None;
        }
    };
    set(&mut backend, "max_concurrent", params.take("max_parallel_requests", count));
    set(&mut backend, "timeout_seconds", params.take("timeout", count).or(shared.timeout_seconds));
    set(&mut backend, "first_token_timeout_seconds", params.take("stream_timeout", count));
    let has_no_output = matches!(mode.as_deref(), Some("embedding" | "rerank"));
    set(&mut backend, "price", price(&mut params, has_no_output).or_else(|| price(&mut info, has_no_output)));
    let mut defaults = Table::new();
    for (name, least, most) in SAMPLING {
        set(
            &mut defaults,
            name,
            params.take(name, |value| number(value).filter(|it| (least..=most).contains(it))),
        );
    }
    let [rpm, tpm] = ["rpm", "tpm"].map(|name| params.take(name, count).or_else(|| entry.take(name, count)));
    let deployment = Deployment {
        weight: params.take("weight", count),
        order: params.take("order", count).unwrap_or(1),
        model_name,
        backend,
        rpm,
        tpm,
        defaults,
    };
    [entry, params, info].into_iter().for_each(|section| draft.finish(section));
    Some(deployment)
}

/// The keys of a backend that say where its engine is, and how it is called.
fn connection(params: &mut Section, draft: &mut Draft) -> Result<Table, String> {
    let model = params.take("model", text).ok_or("it has no `litellm_params.model`")?;
    let (provider, name) = providers::split(&model, params.take("custom_llm_provider", text).as_deref())?;
    if name.contains('*') || name.is_empty() {
        return Err("its `model` must name one model".into());
    }
    let base = params.take("api_base", text).or_else(|| params.take("base_url", text));
    let url = base.as_deref().or(provider.url).ok_or("it has no `api_base`")?.trim_end_matches('/');
    if !["http://", "https://", "${"].iter().any(|start| url.starts_with(start)) {
        return Err("its `api_base` is not an http:// or https:// URL".into());
    }
    let is_azure = provider.prefix == "azure";
    let (url, api_prefix) = if is_azure {
        let root = url.split_once("/openai/").map_or(url, |(root, _)| root);
        (root.trim_end_matches("/openai"), Some("/openai/v1"))
    } else {
        (url, (base.is_some() && lacks_version(provider, url)).then_some("/"))
    };
    let mut backend = Table::new();
    set(&mut backend, "driver", Some(provider.driver));
    set(&mut backend, "url", Some(url));
    set(&mut backend, "api_prefix", api_prefix);
    // TGI serves one model, under a name of its own.
    set(&mut backend, "model", (provider.driver != "tgi").then_some(name));

    // The provider's own key is not to be sent to another host.
    let usual_key =
        provider.key_variable.filter(|_| base.is_none() || is_azure).map(|name| format!("${{{name}}}"));
    let key = params.take("api_key", text).or(usual_key);
    let read_headers = |headers: &Value| {
        headers
            .as_object()?
            .iter()
            .map(|(name, value)| Some((name.clone(), text(value)?.into())))
            .collect::<Option<Table>>()
    };
    let mut headers: Table = ["headers", "extra_headers"]
        .iter()
        .filter_map(|name| params.take(name, read_headers))
        .flatten()
        .collect();
    set(&mut headers, "openai-organization", params.take("organization", text));
    if is_azure {
        set(&mut headers, "api-key", key);
        params.take("api_version", text);
        draft.check(
            "Azure's deployments are called through its /openai/v1 API, which takes no api_version".into(),
        );
    } else {
        set(&mut backend, "api_key", key);
    }
    set(&mut backend, "headers", (!headers.is_empty()).then_some(headers));
    Ok(backend)
}

/// LiteLLM puts `/chat/completions` straight after an `api_base`, where we would put `/v1` first.
fn lacks_version(provider: &Provider, url: &str) -> bool {
    let adds_version_itself = ["anthropic", "gemini", "mistral"].contains(&provider.prefix);
    provider.driver == "openai" && !adds_version_itself && !url.ends_with("/v1") && !url.ends_with('}')
}

/// LiteLLM's prices are for one token, and ours for a million.
fn price(section: &mut Section, has_no_output: bool) -> Option<Table> {
    let per_million = |value: &Value| {
        number(value).map(|cost| (cost * 1e15).round() / 1e9).filter(|it| (0.0..=1e9).contains(it))
    };
    let has = |name: &str| section.keys().iter().any(|key| key == name);
    if !has("output_cost_per_token") && !has_no_output {
        return None;
    }
    let input = section.take("input_cost_per_token", per_million)?;
    let mut price = Table::new();
    set(&mut price, "input", Some(input));
    let cached = section
        .take("cache_read_input_token_cost", |value| per_million(value).filter(|cached| *cached <= input));
    set(&mut price, "cached_input", cached);
    set(&mut price, "output", Some(section.take("output_cost_per_token", per_million).unwrap_or(0.0)));
    Some(price)
}

/// Adds the model `name`, and a backend for each of its deployments. There is at least one.
pub(super) fn add_model(name: &str, mut group: Vec<&Deployment>, draft: &mut Draft) {
    group.sort_by_key(|deployment| deployment.order);
    let mut names = Vec::new();
    for deployment in &group {
        let numbered = (1..).map(|number| format!("{name}-{number}"));
        let mut choices = (group.len() == 1).then(|| name.to_owned()).into_iter().chain(numbered);
        let free = choices
            .find(|choice| draft.backends.iter().all(|(taken, _)| taken != choice))
            .unwrap_or_default();
        draft.backends.push((free.clone(), deployment.backend.clone()));
        names.push(free);
    }
    let first = group[0];
    let sharing = group.iter().take_while(|deployment| deployment.order == first.order).count();
    let mut model = Table::new();
    set(&mut model, "backends", Some(names[..sharing].to_vec()));
    set(&mut model, "fallbacks", (sharing < names.len()).then(|| names[sharing..].to_vec()));
    if let Some(weights) = weights(&group[..sharing]) {
        let weights = names.iter().cloned().zip(weights.into_iter().map(Into::into));
        set(&mut model, "weights", Some(Table::from_iter(weights)));
    }
    let differs = |key: &str| group.iter().any(|other| other.backend.get(key) != first.backend.get(key));
    // One model cannot go on with another's reply.
    set(&mut model, "continuations", differs("model").then_some(0));
    set(&mut model, "price", group.iter().find_map(|deployment| deployment.backend.get("price").cloned()));
    if differs("price") {
        draft
            .check(format!("the deployments of {name} differ in price; tenants are charged the first one's"));
    }
    set(&mut model, "defaults", (!first.defaults.is_empty()).then(|| first.defaults.clone()));
    if group.iter().any(|other| other.defaults != first.defaults) {
        draft.check(format!(
            "the deployments of {name} differ in their sampling values; all get the first one's"
        ));
    }
    draft.models.push((name.into(), model));
}

/// As LiteLLM shares the load: by `weight`, or else by `rpm`, or else by `tpm`. `None` if the shares are equal.
fn weights(group: &[&Deployment]) -> Option<Vec<i64>> {
    let all =
        |read: fn(&Deployment) -> Option<i64>| group.iter().map(|one| read(one)).collect::<Option<Vec<_>>>();
    let weights = if group.iter().any(|deployment| deployment.weight.is_some()) {
        all(|deployment| deployment.weight.or(Some(1)))?
    } else {
        all(|deployment| deployment.rpm).or_else(|| all(|deployment| deployment.tpm))?
    };
    weights.iter().any(|weight| *weight != weights[0]).then_some(weights)
}
