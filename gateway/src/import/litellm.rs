//! Reads LiteLLM's YAML, and carries over its routing and its server's settings.

use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::{Map, Value};
use serde_saphyr::DuplicateKeyPolicy;
use toml::Table;

use super::deployments::{self, Shared};
use super::draft::{Draft, set};
use super::section::{Section, count, number, text, texts};
use super::tenant;

const MAX_FILE_BYTES: u64 = 16 << 20;
const MAX_RETRIES: i64 = 100;

/// The file, with those that it names under `include`.
pub(super) fn read(file: &Path) -> Result<Map<String, Value>> {
    let mut config = read_one(file)?;
    let Some(included) = config.get("include").and_then(texts) else { return Ok(config) };
    config.shift_remove("include");
    for name in included {
        for (key, value) in read_one(&file.with_file_name(name))? {
            match (config.get_mut(&key), value) {
                (Some(Value::Array(list)), Value::Array(more)) => list.extend(more),
                (_, value) => drop(config.insert(key, value)),
            }
        }
    }
    Ok(config)
}

fn read_one(file: &Path) -> Result<Map<String, Value>> {
    let mut bytes = Vec::new();
    let read =
        std::fs::File::open(file).and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes));
    read.with_context(|| format!("cannot read {}", file.display()))?;
    ensure!(bytes.len() as u64 <= MAX_FILE_BYTES, "{} is over {MAX_FILE_BYTES} bytes", file.display());
    // As in Python, the last of two equal keys counts. The lines around an error may hold a key.
    let options =
        serde_saphyr::options! { duplicate_keys: DuplicateKeyPolicy::LastWins, with_snippet: false };
    match serde_saphyr::from_reader_with_options(&bytes[..], options) {
        Ok(Value::Object(config)) => Ok(config),
        Ok(_) => bail!("{} is not a LiteLLM config, which is a mapping with a `model_list`", file.display()),
        Err(error) => Err(anyhow!("{} is not valid YAML: {error}", file.display())),
    }
}

pub(super) fn convert(config: Map<String, Value>) -> Result<Draft> {
    let mut draft = Draft::default();
    let mut root = Section::new(String::new(), config);
    let [mut router, mut library, mut general] =
        ["router_settings", "litellm_settings", "general_settings"].map(|name| root.section(name));

    let credential = |mut entry: Section| {
        Some((
            entry.take("credential_name", text)?,
            entry.take("credential_values", |values| values.as_object().cloned())?,
        ))
    };
    let shared = Shared {
        timeout_seconds: router.take("timeout", count).or_else(|| library.take("request_timeout", count)),
        credentials: root.sections("credential_list").into_iter().filter_map(credential).collect(),
    };
    let entries = root.sections("model_list");
    ensure!(!entries.is_empty(), "the file has no `model_list` that is a list of models");
    let deployments =
        Vec::from_iter(entries.into_iter().filter_map(|entry| deployments::read(entry, &shared, &mut draft)));
    for deployment in &deployments {
        let name = &deployment.model_name;
        if draft.model(name).is_none() {
            let group = deployments.iter().filter(|other| other.model_name == *name);
            deployments::add_model(name, group.collect(), &mut draft);
        }
    }
    ensure!(!draft.models.is_empty(), "no model could be carried over\n{}", draft.remarks().trim_end());
    let unpriced = Vec::from_iter(
        draft.models.iter().filter(|(_, model)| !model.contains_key("price")).map(|(name, _)| &**name),
    );
    if !unpriced.is_empty() {
        draft.check(format!(
            "LiteLLM's built-in prices are not imported, so these have no `price`: {}",
            unpriced.join(", ")
        ));
    }

    aliases(router.section("model_group_alias"), &mut draft);
    aliases(library.section("model_alias_map"), &mut draft);
    fallbacks(&mut router, &mut draft);
    fallbacks(&mut library, &mut draft);
    balance_and_retries(&mut router, &mut library, &mut draft);
    server(&mut general, &mut router, &mut draft);
    tenant::add(&deployments, &mut general, &mut library, &mut draft);
    let variables = root.section("environment_variables").keys();
    if !variables.is_empty() {
        draft.not_carried(
            "environment_variables",
            &format!("set {} where Roundhouse runs", variables.join(", ")),
        );
    }
    [router, library, general, root].into_iter().for_each(|section| draft.finish(section));
    Ok(draft)
}

fn list<'a>(model: &'a Table, key: &str) -> impl Iterator<Item = &'a str> + use<'a> {
    model.get(key).and_then(toml::Value::as_array).into_iter().flatten().filter_map(toml::Value::as_str)
}

fn append(model: &mut Table, key: &str, name: &str) {
    let names = Vec::from_iter(list(model, key).chain([name]).map(str::to_owned));
    set(model, key, Some(names));
}

/// The model that has this name or alias.
fn find<'a>(draft: &'a mut Draft, name: &str) -> Option<&'a mut Table> {
    let is_called = |(own, model): &&mut (String, Table)| {
        own == name || list(model, "aliases").any(|alias| alias == name)
    };
    draft.models.iter_mut().find(is_called).map(|(_, model)| model)
}

fn aliases(mut section: Section, draft: &mut Draft) {
    for alias in section.keys() {
        let Some(target) = section.take(&alias, |value| text(value).or_else(|| text(&value["model"]))) else {
            continue;
        };
        let is_free = !alias.is_empty() && find(draft, &alias).is_none();
        match find(draft, &target) {
            Some(model) if is_free => append(model, "aliases", &alias),
            Some(_) => draft.not_carried(&section.path_of(&alias), "a model has that name already"),
            None => draft.not_carried(&section.path_of(&alias), "its model is not among those carried over"),
        }
    }
    draft.finish(section);
}

/// LiteLLM falls back to models, and we to backends.
fn fallbacks(section: &mut Section, draft: &mut Draft) {
    let mut for_all = section.take("default_fallbacks", texts).unwrap_or_default();
    let mut have_their_own = Vec::new();
    for key in ["fallbacks", "context_window_fallbacks"] {
        for mut rule in section.sections(key) {
            for name in rule.keys() {
                let Some(targets) = rule.take(&name, texts) else { continue };
                if name == "*" {
                    for_all.extend(targets);
                    continue;
                }
                add_fallbacks(&name, &targets, &rule.path_of(&name), draft);
                if key == "fallbacks" {
                    have_their_own.push(name);
                } else {
                    draft.check(
                        "context_window_fallbacks are now fallbacks, which also serve when a backend fails"
                            .into(),
                    );
                }
            }
            draft.finish(rule);
        }
    }
    let (known, unknown): (Vec<_>, Vec<_>) =
        for_all.into_iter().partition(|target| find(draft, target).is_some());
    let path = section.path_of("default_fallbacks");
    for target in unknown {
        draft.not_carried(&path, &format!("{target} is not among the models carried over"));
    }
    for name in Vec::from_iter(draft.models.iter().map(|(name, _)| name.clone())) {
        if !have_their_own.contains(&name) {
            add_fallbacks(&name, &known, &path, draft);
        }
    }
}

fn add_fallbacks(name: &str, targets: &[String], path: &str, draft: &mut Draft) {
    for target in targets {
        let backends =
            find(draft, target).map(|model| Vec::from_iter(list(model, "backends").map(str::to_owned)));
        let (Some(model), Some(backends)) = (find(draft, name), backends) else {
            draft.not_carried(
                path,
                &format!("{name} and {target} are not both among the models carried over"),
            );
            continue;
        };
        for backend in backends {
            if !list(model, "backends").chain(list(model, "fallbacks")).any(|used| used == backend) {
                append(model, "fallbacks", &backend);
            }
        }
    }
}

fn balance_and_retries(router: &mut Section, library: &mut Section, draft: &mut Draft) {
    let balance = router.take("routing_strategy", text).map(|strategy| match &*strategy {
        "simple-shuffle" => "round-robin",
        "least-busy" => "least-load",
        other => {
            draft.check(format!("the routing_strategy {other:.40} is now least-load, which is the nearest"));
            "least-load"
        }
    });
    let read = |value: &Value| number(value).filter(|retries| *retries >= 0.0).map(|retries| retries as i64);
    let retries = router.take("num_retries", read).or_else(|| library.take("num_retries", read));
    for (_, model) in &mut draft.models {
        if list(model, "backends").count() > 1 {
            set(model, "balance", balance);
        }
        // Our retries include the attempts at fallbacks.
        let fallbacks = list(model, "fallbacks").count() as i64;
        set(model, "retries", retries.map(|retries| retries.saturating_add(fallbacks).min(MAX_RETRIES)));
    }
}

fn server(general: &mut Section, router: &mut Section, draft: &mut Draft) {
    let top = &mut draft.top;
    // LiteLLM's port, so that clients keep their URL.
    set(top, "listen", Some("127.0.0.1:4000"));
    set(top, "admin_key", general.take("master_key", text));
    let url = |schemes: &'static [&str]| {
        move |value: &Value| text(value).filter(|url| schemes.iter().any(|it| url.starts_with(it)))
    };
    let store = general.take("database_url", url(&["postgres", "${"]));
    set(top, "store", store.clone());
    let limits = router.take("redis_url", url(&["redis", "${"])).or_else(|| {
        let host = router.take("redis_host", text)?;
        let port = router.take("redis_port", text).unwrap_or("6379".into());
        let password = router.take("redis_password", text).map(|password| format!(":{password}@"));
        Some(format!("redis://{}{host}:{port}", password.unwrap_or_default()))
    });
    let has_password = limits.as_ref().is_some_and(|url| url.contains('@'));
    set(top, "limits", limits);
    set(top, "max_body_bytes", general.take("max_request_size_mb", count).map(|megabytes| megabytes << 20));
    let webhook = general.take("alerting", |kinds| match &texts(kinds)?[..] {
        [kind] if kind == "slack" => Some("${SLACK_WEBHOOK_URL}"),
        [kind] if kind == "webhook" => Some("${WEBHOOK_URL}"),
        _ => None,
    });
    set(top, "alerts", webhook.map(|url| Table::from_iter([("webhook".to_owned(), url.into())])));

    draft.check("listen takes only local callers; for others, set it to 0.0.0.0:4000".into());
    if store.is_some() {
        draft.check("the teams, keys and spend in LiteLLM's database are not imported; Roundhouse adds its own tables".into());
    }
    if has_password {
        draft.check("in limits, the special characters of Redis's password must be percent-encoded".into());
    }
}
