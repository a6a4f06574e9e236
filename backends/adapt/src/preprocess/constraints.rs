//! Compiles what a request demands of its output, once for all attempts: a format, and tool calls.

use std::sync::{Arc, LazyLock};

use roundhouse_api::work;
use roundhouse_api::{Constraint, Conversation, Error, Grammar, Prompt, PromptEnd, Request, ToolChoice};
use serde_json::{Value, json};

use crate::format::parse::ToolSchema;
use crate::preprocess::tenant_cache::TenantCache;
use crate::preprocess::validator::OutputValidator;

/// The memory that the copies of a schema take, over the length of its JSON.
const BYTES_PER_WRITTEN_BYTE: usize = 32;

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

    /// Takes them from a cache if the tenant has asked for the same before.
    pub(crate) fn new(request: &Request) -> Result<Arc<Self>, Error> {
        static CACHE: LazyLock<TenantCache<Arc<OutputConstraints>>> = LazyLock::new(TenantCache::default);
        let chat = request
            .prompts
            .iter()
            .find_map(|prompt| if let Prompt::Chat(chat) = prompt { Some(chat) } else { None });
        let with_tools = chat.filter(|chat| chat.may_call());
        let tenant = &request.caller.cache_salt;
        let key = cache_key(request.format.as_ref(), with_tools);
        let constraints = match key.as_ref().and_then(|key| CACHE.get(tenant, key)) {
            Some(known) => known,
            None => {
                let compiled = Arc::new(Self::compile(request.format.as_ref(), with_tools)?);
                if let Some(key) = key {
                    let bytes = request.grammar_bytes()? + BYTES_PER_WRITTEN_BYTE * key.len();
                    CACHE.put(tenant, key.into(), compiled.clone(), bytes);
                }
                compiled
            }
        };
        constraints.check_conflicts(request, chat)?;
        Ok(constraints)
    }

    fn compile(format: Option<&Constraint>, with_tools: Option<&Conversation>) -> Result<Self, Error> {
        let compiled = |constraint: &Constraint| {
            OutputValidator::new(constraint)
                .map(|validator| CompiledConstraint { constraint: constraint.clone(), validator })
        };
        let mut constraints = Self { format: format.map(compiled).transpose()?, ..Self::default() };
        if let Some(chat) = with_tools {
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
            let schemas = constraints.tools.iter().zip(&*chat.tools).map(|(tool, given)| ToolSchema {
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
        Ok(constraints)
    }

    fn check_conflicts(&self, request: &Request, chat: Option<&Conversation>) -> Result<(), Error> {
        let Some(Constraint { param, .. }) = self.any_constraint() else { return Ok(()) };
        let has_prefill = chat
            .is_some_and(|chat| !chat.prefill.is_empty() || chat.prompt_end == PromptEnd::WithinLastMessage)
            && self.constrain_the_answer();
        let conflict = if request.ignore_eos {
            "`ignore_eos`"
        } else if request.min_tokens > 0 {
            "`min_tokens`"
        } else if has_prefill {
            "a last message of the assistant's"
        } else {
            return Ok(());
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

/// All that [`OutputConstraints::compile`] reads, as text. `None` for what is not worth keeping, and for what has a
/// regex, whose memory grows as it is used.
fn cache_key(format: Option<&Constraint>, with_tools: Option<&Conversation>) -> Option<String> {
    let format = match format.map(|format| (format, &*format.grammar)) {
        Some((Constraint { param, label, grammar: _, vocabulary: _ }, Grammar::Schema(schema))) => {
            Some((param, label, schema))
        }
        None if with_tools.is_some() => None,
        _ => return None,
    };
    let tools = with_tools.map(|chat| (format!("{:?}", chat.tool_choice), chat.single_call, &chat.tools));
    let key = serde_json::to_string(&(format, tools)).ok()?;
    // A property may have that name too, but its value is then no string.
    let has_regex = key.contains(r#""pattern":""#) || key.contains(r#""patternProperties":"#);
    (!has_regex).then_some(key)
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

#[cfg(test)]
mod tests {
    use roundhouse_api::Caller;

    use super::*;

    fn request(tenant: &str, parameters: Value, tool_choice: ToolChoice) -> Request {
        let tools = vec![json!({"function": {"name": "save", "parameters": parameters}})];
        let chat = Conversation { tools: tools.into(), tool_choice, ..Conversation::default() };
        let caller = Caller { cache_salt: tenant.into(), ..Caller::default() };
        Request { caller, prompts: vec![Prompt::Chat(chat)], ..Request::default() }
    }

    #[test]
    fn only_the_same_tenants_same_demands_are_compiled_once_and_conflicts_are_still_found() {
        let forced = |tenant, parameters| request(tenant, parameters, ToolChoice::Required);
        let are_shared = |first: &Request, second: &Request| {
            Arc::ptr_eq(&OutputConstraints::new(first).unwrap(), &OutputConstraints::new(second).unwrap())
        };
        let usual = forced("a", json!({}));
        assert!(are_shared(&usual, &usual));
        assert!(!are_shared(&usual, &forced("b", json!({}))));
        assert!(!are_shared(&usual, &forced("a", json!({"required": ["path"]}))));
        assert!(!are_shared(&usual, &request("a", json!({}), ToolChoice::Auto)));
        let labelled = |name: &str| {
            let label = json!({"name": name}).as_object().cloned().unwrap();
            let format =
                Constraint { label, ..Constraint::new(Grammar::Schema(json!({})), "response_format") };
            Request { format: Some(format), ..Request::default() }
        };
        assert!(are_shared(&labelled("a"), &labelled("a")) && !are_shared(&labelled("a"), &labelled("b")));
        let with_regex = forced("a", json!({"properties": {"path": {"pattern": "a"}}}));
        assert!(!are_shared(&with_regex, &with_regex));
        assert!(OutputConstraints::new(&Request { ignore_eos: true, ..usual }).is_err());
    }
}
