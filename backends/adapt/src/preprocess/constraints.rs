//! Compiles what a request demands of its output, once for all attempts: a format, and tool calls.

use std::sync::Arc;

use roundhouse_api::work;
use roundhouse_api::{Constraint, Error, Grammar, Prompt, PromptEnd, Request, ToolChoice};
use serde_json::{Value, json};

use crate::format::parse::ToolSchema;
use crate::preprocess::validator::OutputValidator;

/// A grammar for the engine to enforce, and the validator that checks that it did.
pub(crate) struct CompiledConstraint {
    pub(crate) constraint: Constraint,
    pub(crate) validator: OutputValidator,
}

/// A tool that the model may call.
pub(crate) struct Tool {
    pub(crate) name: String,
    pub(crate) is_strict: bool,
    /// The grammar of its arguments, if the tool is strict or the model may be forced to call it.
    pub(crate) compiled: Option<CompiledConstraint>,
}

/// Everything that a request demands of the form of its reply.
#[derive(Default)]
pub(crate) struct OutputConstraints {
    pub(crate) format: Option<CompiledConstraint>,
    /// Empty if the model may call none.
    pub(crate) tools: Arc<[Tool]>,
    /// The same tools, as the parser needs them.
    pub(crate) schemas: Arc<[ToolSchema]>,
    pub(crate) must_call: bool,
    pub(crate) single_call: bool,
    /// The index of the tool that a forced call must use, if there is no choice.
    pub(crate) forced_tool: Option<usize>,
    /// The grammar under which a model that must call a tool names one.
    pub(crate) tool_name_grammar: Option<Constraint>,
}

impl OutputConstraints {
    /// Whether [`OutputConstraints::new`] has anything to compile, which can be slow.
    pub(crate) fn are_heavy(request: &Request) -> bool {
        let is_bound = |prompt: &Prompt| matches!(prompt, Prompt::Chat(chat) if chat.must_call() || chat.tools.iter().any(is_strict));
        request.format.is_some() || request.prompts.iter().any(is_bound)
    }

    pub(crate) fn new(request: &Request) -> Result<Self, Error> {
        let compiled = |constraint: &Constraint| {
            OutputValidator::new(constraint)
                .map(|validator| CompiledConstraint { constraint: constraint.clone(), validator })
        };
        let mut constraints =
            Self { format: request.format.as_ref().map(compiled).transpose()?, ..Self::default() };
        let chat = request
            .prompts
            .iter()
            .find_map(|prompt| if let Prompt::Chat(chat) = prompt { Some(chat) } else { None });
        if let Some(chat) = chat.filter(|chat| chat.may_call()) {
            let named = if let ToolChoice::Named(name) = &chat.tool_choice { Some(name) } else { None };
            let tool = |tool: &Value| {
                let name = tool["function"]["name"].as_str().unwrap_or_default().to_owned();
                let parameters = &tool["function"]["parameters"];
                let is_strict = is_strict(tool);
                work::check_cancelled()?;
                let compiled = chat.is_enforced(tool).then(|| arguments(parameters)).transpose();
                let compiled =
                    compiled.map_err(|error| Error { message: format!("{error} (in `{name}`)"), ..error })?;
                Ok(Tool { name, is_strict, compiled })
            };
            constraints.tools = chat.tools.iter().map(tool).collect::<Result<_, Error>>()?;
            let schemas = constraints.tools.iter().zip(&chat.tools).map(|(tool, given)| ToolSchema {
                name: tool.name.clone(),
                parameters: given["function"]["parameters"].clone(),
            });
            constraints.schemas = schemas.collect();
            constraints.must_call = chat.must_call();
            constraints.single_call = chat.single_call || named.is_some();
            let names = Vec::from_iter(constraints.tools.iter().map(|tool| &tool.name));
            constraints.forced_tool =
                names.iter().position(|name| named.map_or(names.len() == 1, |named| named == *name));
            let name = json!({"name": {"type": "string", "enum": names}});
            let tool_name_grammar = json!({"type": "object", "properties": name, "required": ["name"], "additionalProperties": false});
            constraints.tool_name_grammar =
                chat.must_call().then(|| Constraint::new(Grammar::Schema(tool_name_grammar), "tool_choice"));
        }

        let Some(Constraint { param, .. }) = constraints.any_constraint() else { return Ok(constraints) };
        let has_prefill = chat
            .is_some_and(|chat| !chat.prefill.is_empty() || chat.prompt_end == PromptEnd::WithinLastMessage)
            && constraints.constrain_the_answer();
        let conflict = if request.ignore_eos {
            "`ignore_eos`"
        } else if request.min_tokens > 0 {
            "`min_tokens`"
        } else if has_prefill {
            "a last message of the assistant's"
        } else {
            return Ok(constraints);
        };
        Err(Error::invalid(param, format!("cannot be enforced together with {conflict}")))
    }

    /// Whether the reply must be a tool call or follow a format, so that free text will not do.
    pub(crate) fn constrain_the_answer(&self) -> bool {
        self.must_call || self.format.is_some()
    }

    /// Any one of the grammars that an engine may be given. `None` means that the output is unconstrained.
    pub(crate) fn any_constraint(&self) -> Option<&Constraint> {
        self.all_compiled().next().map(|compiled| &compiled.constraint)
    }

    /// The format's grammar, then those of the tools.
    pub(crate) fn all_compiled(&self) -> impl Iterator<Item = &CompiledConstraint> {
        self.format.iter().chain(self.tools.iter().filter_map(|tool| tool.compiled.as_ref()))
    }
}

fn is_strict(tool: &Value) -> bool {
    tool["function"]["strict"] == true
}

fn arguments(parameters: &Value) -> Result<CompiledConstraint, Error> {
    let mut schema = if parameters.is_object() { parameters.clone() } else { json!({"properties": {}}) };
    let validator = OutputValidator::new(&Constraint::new(Grammar::Schema(schema.clone()), "tools"))?;
    // Left open, a small model makes up arguments without end.
    let is_listed = |name: &Value| name.as_str().is_some_and(|name| schema["properties"].get(name).is_some());
    let others =
        ["additionalProperties", "patternProperties", "minProperties", "allOf", "anyOf", "oneOf", "$ref"];
    if schema["properties"].is_object()
        && others.iter().all(|key| schema[key].is_null())
        && schema["required"].as_array().into_iter().flatten().all(is_listed)
    {
        schema["additionalProperties"] = false.into();
    }
    schema["type"] = "object".into();
    Ok(CompiledConstraint { constraint: Constraint::new(Grammar::Schema(schema), "tools"), validator })
}
