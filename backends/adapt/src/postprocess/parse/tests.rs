//! Checks that a model's output is parsed into the right text, reasoning and tool calls.

use serde_json::json;

use super::*;
use crate::preprocess::syntax::CallFormat::*;
use crate::preprocess::syntax::ReasoningMarkers;

fn tools() -> Arc<[Tool]> {
    let properties = json!({
        "zone": {"type": "string"}, "area": {"type": "integer"}, "wet": {"type": "boolean"},
        "note": {"anyOf": [{"$ref": "#/$defs/text"}, {"type": "null"}]},
    });
    let parameters = json!({"properties": properties, "$defs": {"text": {"type": "string"}}});
    [Tool { name: "stock".into(), parameters, is_strict: false, compiled: None }].into()
}

/// Reasoning in round brackets, and a call as `@name` and its arguments.
fn parsed<'a>(format: CallFormat, opening: ReplyStart, chunks: impl IntoIterator<Item = &'a str>) -> String {
    let thought = Some(if format == Harmony { ReasoningMarkers::ANALYSIS } else { ReasoningMarkers::THINK });
    let (mut parser, mut all) =
        (Parser::new(OutputSyntax { format, thought, opening }, tools()), String::new());
    for chunk in chunks.into_iter().map(Some).chain([None]) {
        match chunk {
            Some(chunk) => parser.push(chunk),
            None => parser.end(true),
        }
        all.extend(std::iter::from_fn(|| parser.next()).map(|piece| match piece {
            ParseEvent::Reasoning(text) => format!("({text})"),
            ParseEvent::Content(text) | ParseEvent::Arguments(text) => text,
            ParseEvent::Call(name) => format!("@{name}"),
            ParseEvent::CallEnd => ";".into(),
            ParseEvent::ThoughtEnd | ParseEvent::Answer => String::new(),
        }));
    }
    all.replace(")(", "")
}

const CASES: [(CallFormat, &str, &str); 22] = [
    (Hermes, " Hello \n", " Hello \n"),
    (Hermes, "a <tool b <think>", "a <tool b <think>"),
    (Hermes, "\n<think>\nHm, é.\n</think>\n\nYes.", "(Hm, é.)Yes."),
    (Hermes, "<think>cut </thi", "(cut </thi)"),
    (
        Hermes,
        "Look.\n<tool_call>\n{\"name\": \"stock\", \"arguments\": {\"zone\": \"}</tool_call>\\\"\"}}\n</tool_call>\n<tool_call>{\"name\":\"other\",\"arguments\":{}}</tool_call>\n",
        "Look.@stock{\"zone\": \"}</tool_call>\\\"\"};@other{};",
    ),
    (
        Hermes,
        "<tool_call>{\"arguments\": {\"a\": [1]}, \"name\": \"stock\"}</tool_call> Done",
        "@stock{\"a\":[1]};Done",
    ),
    (Hermes, "<tool_call>{\"name\": \"stock\", \"arguments\": \"{\\\"a\\\":1}\"}", "@stock{\"a\":1};"),
    (
        Hermes,
        "<tool_call>\n{\"name\": \"stock\", \"arguments\": {\"a\": 1}\n</tool_call>",
        "@stock{\"a\": 1};",
    ),
    (Hermes, "Use <tool_call> tags, or <tool_call>{oops}.", "Use <tool_call> tags, or <tool_call>{oops}."),
    (
        QwenXml,
        "<tool_call>\n<function=stock>\n<parameter=zone>\n12\n\"b\"\n</parameter>\n<parameter=area>\n4\n</parameter>\n<parameter=wet>\nTrue\n</parameter>\n</function>\n</tool_call>",
        r#"@stock{"zone": "12\n\"b\"", "area": 4, "wet": true};"#,
    ),
    (
        QwenXml,
        "So\n<function=stock><parameter=note>7</parameter><parameter=new>[7]</parameter></function>",
        r#"So@stock{"note": "7", "new": [7]};"#,
    ),
    (
        QwenXml,
        "<tool_call><function=stock>\n</function></tool_call><tool_call><function=stock><parameter=zone>\na",
        r#"@stock{};@stock{"zone": "a"}"#,
    ),
    (
        Llama3,
        "{\"name\": \"stock\", \"parameters\": {\"area\": 4}}; {\"name\": \"stock\", \"parameters\": {}}",
        "@stock{\"area\": 4};@stock{};",
    ),
    (Llama3, "<|python_tag|>{\"type\": \"function\", \"name\": \"stock\", \"parameters\": {}}", "@stock{};"),
    (Llama3, "{\"name\": \"Ada\", \"parameters\": {}}", "{\"name\": \"Ada\", \"parameters\": {}}"),
    (Llama3, "{\"answer\": 4} is it", "{\"answer\": 4} is it"),
    (
        Mistral,
        "[TOOL_CALLS][{\"name\": \"stock\", \"arguments\": {\"a\": 1}, \"id\": \"abc123xyz\"}, {\"name\": \"stock\", \"arguments\": {}}]",
        "@stock{\"a\": 1};@stock{};",
    ),
    (
        Mistral,
        "Now[TOOL_CALLS]stock[ARGS]{\"a\": 1}[TOOL_CALLS]stock[CALL_ID]abc123xyz[ARGS]{}",
        "Now@stock{\"a\": 1};@stock{};",
    ),
    (
        Harmony,
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes.",
        "(Hm.)Yes.",
    ),
    (
        Harmony,
        "<|channel|>commentary to=functions.stock <|constrain|>json<|message|>{\"a\": 1}",
        "@stock{\"a\": 1}",
    ),
    (
        Harmony,
        "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant to=functions.stock<|channel|>commentary json<|message|>{}<|call|>",
        "Wait.@stock{};",
    ),
    (Harmony, "No marks", "No marks"),
];

#[test]
fn each_familys_calls_and_reasoning_are_read() {
    for (format, text, expected) in CASES {
        assert_eq!(parsed(format, ReplyStart::Free, [text]), expected, "{text}");
    }
    assert_eq!(parsed(Hermes, ReplyStart::Thinking, ["Hm\n</think>\n\nYes"]), "(Hm)Yes");
    assert_eq!(parsed(Hermes, ReplyStart::Answering, ["<think>a"]), "<think>a");
}

#[test]
fn any_split_of_any_text_parses_the_same() {
    let mut rng = fastrand::Rng::with_seed(7);
    for round in 0..4000 {
        let (format, mut text) = (CASES[round % CASES.len()].0, CASES[round % CASES.len()].1.to_owned());
        // Stretches of other replies, or long ones of one character, in place of a part of this one.
        for _ in 0..rng.usize(0..3) {
            let mut stretch = |text: &str| {
                let start = text.floor_char_boundary(rng.usize(..=text.len()));
                start..text.floor_char_boundary(start + rng.usize(..40))
            };
            let other = CASES[round / 3 % CASES.len()].1;
            let (place, part) = (stretch(&text), &other[stretch(other)]);
            let run = rng.choice([" ", "x", "é"]).unwrap().repeat(rng.usize(60..600));
            text.replace_range(place, if rng.u8(..8) == 0 { &run } else { part });
        }
        let (mut rest, longest) = (&text[..], rng.usize(1..30));
        let chunks = std::iter::from_fn(|| {
            let (chunk, later) = rest.split_at(rest.ceil_char_boundary(rng.usize(1..=longest)));
            rest = later;
            Some(chunk).filter(|chunk| !chunk.is_empty())
        });
        assert_eq!(
            parsed(format, ReplyStart::Free, chunks),
            parsed(format, ReplyStart::Free, [&text[..]]),
            "{format:?} {text:?}"
        );
    }
}
