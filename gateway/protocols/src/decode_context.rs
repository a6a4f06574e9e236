//! What a decoder learns beside the request: fields that have no effect, and settings that depend on the
//! model.

use roundhouse_api::{Error, Prompt, PromptEnd, Request};
use serde_json::Value;

use crate::fields::{Field, Fields, UnknownField};
use crate::response::header_text;
use crate::{ApiFamily, ProtocolSettings, ServedModel};

/// Keeps the header of ignored fields within what proxies pass on.
const MAX_IGNORED_BYTES: usize = 2048;
const EFFORTS: [&str; 7] = ["none", "minimal", "low", "medium", "high", "xhigh", "max"];

/// How much a caller wants the model to reason. Agents send this whatever the model, so one that cannot be
/// honoured is named among the ignored fields, and is no error.
pub(crate) enum ReasoningHint {
    Effort(&'static str),
    Thinking(bool),
}

/// The state of one request's decoding. It outlives a failure, since it says how to word the error.
pub struct DecodeContext<'a> {
    pub(crate) settings: &'a ProtocolSettings,
    /// Whose shape errors take. A decoder may change it, where several APIs share a path.
    pub family: ApiFamily,
    pub(crate) unknown: Vec<UnknownField>,
    /// The paths of fields that are known, and have no effect here.
    hints: Vec<String>,
    /// Each with its field's path, unless it is the API's default.
    reasoning_hints: Vec<(Option<String>, ReasoningHint)>,
}

impl<'a> DecodeContext<'a> {
    pub fn new(settings: &'a ProtocolSettings, family: ApiFamily) -> Self {
        Self { settings, family, unknown: vec![], hints: vec![], reasoning_hints: vec![] }
    }

    pub(crate) fn ignore(&mut self, path: String) {
        self.hints.push(path);
    }

    /// Takes each of `names`, and notes those that ask for anything.
    pub(crate) fn hints(&mut self, fields: &mut Fields, names: &[&'static str]) {
        let asks = |field: &Field| field.value != false && field.value != Value::Array(vec![]);
        self.hints
            .extend(names.iter().filter_map(|name| fields.take(name)).filter(asks).map(|field| field.path));
    }

    /// Notes all the rest, for an object in which no name is an error.
    pub(crate) fn rest_are_hints(&mut self, fields: Fields) {
        let mut rest = Vec::new();
        fields.finish(&mut rest);
        self.hints.extend(rest.into_iter().map(|unknown| unknown.field.path));
    }

    pub(crate) fn hint_reasoning(&mut self, path: Option<String>, hint: ReasoningHint) {
        self.reasoning_hints.push((path, hint));
    }

    pub(crate) fn hint_effort(&mut self, field: Field) -> Result<(), Error> {
        self.reasoning_hints.push((Some(field.path.clone()), ReasoningHint::Effort(effort(field)?)));
        Ok(())
    }

    /// Now that the model is known: forwards what its operator has listed, and grants what it can.
    pub fn apply(&mut self, model: &dyn ServedModel, request: &mut Request) -> Result<(), Error> {
        let forwarded =
            self.unknown.extract_if(.., |unknown| model.forward_fields().contains(&unknown.field.path));
        request.forwarded = forwarded.map(|UnknownField { field, .. }| (field.path, field.value)).collect();
        forward_prompt_end(model, request);
        if self.settings.refuses_unknown_fields
            && let Some(UnknownField { field, nearest }) = std::mem::take(&mut self.unknown).first()
        {
            let advice = nearest.map(|nearest| format!("; did you mean `{nearest}`?")).unwrap_or_default();
            return Err(Error::invalid(
                &format!("{:.200}", field.path),
                format!("is not a known parameter{advice}"),
            ));
        }

        if self.reasoning_hints.is_empty() {
            return Ok(());
        }
        let [prompt] = &mut request.prompts[..] else { return Ok(()) };
        let model_info = model.info_for(prompt);
        let Prompt::Chat(chat) = prompt else { return Ok(()) };
        for (path, hint) in std::mem::take(&mut self.reasoning_hints) {
            let thinks = !matches!(hint, ReasoningHint::Effort("none") | ReasoningHint::Thinking(false));
            if model_info.has_thinking_switch {
                chat.template_variables.entry("enable_thinking").or_insert(thinks.into());
            }
            match hint {
                ReasoningHint::Effort(effort) if model_info.has_reasoning_effort => {
                    chat.reasoning_effort = Some(effort.into())
                }
                ReasoningHint::Effort(_) if thinks => {
                    // The switch does all that this model can do about an effort.
                    if model_info.has_thinking_switch {
                        chat.reasoning_effort = None;
                    }
                    self.hints.extend(path)
                }
                _ if model_info.has_thinking_switch || model_info.thinks == Some(thinks) => {}
                _ => self.hints.extend(path),
            }
        }
        Ok(())
    }

    /// Each name once, without list positions: `num_ctx, messages[].type`.
    pub fn ignored_header(self) -> Option<String> {
        let mut names = Vec::new();
        let mut bytes = 0;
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

/// Leaves the end of the prompt to the engine, where the operator forwards the field that asks for it.
fn forward_prompt_end(model: &dyn ServedModel, request: &mut Request) {
    let [Prompt::Chat(chat)] = &mut request.prompts[..] else { return };
    let fields = chat.prompt_end.fields();
    if fields.first().is_some_and(|(name, _)| model.forward_fields().iter().any(|listed| listed == name)) {
        request.forwarded.extend(fields.iter().map(|(name, value)| (name.to_string(), Value::from(*value))));
        chat.prompt_end = PromptEnd::NewTurn;
    }
}

pub(crate) fn effort(field: Field) -> Result<&'static str, Error> {
    field.one_of(&EFFORTS.map(|effort| (effort, effort)))
}
