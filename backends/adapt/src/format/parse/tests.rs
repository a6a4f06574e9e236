//! The parser, on replies in each style of format.

use serde_json::json;

use super::*;
use crate::format::named::{self, CallFormat};
use crate::format::{ArgumentStyle, CallSyntax, LiteralStyle, ReasoningMarkers, ReplyFormat, TaggedStyle};

/// The styles that the cases are written in.
#[derive(Clone, Copy, Debug)]
enum Style {
    Named(CallFormat),
    Python,
    Quoted,
    /// Tags for the key and for the value, and none for the name.
    Pairs,
}

use Style::*;

const JSON: Style = Named(CallFormat::Hermes);
const XML: Style = Named(CallFormat::QwenXml);
const BARE: Style = Named(CallFormat::Llama3);
const LIST: Style = Named(CallFormat::Mistral);
const HARMONY: Style = Named(CallFormat::Harmony);

fn format_of(style: Style) -> Arc<CompiledFormat> {
    let syntax = |head: &str, arguments, tail: &str, separator: &str| CallSyntax {
        head: head.into(),
        arguments,
        tail: tail.into(),
        separator: Some(separator.into()),
        ..CallSyntax::default()
    };
    let literal = |is_python, quote: &str| {
        ArgumentStyle::Literal(LiteralStyle { is_python, quote: quote.into(), has_escapes: false })
    };
    let calls = match style {
        Named(CallFormat::Harmony) => return CompiledFormat::new(named::harmony()).into(),
        Named(format) => format.calls(),
        Python => vec![CallSyntax {
            opening: "<py>[".into(),
            closing: "]</py>".into(),
            ..syntax("{name}", literal(true, "'"), "", ", ")
        }],
        Quoted => vec![syntax("<do>call:{name}", literal(false, "<q>"), "</do>", "")],
        Pairs => {
            let style = TaggedStyle {
                open: "<k>{key}</k><v>".into(),
                close: "</v>".into(),
                ..TaggedStyle::default()
            };
            vec![syntax("<do>{name}", ArgumentStyle::Tagged(style), "</do>", "")]
        }
    };
    let reasoning = Some(ReasoningMarkers::new("<think>", "</think>", "\n\n"));
    CompiledFormat::new(ReplyFormat { reasoning, calls, ..ReplyFormat::default() }).into()
}

fn parser(format: &Arc<CompiledFormat>, start: ReplyStart) -> Parser {
    let properties = json!({
        "path": {"type": "string"}, "body": {"type": "string"}, "size": {"type": "integer"}, "sync": {"type": "boolean"},
        "tags": {"type": "array"}, "note": {"anyOf": [{"$ref": "#/$defs/text"}, {"type": "null"}]},
    });
    let parameters = json!({"properties": properties, "$defs": {"text": {"type": "string"}}});
    Parser::new(
        &OutputSyntax { format: format.clone(), start },
        [ToolSchema { name: "save".into(), parameters }].into(),
    )
}

/// Reasoning in round brackets, and a call as `@name`, its arguments, and `;` if it ended.
fn outline<'a>(mut parser: Parser, chunks: impl IntoIterator<Item = &'a str>, is_whole: bool) -> String {
    let mut all = String::new();
    for chunk in chunks.into_iter().map(Some).chain([None]) {
        match chunk {
            Some(chunk) => parser.push(chunk),
            None => parser.end(is_whole),
        }
        all.extend(std::iter::from_fn(|| parser.next()).map(|event| match event {
            ParseEvent::Reasoning(text) => format!("⟨{text}⟩"),
            ParseEvent::Content(text) | ParseEvent::Arguments(text) => text,
            ParseEvent::Call(name) => format!("@{name}"),
            ParseEvent::CallEnd => ";".into(),
            ParseEvent::ThoughtEnd | ParseEvent::Answer | ParseEvent::Key(_) | ParseEvent::Malformed => {
                String::new()
            }
        }));
    }
    all.replace("⟩⟨", "").replace('⟨', "(").replace('⟩', ")")
}

type Case = (Style, &'static str, &'static str);

#[track_caller]
fn check(cases: &[Case], is_whole: bool) {
    for (style, text, expected) in cases {
        assert_eq!(
            outline(parser(&format_of(*style), ReplyStart::Free), [*text], is_whole),
            *expected,
            "{text}"
        );
    }
}

const WELL_FORMED: &[Case] = &[
    (JSON, " Hello \n", " Hello \n"),
    (JSON, "a <tool b <think>", "a <tool b <think>"),
    (JSON, "\n<think>\nHm, é.\n</think>\n\nYes.", "(Hm, é.)Yes."),
    (
        JSON,
        "Look.\n<tool_call>\n{\"name\": \"save\", \"arguments\": {\"a\":  [1, {}]}}\n</tool_call>\n<tool_call>{\"name\":\"other\",\"arguments\":{}}</tool_call>\n",
        "Look.@save{\"a\":  [1, {}]};@other{};",
    ),
    (
        JSON,
        "So <tool_call>{\"arguments\": {\"a\": [1]}, \"name\": \"save\"}</tool_call> done",
        "So@save{\"a\":[1]};  done",
    ),
    (
        XML,
        "<tool_call>\n<function=save>\n<parameter=path>\n12\n\"b\"\n\n</parameter>\n<parameter=size>\n4\n</parameter>\n</function>\n</tool_call>",
        r#"@save{"path": "12\n\"b\"\n", "size": 4};"#,
    ),
    (
        BARE,
        r#"{"name": "save", "parameters": {"size": 4}}; {"name": "save", "parameters": {}}"#,
        r#"@save{"size": 4};@save{};"#,
    ),
    (BARE, r#"<|python_tag|>{"type": "function", "name": "save", "parameters": {}}"#, "@save{};"),
    (
        LIST,
        r#"[TOOL_CALLS][{"name": "save", "arguments": {"a": 1}, "id": "abc123xyz"}, {"name": "save", "arguments": {}}]"#,
        r#"@save{"a": 1};@save{};"#,
    ),
    (
        LIST,
        r#"Now[TOOL_CALLS]save[ARGS]{"a": 1}[TOOL_CALLS]save[CALL_ID]abc123xyz[ARGS]{}"#,
        r#"Now@save{"a": 1};@save{};"#,
    ),
    (
        HARMONY,
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes.",
        "(Hm.)Yes.",
    ),
    (
        HARMONY,
        "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant to=functions.save<|channel|>commentary json<|message|>{}<|call|>",
        "Wait.@save{};",
    ),
    (HARMONY, "No marks", "No marks"),
    (
        HARMONY,
        "<|channel|>commentary to=python<|message|>1 + 1<|end|><|start|>assistant<|channel|>final<|message|>2",
        "2",
    ),
    (
        Python,
        "<py>[save(path='it's', tags=[True, {'a': None}, (1,)]), save()]</py>",
        r#"@save{"path":"it's", "tags":[true, {"a": null}, [1]]};@save{};"#,
    ),
    (
        Quoted,
        "<do>call:save{path:<q>a\"\\b<q>,tags:[{a b:1}]}</do>",
        r#"@save{"path":"a\"\\b","tags":[{"a b":1}]};"#,
    ),
    (
        Pairs,
        "<do>save<k>path</k><v> 7 </v><k>size</k><v>7</v></do><do>save</do>",
        r#"@save{"path": " 7 ", "size": 7};@save{};"#,
    ),
];

#[test]
fn calls_and_reasoning_are_read_in_each_style() {
    check(WELL_FORMED, true);
    let format = format_of(JSON);
    assert_eq!(outline(parser(&format, ReplyStart::Thinking), ["Hm\n</think>\n\nYes"], true), "(Hm)Yes");
    assert_eq!(outline(parser(&format, ReplyStart::Answering), ["<think>a"], true), "<think>a");
}

const IN_THOUGHTS: &[Case] = &[
    (XML, "<think>I will.\n<tool_call>\n<function=save>\n</function>\n</tool_call>", "(I will.)@save{};"),
    (Pairs, "<think>I will.<do>save</do><do>save</do></think>\n", "(I will.)@save{};@save{};"),
    (Pairs, "<think>Say <do>save</do>?</think>No.", "(Say <do>save</do>?)No."),
    (Pairs, "<think>Say <do>save<k>path</k><v></think><do>save</do>", "(Say <do>save<k>path</k><v>)@save{};"),
    (Pairs, "<think>Say <do>other</do>", "(Say <do>other</do>)"),
];

#[test]
fn a_call_within_a_thought_is_a_call_unless_the_model_goes_on_after_the_thought() {
    check(IN_THOUGHTS, true);
}

const LEFT_OPEN: &[Case] = &[
    (
        XML,
        "<tool_call>\n<function=save>\n<parameter=body>\nhi\n</function>\n</tool_call>\nDone.",
        r#"@save{"body": "hi"};Done."#,
    ),
    (Pairs, "<do>other<k>a</k><v>x<k>b</k><v>y</v></do>", r#"@other{"a": "x", "b": "y"};"#),
    (
        XML,
        "<tool_call>\n<function=save>\n<parameter=body>\nhi\n</function>\n</tool_call>",
        r#"@save{"body": "hi"};"#,
    ),
    (
        XML,
        "<function=save>\n<parameter=body>\nhi\n<parameter=size>\n4\n</function>",
        r#"@save{"body": "hi", "size": 4};"#,
    ),
    (
        XML,
        "<function=save><parameter=body>hi<parameter=path>a</parameter>",
        r#"@save{"body": "hi", "path": "a"};"#,
    ),
    (Pairs, "<do>save<k>path</k>a</v><k>body</k><v>hi</do>", r#"@save{"path": "a", "body": "hi"};"#),
    (JSON, "<tool_call>\n{\"name\": \"save\", \"arguments\": {\"a\": 1}\n</tool_call>", "@save{\"a\": 1};"),
    (Python, "<py>[save(size=4)", "@save{\"size\":4};"),
];

#[test]
fn markers_that_a_model_leaves_out_are_not_missed() {
    check(LEFT_OPEN, true);
}

const MENTIONS: &[Case] = &[
    (
        Pairs,
        "<do>save<k>body</k><v>End with </do> there.</v></do>",
        r#"@save{"body": "End with </do> there."};"#,
    ),
    (JSON, "Use <tool_call> tags, or <tool_call>{oops}.", "Use <tool_call> tags, or <tool_call>{oops}."),
    (
        JSON,
        r#"<tool_call>{"name": "save", "arguments": {"body": "}</tool_call>\""}}</tool_call>"#,
        r#"@save{"body": "}</tool_call>\""};"#,
    ),
    (
        XML,
        "<function=save>\n<parameter=body>\n</parameter>, </function> or <parameter=path> do\n</parameter>\n</function>",
        r#"@save{"body": "</parameter>, </function> or <parameter=path> do"};"#,
    ),
    (
        Pairs,
        "<do>save<k>body</k><v><do>x<k>a</k><v>1</v></do></v><k>size</k><v>4</v></do>",
        r#"@save{"body": "<do>x<k>a</k><v>1</v></do>", "size": 4};"#,
    ),
    (Python, "<py>[save(body='print('a', 'b')')]</py>", r#"@save{"body":"print('a', 'b')"};"#),
    (Quoted, "<do>call:save{body:<q>}</do><q>}</do>", r#"@save{"body":"}</do>"};"#),
];

#[test]
fn a_marker_that_is_only_mentioned_is_text() {
    check(MENTIONS, true);
}

const SPELLINGS: &[Case] = &[
    (
        XML,
        "<tool_call><function=\"save\"><parameter name='size'>4</parameter></function>",
        r#"@save{"size": 4};"#,
    ),
    (Python, "<py>[save(body=\"\"\"a \"b\"\nc\"\"\")]</py>", r#"@save{"body":"a \"b\"\nc"};"#),
    (
        Pairs,
        "<do>save<k>sync</k><v>TRUE</v><k>size</k><v>\"5\"</v><k>tags</k><v>['a', None]</v></do>",
        r#"@save{"sync": true, "size": 5, "tags": ["a", null]};"#,
    ),
    (
        Pairs,
        "<do>save<k>note</k><v>7</v><k>new</k><v>[7]</v><k>size</k><v></v><k>path</k><v>null</v></do>",
        r#"@save{"note": "7", "new": [7], "path": "null"};"#,
    ),
    (
        Pairs,
        "<do>save<k>note</k><v>None</v><k>size</k><v>many</v></do>",
        r#"@save{"note": null, "size": "many"};"#,
    ),
    (
        JSON,
        "<tool_call>{\"name\": \"save\", \"arguments\": {'path': 'a\nb', body: \"\\d\\'\", \"sync\": True,}}",
        r#"@save{"path": "a\nb", "body": "\\d'", "sync": true};"#,
    ),
    (JSON, r#"<tool_call>{"name": "save", "arguments": "{\"a\":1}"}"#, "@save{\"a\":1};"),
    (XML, r#"<tool_call>{"name": "save", "arguments": {"size": 4}}</tool_call>"#, r#"@save{"size": 4};"#),
    (XML, "<function=save>\n{\"size\": 4}\n</function>", r#"@save{"size": 4};"#),
    (Quoted, "<do>call:save(path=\"a\",body:hi there)</do>", r#"@save{"path":"a","body":"hi there"};"#),
];

#[test]
fn other_spellings_of_a_value_become_json_of_the_schemas_type() {
    check(SPELLINGS, true);
}

const UNFINISHED: &[Case] = &[
    (
        JSON,
        "<tool_call>{\"name\": \"save\", \"arguments\": {\"size\": 1\n</tool_call>",
        "@save{\"size\": 1\n;",
    ),
    (
        JSON,
        "<tool_call>{\"name\": \"save\", \"arguments\": {\"size\": 1 + 1}}</tool_call>",
        "@save{\"size\": 1 + 1}};",
    ),
    (
        JSON,
        r#"<tool_call>{"name": "save", "path": "a"}</tool_call>"#,
        r#"<tool_call>{"name": "save", "path": "a"}</tool_call>"#,
    ),
    (Pairs, "<do>save<k>body</k><v>rm -rf /", "@save{\"body\": \"rm -rf /;"),
    (XML, "<function=save>\npath: a\n</function>", "@savepath: a\n;"),
];

#[test]
fn arguments_that_cannot_be_read_are_passed_on_and_never_completed() {
    check(UNFINISHED, true);
}

const UNMARKED: &[Case] = &[
    (JSON, "<tools>\n{\"name\": \"save\", \"arguments\": {}}\n</tools>", "@save{};"),
    (JSON, "<tool_call>```json\n{\"name\": \"save\", \"arguments\": {}}\n```</tool_call>", "@save{};"),
    (JSON, "{\"name\": \"save\", \"arguments\": {}}\n</tool_call>", "@save{};"),
    (JSON, r#"{"name": "save", "arguments": {"size": 4}}"#, r#"@save{"size":4};"#),
    (
        XML,
        "```json\n[{\"name\": \"save\", \"parameters\": {}}, {\"arguments\": {}, \"name\": \"save\"}]\n```\n",
        "@save{};@save{};",
    ),
    (JSON, r#"{"name": "save", "arguments": {}} is how."#, r#"{"name": "save", "arguments": {}} is how."#),
    (JSON, r#"Like {"name": "save", "arguments": {}}"#, r#"Like {"name": "save", "arguments": {}}"#),
    (JSON, r#"{"name": "Ada", "arguments": {}}"#, r#"{"name": "Ada", "arguments": {}}"#),
    (BARE, r#"{"name": "Ada", "parameters": {}}"#, r#"{"name": "Ada", "parameters": {}}"#),
    (JSON, r#"{"name": "save"}"#, r#"{"name": "save"}"#),
    (
        HARMONY,
        r#"<|channel|>final<|message|>{"name": "save", "arguments": {}}"#,
        r#"{"name": "save", "arguments": {}}"#,
    ),
];

#[test]
fn json_without_markers_is_a_call_if_it_names_an_offered_tool_and_is_all_of_the_reply() {
    check(UNMARKED, true);
}

#[test]
fn a_reply_that_is_cut_anywhere_shows_no_marker_and_completes_no_call() {
    for (style, text, whole) in WELL_FORMED.iter().filter(|(.., whole)| whole.contains('@')) {
        let format = format_of(*style);
        for end in (0..text.len()).filter(|end| text.is_char_boundary(*end)) {
            let cut = outline(parser(&format, ReplyStart::Free), [&text[..end]], false);
            // A lone bracket may be no marker.
            assert!(
                whole.starts_with(cut.trim_end_matches(['<', '[', '{']).trim_end()),
                "{:?} gives {cut:?}",
                &text[..end]
            );
        }
    }
}

#[test]
fn a_string_is_given_out_before_it_ends() {
    for (style, text) in [
        (JSON, "<tool_call>{\"name\": \"save\", \"arguments\": {\"body\": \""),
        (XML, "<function=save>\n<parameter=note>\n"),
        (Python, "<py>[save(body='"),
        (Quoted, "<do>call:save{body:<q>"),
    ] {
        let mut parser = parser(&format_of(style), ReplyStart::Free);
        parser.push(&[text, "Once upon a time there was"].concat());
        let last = std::iter::from_fn(|| parser.next()).last();
        assert!(
            matches!(&last, Some(ParseEvent::Arguments(json)) if json.ends_with("there was")),
            "{style:?}: {last:?}"
        );
    }
}

fn random_chunks<'a>(mut rest: &'a str, rng: &mut fastrand::Rng) -> Vec<&'a str> {
    let longest = rng.usize(1..30);
    let mut chunks = Vec::new();
    while !rest.is_empty() {
        let (chunk, later) = rest.split_at(rest.ceil_char_boundary(rng.usize(1..=longest)));
        chunks.push(chunk);
        rest = later;
    }
    chunks
}

#[test]
fn any_split_of_any_text_parses_the_same() {
    let cases = [WELL_FORMED, IN_THOUGHTS, LEFT_OPEN, MENTIONS, SPELLINGS, UNFINISHED, UNMARKED].concat();
    let formats = Vec::from_iter(cases.iter().map(|(style, ..)| format_of(*style)));
    let mut rng = fastrand::Rng::with_seed(7);
    for round in 0..6000 {
        let format = &formats[round % cases.len()];
        let mut text = cases[round % cases.len()].1.to_owned();
        // Stretches of other replies, or long ones of one character, in place of a part of this one.
        for _ in 0..rng.usize(0..3) {
            let other = cases[rng.usize(..cases.len())].1;
            let mut stretch = |text: &str| {
                let start = text.floor_char_boundary(rng.usize(..=text.len()));
                start..text.floor_char_boundary(start + rng.usize(..40))
            };
            let (place, part) = (stretch(&text), &other[stretch(other)]);
            let run = rng.choice([" ", "x", "é"]).unwrap().repeat(rng.usize(60..300));
            text.replace_range(place, if rng.u8(..8) == 0 { &run } else { part });
        }
        let is_whole = rng.u8(..4) > 0;
        let split = outline(parser(format, ReplyStart::Free), random_chunks(&text, &mut rng), is_whole);
        assert_eq!(split, outline(parser(format, ReplyStart::Free), [&text[..]], is_whole), "{text:?}");
    }
}

#[test]
fn any_arguments_that_are_written_are_read_back() {
    let mut rng = fastrand::Rng::with_seed(8);
    let parts = ["a", " ", "\n", "\"", "'", "\\", "é", "<", ">", "{", "}", "]", ")", ",", ":", "4", "null"];
    for style in [JSON, XML, BARE, LIST, HARMONY, Python, Quoted, Pairs] {
        let format = format_of(style);
        let syntax = &format.description.calls[0];
        for _ in 0..300 {
            let mut text = || String::from_iter((0..rng.usize(..8)).map(|_| parts[rng.usize(..parts.len())]));
            let arguments =
                json!({"path": text(), "tags": [text(), {"a": 1.5}], "body": text(), "size": rng.i64(..)});
            let written = syntax.write_calls([("save", syntax.arguments.write(&arguments))]);
            let read = outline(parser(&format, ReplyStart::Free), random_chunks(&written, &mut rng), true);
            let json = read.strip_prefix("@save").and_then(|read| read.strip_suffix(';')).expect(&read);
            assert_eq!(
                serde_json::from_str::<Value>(json).ok(),
                Some(arguments),
                "{written:?} gives {read:?}"
            );
        }
    }
}
