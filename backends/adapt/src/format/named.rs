//! The formats that are described by hand: those that `tool_format` names, and those of templates that show
//! tools but never write a call, so that trying them finds nothing.

use super::{
    AnswerMarkers, ArgumentStyle, CallSyntax, LiteralStyle, ReasoningMarkers, ReplyFormat, TaggedStyle,
};
use crate::format::marker::tags;

/// A way of writing tool calls that an operator can name.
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

const JSON_HEAD: &str = r#"{"name": "{name}", "arguments": "#;

impl CallFormat {
    /// The syntax that is written, and then the others that such models are known to write.
    pub(crate) fn calls(self) -> Vec<CallSyntax> {
        let parameters = JSON_HEAD.replace("arguments", "parameters");
        match self {
            Self::Hermes | Self::Plain => vec![json_in_tags(), xml()],
            Self::QwenXml => vec![xml(), json_in_tags()],
            Self::Llama3 => {
                vec![json(&parameters, "}", None), json(&format!("<|python_tag|>{parameters}"), "}", None)]
            }
            Self::Mistral => vec![
                json_list("[TOOL_CALLS]"),
                json("[TOOL_CALLS]{name}[CALL_ID]{id}[ARGS]", "", Some("")),
                json("[TOOL_CALLS]{name}", "", Some("")),
            ],
            Self::Harmony => [
                "<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>",
                "<|channel|>{any}to=functions.{name}{any}<|message|>",
                "to=functions.{name}{any}<|message|>",
            ]
            .map(|head| json(head, "<|call|>", None))
            .into(),
        }
    }
}

fn json(head: &str, tail: &str, separator: Option<&str>) -> CallSyntax {
    CallSyntax {
        head: head.into(),
        tail: tail.into(),
        separator: separator.map(Into::into),
        ..CallSyntax::default()
    }
}

fn json_in_tags() -> CallSyntax {
    json(&format!("<tool_call>\n{JSON_HEAD}"), "}\n</tool_call>", Some("\n"))
}

fn json_list(marker: &str) -> CallSyntax {
    CallSyntax { opening: format!("{marker}["), closing: "]".into(), ..json(JSON_HEAD, "}", Some(", ")) }
}

fn xml() -> CallSyntax {
    let style = TaggedStyle {
        open: "<parameter={key}>\n".into(),
        close: "\n</parameter>\n".into(),
        ..TaggedStyle::default()
    };
    CallSyntax {
        arguments: ArgumentStyle::Tagged(style),
        ..json("<tool_call>\n<function={name}>\n", "</function>\n</tool_call>", Some("\n"))
    }
}

fn python_list() -> CallSyntax {
    CallSyntax {
        opening: "<|tool_call_start|>[".into(),
        arguments: ArgumentStyle::Literal(LiteralStyle {
            is_python: true,
            quote: "\"".into(),
            has_escapes: true,
        }),
        closing: "]<|tool_call_end|>".into(),
        ..json("{name}", "", Some(", "))
    }
}

/// Harmony's template writes only some of the headers that its models do, and gives channels their meaning in
/// prose.
pub(crate) fn harmony() -> ReplyFormat {
    let list = |markers: &[&str]| markers.iter().map(|marker| marker.to_string()).collect();
    ReplyFormat {
        reasoning: Some(ReasoningMarkers {
            // A call that the model was not allowed to make is not meant for the user.
            other_opens: list(&[
                "<|channel|>{any}analysis{any}<|message|>",
                "<|channel|>{any}to=functions.{any}<|message|>",
                "to=functions.{any}<|message|>",
                "to={any}analysis{any}<|message|>",
            ]),
            builtin_opens: list(&["<|channel|>{any}to={any}<|message|>", "to={any}<|message|>"]),
            ..ReasoningMarkers::new("<|channel|>analysis<|message|>", "<|end|>", "<|start|>assistant")
        }),
        answer: AnswerMarkers {
            open: "<|channel|>final<|message|>".into(),
            other_opens: list(&["<|channel|>{any}<|message|>", "<|channel|>final"]),
            ..AnswerMarkers::default()
        },
        calls: CallFormat::Harmony.calls(),
        framing: list(&["<|end|>", "<|start|>assistant", "<|call|>", "<|return|>", "<|channel|>"]),
    }
}

pub(crate) fn is_harmony(syntax: &CallSyntax) -> bool {
    ["<|channel|>", "to=functions.{name}", "<|message|>"].iter().all(|part| syntax.head.contains(part))
}

/// `syntax`, and then the named ones that open with the same tag. A family changes its format from one release
/// to the next, and its models keep writing both.
pub(crate) fn with_relatives(syntax: CallSyntax) -> Vec<CallSyntax> {
    let first_tag =
        |syntax: &CallSyntax| tags(&[&*syntax.opening, &syntax.head].concat()).next().map(str::to_owned);
    let named = [CallFormat::Hermes, CallFormat::Mistral, CallFormat::Llama3].map(CallFormat::calls);
    let relatives = named.into_iter().find(|calls| first_tag(&calls[0]) == first_tag(&syntax));
    let others = Vec::from_iter(relatives.into_iter().flatten().filter(|other| *other != syntax));
    [vec![syntax], others].concat()
}

/// The syntax of a model whose template writes no calls. `knows` tells whether its prompt or its vocabulary has
/// a marker.
pub(crate) fn by_marker(knows: impl Fn(&str) -> bool) -> Option<CallSyntax> {
    let signs = [
        ("<function=", xml()),
        ("<|tool_call|>", json_list("<|tool_call|>")),
        ("<|tool_call_start|>", python_list()),
        ("<|tool_list_start|>", python_list()),
        ("<tool_call>", json_in_tags()),
    ];
    signs.into_iter().find(|(marker, _)| knows(marker)).map(|(_, syntax)| syntax)
}

/// The markers of reasoning that are looked for where a template shows none.
pub(crate) fn common_reasoning() -> [ReasoningMarkers; 3] {
    [
        ReasoningMarkers::new("<think>", "</think>", "\n\n"),
        ReasoningMarkers::new("[THINK]", "[/THINK]", ""),
        ReasoningMarkers::new("<|channel>thought", "<channel|>", ""),
    ]
}
