//! Greedy text hides most sampling defaults, so each server is asked for its own.

use super::Pair;
use crate::probe::{Probe, SETTINGS, Setting};
use crate::wire::EMBEDDINGS;
use crate::workload::Item;

/// How two servers' sampling defaults differ, and which could not be found out.
#[derive(Default)]
pub(super) struct Defaults {
    pub(super) differences: Vec<String>,
    /// The settings whose defaults could not be compared.
    pub(super) untold: Vec<&'static str>,
}

/// The values that act as leaving `setting` out does: none, if it is not a usual one. None if that cannot be told.
async fn candidates(server: &Probe, setting: &Setting) -> Option<Vec<f64>> {
    if server.is_neutral(setting).await.ok()? {
        return Some(vec![setting.neutral]);
    }
    let mut values = Vec::new();
    for value in setting.usual {
        if server.defaults_to(setting, *value).await.ok()? {
            values.push(*value);
        }
    }
    Some(values)
}

fn spelled(values: &[f64], setting: &Setting) -> String {
    match values {
        [] => format!("not {}", setting.neutral),
        _ => Vec::from_iter(values.iter().map(f64::to_string)).join(" or "),
    }
}

impl Pair {
    /// Only a setting that some request leaves out can matter.
    pub(super) async fn defaults(&self, items: &[Item]) -> Defaults {
        let left_out = |names: &[&str], sampling: bool| {
            let generating = items.iter().filter(|item| item.path != EMBEDDINGS);
            let mut exposed =
                generating.filter(|item| !sampling || item.body["temperature"].as_f64() != Some(0.0));
            exposed.any(|item| names.iter().all(|name| item.body[name].is_null()))
        };
        let [old, new] = &self.sides;
        let mut defaults = Defaults::default();
        for setting in SETTINGS.iter().filter(|setting| left_out(&[setting.name], !setting.is_penalty())) {
            match (candidates(old, setting).await, candidates(new, setting).await) {
                (Some(a), Some(b)) if a.iter().any(|value| b.contains(value)) => {}
                (Some(a), Some(b)) if a != b => {
                    let a = spelled(&a, setting);
                    let b = spelled(&b, setting);
                    defaults
                        .differences
                        .push(format!("`{}` is {a} on the old server, and {b} on the new", setting.name));
                }
                _ => defaults.untold.push(setting.name),
            }
        }
        if left_out(&["max_tokens", "max_completion_tokens"], false) {
            match (old.default_limit().await, new.default_limit().await) {
                (Ok(a), Ok(b)) if a == b => {}
                (Ok(a), Ok(b)) => {
                    let [a, b] =
                        [a, b].map(|limit| limit.map_or("not seen".to_owned(), |limit| limit.to_string()));
                    defaults
                        .differences
                        .push(format!("`max_tokens` is {a} on the old server, and {b} on the new"));
                }
                _ => defaults.untold.push("max_tokens"),
            }
        }
        defaults
    }
}
