//! Settles the format in which a model's replies are read, from its template, its vocabulary and the operator's
//! settings, and says what was settled.

use std::sync::{Arc, LazyLock};

use roundhouse_api::{Capabilities, Conversation, Error, Level, Prompt, Task};

use crate::format::named::{self, CallFormat};
use crate::format::parse::CompiledFormat;
use crate::format::{AnswerMarkers, ReasoningMarkers, ReplyFormat};
use crate::preprocess::template::{CallFinding, ReasoningHistory, Template};
use crate::preprocess::tokenizer::Tokenizer;
use crate::{Model, Settings};

/// The format of a model that has a template.
pub(crate) struct ModelFormat {
    pub(crate) compiled: Arc<CompiledFormat>,
    /// The format when reasoning is switched off.
    pub(crate) without_thinking: Arc<CompiledFormat>,
    /// Only the markers of reasoning, if the model has a plain pair of them.
    only_reasoning: Option<Arc<CompiledFormat>>,
    pub(crate) calls: CallSource,
    /// Whether it has markers, a switch or efforts for reasoning.
    pub(crate) can_reason: bool,
}

/// Where the description of a model's calls came from.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum CallSource {
    Template,
    /// The template writes no calls, but it or the vocabulary has the markers of a known format.
    Markers,
    Operator,
    /// The model is told of the tools, and of a format, in a prompt of ours.
    Plain,
    /// There is none, for this reason. Only an engine's own parser can read the model's calls.
    Unknown(&'static str),
}

impl ModelFormat {
    pub(crate) fn new(template: &Template, tokenizer: &Tokenizer, settings: &Settings) -> Self {
        let findings = &template.findings;
        let mut format = findings.format.clone();
        let plain = CallFormat::Plain.calls();
        let (source, calls) = match (settings.tool_format, &findings.calls) {
            (Some(CallFormat::Plain), _) | (None, CallFinding::NoTools) => (CallSource::Plain, plain),
            (Some(named), _) => (CallSource::Operator, named.calls()),
            (None, _) if !format.calls.is_empty() => (CallSource::Template, format.calls.clone()),
            (None, CallFinding::Found(syntax)) => {
                (CallSource::Template, named::with_relatives((**syntax).clone()))
            }
            (None, CallFinding::Unreadable(reason)) => (CallSource::Unknown(reason), plain),
            (None, CallFinding::Unwritten(prompt)) => {
                let in_prompt = named::by_marker(|marker| prompt.contains(marker));
                match in_prompt.or_else(|| named::by_marker(|marker| tokenizer.id(marker).is_some())) {
                    Some(syntax) => (CallSource::Markers, named::with_relatives(syntax)),
                    None => (CallSource::Unknown("its template shows tools but never writes a call"), plain),
                }
            }
        };
        if settings.tool_format == Some(CallFormat::Harmony) {
            format = named::harmony();
        }
        format.calls = calls;
        if format.reasoning.is_none() {
            format.reasoning = named::common_reasoning().into_iter().find(|markers| {
                tokenizer.id(&markers.open).is_some() || template.source.contains(&markers.open)
            });
        }
        let controls = &findings.controls;
        let can_reason = format.reasoning.is_some() || controls.switch.is_some() || controls.effort.is_some();
        // Reasoning that is a message like any other cannot be left within the answer.
        if settings.keeps_reasoning && !format.reasons_in_a_message() {
            format.reasoning = None;
        }
        let only_reasoning = if format.reasons_in_a_message() {
            None
        } else {
            format.reasoning.clone().map(compile_reasoning)
        };
        let compiled = Arc::new(CompiledFormat::new(format.clone()));
        let without_thinking = if format.answer.needs_thinking {
            CompiledFormat::new(ReplyFormat { answer: AnswerMarkers::default(), ..format }).into()
        } else {
            compiled.clone()
        };
        Self { compiled, without_thinking, only_reasoning, calls: source, can_reason }
    }
}

fn compile_reasoning(markers: ReasoningMarkers) -> Arc<CompiledFormat> {
    CompiledFormat::new(ReplyFormat { reasoning: Some(markers), ..ReplyFormat::default() }).into()
}

impl Model {
    /// The markers of the reasoning that an engine at chat level may leave in the content. `None` if it is to
    /// stay there.
    pub(crate) fn relayed_format(&self) -> Option<Arc<CompiledFormat>> {
        static THINK_TAGS: LazyLock<Arc<CompiledFormat>> = LazyLock::new(|| {
            let [think, ..] = named::common_reasoning();
            compile_reasoning(think)
        });
        if self.settings.keeps_reasoning {
            return None;
        }
        let own = self.format.as_ref().and_then(|format| format.only_reasoning.as_ref());
        Some(own.unwrap_or(&THINK_TAGS).clone())
    }

    /// The refusal of a conversation whose calls only an engine's own parser could read.
    pub(crate) fn check_calls_are_readable(&self, chat: &Conversation) -> Result<(), Error> {
        match self.format.as_ref().map(|format| format.calls) {
            Some(CallSource::Unknown(reason)) if chat.may_call() => Err(Error::unsupported(
                "tools",
                format!(
                    "this model's calls cannot be read: {reason}, and its engine has no parser of its own. Set the model's `tool_format`"
                ),
            )),
            _ => Ok(()),
        }
    }

    /// What was found out about this model's calls and reasoning, and who parses them on an engine with these
    /// capabilities. An engine that has not answered yet has none. Returns `None` if the model does not chat there.
    pub fn describe_format(&self, capabilities: Option<&Capabilities>) -> Option<String> {
        let plain_level = match capabilities {
            Some(capabilities) if capabilities.task.is_some_and(|task| task != Task::Generate) => {
                return None;
            }
            Some(capabilities) => self.level(&Prompt::Chat(Conversation::default()), capabilities).ok()?,
            None if self.files.is_none() => Level::Chat,
            None => self.settings.level.unwrap_or(Level::Tokens),
        };
        if plain_level == Level::Chat {
            return Some("tool calls and reasoning are parsed by the engine, at chat level".into());
        }
        let format = self.format.as_ref()?;
        let findings = &self.files.as_ref()?.template.as_ref()?.findings;
        let description = &format.compiled.description;
        let syntax = description.calls.first()?;
        let example = syntax.write_calls([("NAME", "…".into())]);
        let ours = |origin| {
            format!(
                "tool calls are parsed by Roundhouse, as {origin}: {:?} with {} arguments",
                example.trim(),
                syntax.arguments.name()
            )
        };
        let mut clauses = vec![match format.calls {
            CallSource::Template => ours("the template writes them"),
            CallSource::Markers => ours("the model's markers suggest"),
            CallSource::Operator => ours("`tool_format` says"),
            CallSource::Plain => ours("its own `plain` prompt asks for them"),
            CallSource::Unknown(reason) if capabilities.is_none() => {
                format!(
                    "requests with tools need an engine with a parser of its own, or `tool_format`, since {reason}"
                )
            }
            CallSource::Unknown(reason)
                if capabilities.is_some_and(|it| it.levels.contains(&Level::Chat)) =>
            {
                format!("tool calls are parsed by the engine, at chat level, since {reason}")
            }
            CallSource::Unknown(reason) => {
                format!("requests with tools are refused, since {reason}; set `tool_format`")
            }
        }];
        if let Some(markers) = &description.reasoning {
            clauses.push(format!(
                "reasoning is between {:?} and {:?}",
                markers.open.trim(),
                markers.close.trim()
            ));
            clauses.push(String::from(match findings.history.reasoning_history {
                ReasoningHistory::Nothing => "earlier reasoning is not shown again",
                ReasoningHistory::CurrentTurn => "earlier reasoning is shown until the user speaks again",
                ReasoningHistory::All => "all earlier reasoning is shown",
            }));
        }
        let controls = &findings.controls;
        clauses
            .extend(controls.switch.iter().map(|switch| format!("`{}` switches thinking", switch.variable)));
        clauses.extend(
            controls.effort.iter().map(|it| format!("`{}` takes {}", it.variable, it.levels.join(", "))),
        );
        Some(clauses.join("; "))
    }
}
