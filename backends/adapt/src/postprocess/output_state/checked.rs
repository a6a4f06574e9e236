//! Holds a call to its schema where the model's format is not JSON.
//!
//! Engines enforce schemas only on JSON, and cannot write a format's special tokens under a grammar. So the model
//! writes such arguments freely, in its own format, and each is checked before it is sent. At the first that is
//! wrong, the rest are generated as JSON under the schema's grammar.

use std::sync::Arc;

use roundhouse_api::{Constraint, Grammar};
use serde_json::{Map, Value};

use crate::preprocess::constraints::CompiledConstraint;

/// Keywords that constrain nothing.
const ANNOTATIONS: [&str; 7] =
    ["title", "description", "default", "examples", "format", "$comment", "$schema"];
/// Keywords of an object's schema under which each member can be checked by itself.
const PER_MEMBER: [&str; 6] =
    ["type", "properties", "required", "additionalProperties", "$defs", "definitions"];

/// The model has written something that the schema does not allow.
pub(super) struct Deviation;

/// The arguments of one call, as far as they have been checked.
#[derive(Clone, Default)]
pub(super) struct CheckedArguments {
    /// The members that have been sent.
    accepted: Map<String, Value>,
    /// The JSON since those.
    pending: String,
    /// The open member is a string that may be anything, so it is sent as it comes.
    is_free: bool,
    /// The bytes of `pending` that have been sent.
    sent: usize,
}

fn schema_of(compiled: &CompiledConstraint) -> &Value {
    match &*compiled.constraint.grammar {
        Grammar::Schema(schema) => schema,
        _ => &Value::Null,
    }
}

fn has_only(schema: &Value, keywords: &[&str]) -> bool {
    let is_allowed = |key: &String| keywords.contains(&&key[..]) || ANNOTATIONS.contains(&&key[..]);
    schema.as_object().is_some_and(|schema| schema.keys().all(is_allowed))
}

impl CheckedArguments {
    /// Takes the start of the member `key`. Returns the JSON that can now be sent.
    pub(super) fn begin_member(
        &mut self,
        key: &str,
        compiled: &CompiledConstraint,
    ) -> Result<String, Deviation> {
        let schema = schema_of(compiled);
        if !has_only(schema, &PER_MEMBER) {
            return Ok(String::new());
        }
        let mut json = String::new();
        if !self.pending.trim().is_empty() {
            let member = self.open_member("}")?;
            if !compiled.validator.allows_members(&Value::Object(member.clone()))
                || !self.is_listed(&member, schema)
            {
                return Err(Deviation);
            }
            self.accepted.extend(member);
            json = std::mem::take(&mut self.pending).split_off(std::mem::take(&mut self.sent));
        }
        let property = &schema["properties"][key];
        self.is_free =
            property["type"] == "string" && has_only(property, &["type"]) && !self.accepted.contains_key(key);
        Ok(json)
    }

    /// Takes more of the arguments. Returns the JSON that can now be sent.
    pub(super) fn push(&mut self, json: &str) -> String {
        self.pending += json;
        if !self.is_free {
            return String::new();
        }
        // Only the string itself is sure to be right. The brace that may close the call waits for the check.
        if self.sent == 0
            && !self.pending.split_once(':').is_some_and(|(_, value)| value.trim_start().starts_with('"'))
        {
            self.is_free = self.pending.split_once(':').is_none_or(|(_, value)| value.trim().is_empty());
            return String::new();
        }
        let unsent = &self.pending[self.sent..];
        let safe = unsent.strip_suffix('}').unwrap_or(unsent).len();
        let json = unsent[..safe].to_owned();
        self.sent += safe;
        json
    }

    /// Takes the end of the call. Returns the rest of its JSON.
    pub(super) fn finish(&mut self, compiled: &CompiledConstraint) -> Result<String, Deviation> {
        let last = self.open_member("")?;
        let is_listed = self.is_listed(&last, schema_of(compiled));
        let all = Value::Object(self.accepted.clone().into_iter().chain(last).collect());
        if !is_listed || compiled.validator.verify(&all.to_string()).is_err() {
            return Err(Deviation);
        }
        Ok(self.pending.split_off(self.sent))
    }

    /// Gives up what has not been sent. Returns the grammar of the members that are missing, or `None` if
    /// a string has been sent in part, which cannot be taken back.
    pub(super) fn remainder(&mut self, compiled: &CompiledConstraint) -> Option<Constraint> {
        let mut schema = schema_of(compiled).clone();
        let sent = self.pending[..self.sent].trim_start().trim_start_matches(['{', ',']);
        if self.sent > 0 {
            self.accepted.extend(serde_json::from_str::<Map<_, _>>(&format!("{{{sent}}}")).ok()?);
        }
        self.pending.clear();
        self.sent = 0;
        if let Some(properties) = schema.get_mut("properties").and_then(Value::as_object_mut) {
            properties.retain(|key, _| !self.accepted.contains_key(key));
        }
        if let Some(required) = schema.get_mut("required").and_then(Value::as_array_mut) {
            required.retain(|key| key.as_str().is_none_or(|key| !self.accepted.contains_key(key)));
        }
        Some(Constraint { grammar: Arc::new(Grammar::Schema(schema)), ..compiled.constraint.clone() })
    }

    /// Takes more of the object that the grammar gives. Returns the JSON that can now be sent.
    pub(super) fn push_remainder(&mut self, json: &str) -> String {
        if self.accepted.is_empty() {
            return json.into();
        }
        self.pending += json;
        String::new()
    }

    /// Takes the end of that object. Returns the JSON that joins its members to those that were sent.
    pub(super) fn finish_remainder(&self) -> String {
        match self.pending.trim().strip_prefix('{').map(str::trim_start) {
            Some("}") => "}".into(),
            Some(members) => format!(", {members}"),
            None => self.pending.clone(),
        }
    }

    /// The members in `pending`, which `closer` completes to an object.
    fn open_member(&self, closer: &str) -> Result<Map<String, Value>, Deviation> {
        let members = self.pending.trim_start().strip_prefix(['{', ',']).ok_or(Deviation)?;
        serde_json::from_str(&format!("{{{members}{closer}")).map_err(|_| Deviation)
    }

    /// Whether `members` are new, and the grammar would have allowed their keys.
    fn is_listed(&self, members: &Map<String, Value>, schema: &Value) -> bool {
        let is_open = schema["additionalProperties"] != false || !has_only(schema, &PER_MEMBER);
        members.keys().all(|key| {
            !self.accepted.contains_key(key) && (is_open || schema["properties"].get(key).is_some())
        })
    }
}
