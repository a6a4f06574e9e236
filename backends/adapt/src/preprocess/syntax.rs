//! How each family of models writes its tool calls and its reasoning.

/// The way in which a family of models writes tool calls.
#[derive(Clone, Copy, Debug, PartialEq, strum::EnumString)]
#[strum(serialize_all = "snake_case", ascii_case_insensitive)]
#[strum(parse_err_ty = String, parse_err_fn = unknown_call_format)]
pub enum CallFormat {
    /// JSON in `<tool_call>`, as Qwen has it too.
    Hermes,
    QwenXml,
    Llama3,
    Mistral,
    /// gpt-oss's channels.
    Harmony,
    /// Hermes's, for a template that knows nothing of it: tools, calls and results are written as plain turns.
    Plain,
}

fn unknown_call_format(_: &str) -> String {
    "`tool_format` must be hermes, qwen_xml, llama3, mistral, harmony or plain".into()
}

use CallFormat::*;

pub(crate) const TAG: &str = "<tool_call>";
pub(crate) const END_TAG: &str = "</tool_call>";
pub(crate) const FUNCTION: &str = "<function=";
pub(crate) const START: &str = "<|start|>assistant";
pub(crate) const MESSAGE: &str = "<|message|>";
pub(crate) const MESSAGE_ENDS: [&str; 3] = ["<|end|>", "<|call|>", "<|return|>"];
pub(crate) const FINAL: &str = "<|channel|>final<|message|>";

impl CallFormat {
    /// What a call begins with.
    pub(crate) fn openers(self) -> &'static [&'static str] {
        match self {
            Hermes | Plain => &[TAG],
            QwenXml => &[TAG, FUNCTION],
            Llama3 => &["<|python_tag|>"],
            Mistral => &["[TOOL_CALLS]"],
            Harmony => &[],
        }
    }

    /// What stands between calls, and means nothing.
    pub(crate) fn glue(self) -> &'static [&'static str] {
        match self {
            Hermes | Plain | QwenXml => &[END_TAG],
            Llama3 => &[";", ","],
            Mistral => &[",", "]"],
            Harmony => &[],
        }
    }

    /// Whatever else of it may be a special token.
    fn inner_marks(self) -> &'static [&'static str] {
        match self {
            Mistral => &["[ARGS]", "[CALL_ID]"],
            Harmony => &[START, FINAL, "<|constrain|>", "<|end|><|call|><|return|>"],
            _ => &[],
        }
    }

    /// Written for a model that must call, before a call's head.
    pub(crate) fn opening(self) -> &'static str {
        match self {
            Hermes | Plain | QwenXml => "<tool_call>\n",
            Mistral => "[TOOL_CALLS][",
            Llama3 | Harmony => "",
        }
    }

    /// A call, up to its arguments. Models that write XML were trained on JSON calls too, and a grammar
    /// can hold only those.
    pub(crate) fn head(self, name: &str) -> String {
        match self {
            Harmony => format!("<|channel|>commentary to=functions.{name} <|constrain|>json{MESSAGE}"),
            Llama3 => format!(r#"{{"name": "{name}", "parameters":"#),
            _ => format!(r#"{{"name": "{name}", "arguments":"#),
        }
    }

    /// What follows the arguments. `None` where a turn has only one call.
    pub(crate) fn closing(self) -> Option<&'static str> {
        match self {
            Hermes | Plain | QwenXml => Some("}\n</tool_call>"),
            Mistral => Some("}"),
            Llama3 | Harmony => None,
        }
    }

    /// Written before an answer.
    pub(crate) fn answer(self) -> &'static str {
        if self == Harmony { FINAL } else { "" }
    }
}

/// The text that a model writes before and after its reasoning.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct ReasoningMarkers {
    pub(crate) open: &'static str,
    pub(crate) close: &'static str,
    /// What the model writes between the closing marker and its answer.
    pub(crate) gap: &'static str,
}

impl ReasoningMarkers {
    pub(crate) const THINK: Self = Self { open: "<think>", close: "</think>", gap: "\n\n" };
    pub(crate) const ANALYSIS: Self =
        Self { open: "<|channel|>analysis<|message|>", close: MESSAGE_ENDS[0], gap: START };
    pub(crate) const TAGGED: [Self; 3] = [
        Self::THINK,
        Self { open: "[THINK]", close: "[/THINK]", gap: "" },
        Self { open: "<|channel>thought", close: "<channel|>", gap: "" },
    ];
}

/// The state in which a rendered prompt leaves the model.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum ReplyStart {
    /// It may open a thought, but is not expected to.
    Free,
    WillThink,
    Thinking,
    /// In the middle of its answer.
    Answering,
}

/// The markers that one reply will use for calls and reasoning, and where it starts among them.
#[derive(Clone, Copy, Debug)]
pub(crate) struct OutputSyntax {
    pub(crate) format: CallFormat,
    pub(crate) thought: Option<ReasoningMarkers>,
    pub(crate) opening: ReplyStart,
}

impl OutputSyntax {
    /// Whether this special token is part of one of the markers.
    pub(crate) fn has(&self, token: &str, may_call: bool) -> bool {
        let format = self.format;
        if self.thought.is_some_and(|thought| thought.open.contains(token) || thought.close.contains(token)) {
            return true;
        }
        let mut call_marks = [format.openers(), format.glue(), format.inner_marks()].into_iter().flatten();
        (may_call || format == Harmony) && call_marks.any(|mark| mark.contains(token))
    }
}
