//! Greedy text hides most sampling defaults, so each server is asked for its own.

use super::Pair;
use crate::output::{Terminal, progress};
use crate::probe::{Probe, SETTINGS, Setting};
use crate::wire::EMBEDDINGS;
use crate::workload::Item;

/// How two servers' sampling defaults differ, and which could not be found out.
#[derive(Default)]
pub(super) struct Defaults {
    pub(super) differences: Vec<Difference>,
    /// The settings whose defaults could not be compared.
    pub(super) untold: Vec<&'static str>,
}

/// A setting whose default is another on each server.
pub(super) struct Difference {
    pub(super) name: &'static str,
    pub(super) evidence: String,
    /// The old server's default, if it is a sampling value that was found exactly.
    pub(super) old_value: Option<f64>,
}

/// What was found of one server's default.
struct Found {
    /// The usual values that act as leaving the setting out does. None does, if the default is an unusual one.
    values: Vec<f64>,
    spelled: String,
}

/// `None` if the server cannot be asked for this default.
async fn find(server: &Probe, setting: &Setting) -> Option<Found> {
    let mut values = Vec::new();
    if server.is_neutral(setting).await.ok()? {
        values.push(setting.neutral);
    }
    for value in setting.usual {
        if server.defaults_to(setting, *value).await.ok()? {
            values.push(*value);
        } else if !values.is_empty() {
            break;
        }
    }
    let spelled = match values[..] {
        [] => format!("not {}", setting.neutral),
        _ => Vec::from_iter(values.iter().map(f64::to_string)).join(" or "),
    };
    Some(Found { values, spelled })
}

async fn find_limit(server: &Probe) -> Option<String> {
    let limit = server.default_limit().await.ok()?;
    Some(limit.map_or("not seen".to_owned(), |limit| limit.to_string()))
}

fn line(name: &str, old: Option<&String>, new: Option<&String>) -> String {
    let [old, new] = [old, new].map(|spelled| spelled.map_or("unknown", String::as_str));
    format!("default    {name}: {old} → {new}")
}

impl Defaults {
    fn differ(&mut self, name: &'static str, old: &str, new: &str, old_value: Option<f64>) {
        let evidence = format!("`{name}` is {old} on the old server, and {new} on the new");
        self.differences.push(Difference { name, evidence, old_value });
    }

    fn compare(&mut self, name: &'static str, old: Option<Found>, new: Option<Found>) {
        let Some((old, new)) = old.zip(new) else { return self.untold.push(name) };
        let old_value = if let [only] = old.values[..] { Some(only) } else { None };
        if old.values != new.values && !old.values.iter().any(|value| new.values.contains(value)) {
            self.differ(name, &old.spelled, &new.spelled, old_value);
        } else if old_value.is_none() || old.values != new.values {
            self.untold.push(name);
        }
    }
}

/// The names of the settings that some request leaves out, since only those can matter.
pub(super) fn left_out(items: &[Item]) -> Vec<&'static str> {
    let generating = || items.iter().filter(|item| item.path != EMBEDDINGS).map(|item| &item.body);
    let matters = |setting: &&Setting| {
        generating().any(|body| {
            body[setting.name].is_null()
                && (setting.is_penalty() || body["temperature"].as_f64() != Some(0.0))
        })
    };
    let mut names = Vec::from_iter(SETTINGS.iter().filter(matters).map(|setting| setting.name));
    if generating().any(|body| body["max_tokens"].is_null() && body["max_completion_tokens"].is_null()) {
        names.push("max_tokens");
    }
    names
}

impl Pair {
    /// The search takes many requests, so it prints each default as it is found.
    pub(super) async fn defaults(&self, names: &[&'static str], terminal: &mut Terminal<'_>) -> Defaults {
        let [old, new] = &self.sides;
        let mut defaults = Defaults::default();
        let bar = progress(names.len());
        for &name in names {
            bar.set_message(format!("searching for the default `{name}`"));
            if let Some(setting) = SETTINGS.iter().find(|setting| setting.name == name) {
                let found = [find(old, setting).await, find(new, setting).await];
                let [a, b] = found.each_ref().map(|found| found.as_ref().map(|found| &found.spelled));
                bar.suspend(|| terminal.say(line(name, a, b)));
                let [a, b] = found;
                defaults.compare(name, a, b);
            } else {
                let a = find_limit(old).await;
                let b = find_limit(new).await;
                bar.suspend(|| terminal.say(line(name, a.as_ref(), b.as_ref())));
                match a.zip(b) {
                    Some((a, b)) if a != b => defaults.differ(name, &a, &b, None),
                    Some(_) => {}
                    None => defaults.untold.push(name),
                }
            }
            bar.inc(1);
        }
        defaults
    }
}
