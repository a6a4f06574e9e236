//! What a decoder learns beside the request: fields that nobody reads, and wishes that a model may not grant.

use roundhouse_api::{Error, Prompt, Request};
use serde_json::Value;

use super::Family;
use super::fields::{Field, Fields, Unknown};
use crate::config::{Config, ImageHost, TgiLimits, UnknownFields};
use crate::routing::Route;
use crate::server::header_text;

/// Keeps the header of ignored fields within what proxies pass on.
const MAX_IGNORED_BYTES: usize = 2048;
const EFFORTS: [&str; 7] = ["none", "minimal", "low", "medium", "high", "xhigh", "max"];

pub struct Settings {
    unknown_fields: UnknownFields,
    pub(super) image_hosts: Vec<ImageHost>,
    pub(super) tgi: TgiLimits,
}

impl Settings {
    pub fn new(config: &Config) -> Self {
        let unknown_fields = config.unknown_fields.unwrap_or(UnknownFields::Ignore);
        Self { unknown_fields, image_hosts: config.image_hosts.clone(), tgi: config.tgi }
    }
}

/// Agents send these whatever the model, so one that cannot be honoured is only named.
pub(super) enum Wish {
    Effort(&'static str),
    Thinking(bool),
}

pub(super) struct Reading<'a> {
    pub(super) settings: &'a Settings,
    pub(super) family: Family,
    pub(super) unknown: Vec<Unknown>,
    /// The paths of fields that are known, and have no effect here.
    hints: Vec<String>,
    /// Each with its field's path, unless it is the API's default.
    wishes: Vec<(Option<String>, Wish)>,
}

impl<'a> Reading<'a> {
    pub(super) fn new(settings: &'a Settings, family: Family) -> Self {
        Self { settings, family, unknown: vec![], hints: vec![], wishes: vec![] }
    }

    pub(super) fn ignore(&mut self, path: String) {
        self.hints.push(path);
    }

    /// Takes each of `names`, and notes those that ask for anything.
    pub(super) fn hints(&mut self, fields: &mut Fields, names: &[&'static str]) {
        let asks = |field: &Field| field.value != false && field.value != Value::Array(vec![]);
        self.hints
            .extend(names.iter().filter_map(|name| fields.take(name)).filter(asks).map(|field| field.path));
    }

    /// Notes all the rest, for an object in which no name is an error.
    pub(super) fn rest_are_hints(&mut self, fields: Fields) {
        let mut rest = Vec::new();
        fields.finish(&mut rest);
        self.hints.extend(rest.into_iter().map(|unknown| unknown.field.path));
    }

    pub(super) fn wish(&mut self, path: Option<String>, wish: Wish) {
        self.wishes.push((path, wish));
    }

    pub(super) fn wish_for_effort(&mut self, field: Field) -> Result<(), Error> {
        self.wishes.push((Some(field.path.clone()), Wish::Effort(effort(field)?)));
        Ok(())
    }

    /// Now that the model is known: forwards what its operator has listed, and grants what it can.
    pub(super) fn apply(&mut self, route: &Route, request: &mut Request) -> Result<(), Error> {
        let forwarded =
            self.unknown.extract_if(.., |unknown| route.forward_fields.contains(&unknown.field.path));
        request.forwarded = forwarded.map(|Unknown { field, .. }| (field.path, field.value)).collect();
        if self.settings.unknown_fields == UnknownFields::Refuse
            && let Some(Unknown { field, nearest }) = std::mem::take(&mut self.unknown).first()
        {
            let advice = nearest.map(|nearest| format!("; did you mean `{nearest}`?")).unwrap_or_default();
            return Err(Error::invalid(
                &format!("{:.200}", field.path),
                format!("is not a known parameter{advice}"),
            ));
        }

        let ([prompt], false) = (&mut request.prompts[..], self.wishes.is_empty()) else { return Ok(()) };
        let (model_features, Prompt::Chat(chat)) = (route.model_features_for(prompt), prompt) else {
            return Ok(());
        };
        for (path, wish) in std::mem::take(&mut self.wishes) {
            let thinks = !matches!(wish, Wish::Effort("none") | Wish::Thinking(false));
            if model_features.has_thinking_switch {
                chat.template_variables.entry("enable_thinking").or_insert(thinks.into());
            }
            match wish {
                Wish::Effort(effort) if model_features.has_reasoning_effort => {
                    chat.reasoning_effort = Some(effort.into())
                }
                Wish::Effort(_) if thinks => self.hints.extend(path),
                _ if model_features.has_thinking_switch || model_features.thinks == Some(thinks) => {}
                _ => self.hints.extend(path),
            }
        }
        Ok(())
    }

    /// Each name once, without list positions: `num_ctx, messages[].type`.
    pub(super) fn ignored_header(self) -> Option<String> {
        let (mut names, mut bytes) = (Vec::new(), 0);
        for path in self.unknown.into_iter().map(|unknown| unknown.field.path).chain(self.hints) {
            let mut in_brackets = false;
            let name = path.chars().take(128).filter(|c| {
                in_brackets = *c == '[' || (in_brackets && c.is_ascii_digit());
                !(in_brackets && c.is_ascii_digit())
            });
            let name = header_text(&name.collect::<String>());
            if !names.contains(&name) {
                bytes += name.len() + 2;
                if bytes > MAX_IGNORED_BYTES {
                    names.push("...".into());
                    break;
                }
                names.push(name);
            }
        }
        (!names.is_empty()).then(|| names.join(", "))
    }
}

pub(super) fn effort(field: Field) -> Result<&'static str, Error> {
    field.one_of(&EFFORTS.map(|effort| (effort, effort)))
}
