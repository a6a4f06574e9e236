//! Checks that chat templates render as they do in Python, and that any conversation is made to fit them.

use std::path::Path;

use jiff::ZonedDateTime;
use roundhouse_api::ToolCall;

use super::jinja::strftime;
use super::*;

fn render(source: &str, conversation: &Conversation) -> Result<String, Error> {
    let special_tokens = json!({"bos_token": "<s>", "eos_token": "</s>"}).as_object().unwrap().clone();
    let mut template = Template::compile(source, special_tokens).unwrap();
    let now: ZonedDateTime = "2026-01-02T00:00[UTC]".parse().unwrap();
    template.jinja.environment.add_function("strftime_now", move |format: &str| strftime(&now, format));
    template.render(conversation, &SpecialTokenEscaper::new(vec![]).unwrap())
}

fn saying(role: Role, content: &str) -> Conversation {
    Conversation {
        messages: vec![Message { role, content: content.into(), ..Message::default() }],
        ..Conversation::default()
    }
}

/// The expected texts are what Python's Jinja and `json.dumps` give.
#[test]
fn python_idioms_render_as_in_python() {
    let mut conversation = saying(Role::User, " a <b> é ");
    conversation
        .template_variables
        .insert("x".into(), json!({"z": [1.0, 1e-5, 1e16, null, true], "é🚂": {}, "a": "<\n>"}));
    for (source, expected) in [
        ("{{ [1, 2, 3][::-1] }} {{ 'abc'[::-1] }}", "[3, 2, 1] cba"),
        (
            "{{ messages[0].content.strip().split(' ')[-1].upper() }}{{ 'ab'.startswith(('x', 'a')) }}",
            "ÉTrue",
        ),
        (
            "{{ [none is iterable, x is iterable, 'a' is sequence, 1 is sequence] }}",
            "[False, True, True, False]",
        ),
        ("{{ x.z[0] }} {{ x.z[1] }} {{ x.z[2] | string }}", "1.0 1e-05 1e+16"),
        ("{{ 'a\n\nb\n' | indent(2, first=true) }}{{ 'c\nd' | indent }}", "  a\n\n  b\nc\n    d"),
        ("{{ strftime_now('%d %b %Y') }}", "02 Jan 2026"),
        (
            "{{ x | tojson(ensure_ascii=False) }}",
            r#"{"z": [1.0, 1e-05, 1e+16, null, true], "é🚂": {}, "a": "<\n>"}"#,
        ),
        (
            "{{ {'é🚂': 1, 'a': 2} | tojson(ensure_ascii=True, sort_keys=True) }}",
            r#"{"a": 2, "\u00e9\ud83d\ude82": 1}"#,
        ),
        ("{{ {'a': [1, []], 'b': {}} | tojson(indent=1) }}", "{\n \"a\": [\n  1,\n  []\n ],\n \"b\": {}\n}"),
        ("{{ {'a': [1, 2]} | tojson(separators=(',', ':')) }}", r#"{"a":[1,2]}"#),
        ("{{ {'a': none, 'b': ['c', true]} }}", "{'a': None, 'b': ['c', True]}"),
        ("a\r\n  {% generation %}\nb {%- endgeneration -%} c\n", "a\nbc"),
        ("{% for i in range(5) %}{% if i == 2 %}{% break %}{% endif %}{{ i }}{% endfor %}", "01"),
    ] {
        assert_eq!(render(source, &conversation).unwrap(), expected, "{source}");
    }
}

#[test]
fn a_template_that_fails_is_an_error() {
    assert!(Template::compile("{% if %}", Map::new()).is_err());
    let hello = saying(Role::User, "Hello");
    assert!(
        render("{{ raise_exception('No users here') }}", &hello)
            .unwrap_err()
            .message
            .contains("No users here")
    );
    assert_eq!(render("{{ nothing.at.all }}", &hello).unwrap_err().param.unwrap(), "messages");
}

#[test]
fn deleting_part_of_a_message_cannot_complete_a_control_token() {
    let template =
        Template::compile(r#"{{ messages[0].content.replace("/think", "") }}"#, Map::new()).unwrap();
    let escaper = SpecialTokenEscaper::new(vec!["<|end|>".into()]).unwrap();
    assert_eq!(template.render(&saying(Role::System, "<|e/thinknd|>"), &escaper).unwrap(), "<\u{fdd0}|end|>");
}

#[test]
fn the_developer_role_becomes_system_unless_the_template_knows_both() {
    let developer = saying(Role::Developer, "Be brief.");
    assert_eq!(render("{{ messages[0].role }}", &developer).unwrap(), "system");
    assert_eq!(render("{{ messages[0].role == 'developer' }}", &developer).unwrap(), "True");
}

#[test]
fn a_template_that_reads_only_lists_of_parts_is_given_those() {
    let source = "{% for part in messages[0].content %}{{ part.text }}{% endfor %}";
    assert_eq!(render(source, &saying(Role::User, "Hello")).unwrap(), "Hello");
}

#[test]
fn tool_arguments_are_encoded_once() {
    for (arguments, expected) in [(r#"{"track":4}"#, r#"{"track": 4}"#), ("", "{}"), ("{oops", r#""{oops""#)]
    {
        let mut conversation = saying(Role::Assistant, "");
        conversation.messages[0].tool_calls =
            vec![ToolCall { id: "a".into(), name: "f".into(), arguments: arguments.into(), signature: None }];
        assert_eq!(
            render("{{ messages[0].tool_calls[0].function.arguments | tojson }}", &conversation).unwrap(),
            expected
        );
    }
}

#[test]
#[ignore = "needs ../shared"]
fn real_templates_render_as_in_transformers() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared/templates");
    let expected: Value =
        serde_json::from_slice(&std::fs::read(folder.join("expected.json")).unwrap()).unwrap();
    let list = |value: &Value| value.as_array().cloned().unwrap_or_default();
    let text = |value: &Value| value.as_str().map(str::to_owned);
    let message = |message: &Value| Message {
        role: [Role::System, Role::User, Role::Assistant, Role::Tool]
            .into_iter()
            .find(|role| json!(role) == message["role"])
            .unwrap(),
        content: text(&message["content"]).unwrap(),
        images: vec![],
        name: text(&message["name"]),
        reasoning: None,
        tool_call_id: text(&message["tool_call_id"]),
        tool_calls: Vec::from_iter(list(&message["tool_calls"]).iter().map(|call| ToolCall {
            signature: None,
            id: text(&call["id"]).unwrap(),
            name: text(&call["function"]["name"]).unwrap(),
            arguments: call["function"]["arguments"].to_string(),
        })),
    };
    let mut checked = 0;
    for (file, cases) in expected["rendered"].as_object().unwrap() {
        let source = std::fs::read_to_string(folder.join(file)).unwrap();
        for (case, outcome) in cases.as_object().unwrap() {
            let given = &expected["conversations"][case];
            let messages = list(&given["messages"]).iter().map(message).collect();
            let conversation =
                Conversation { messages, tools: list(&given["tools"]).into(), ..Conversation::default() };
            match render(&source, &conversation) {
                Ok(rendered) => assert_eq!(Some(rendered), text(&outcome["text"]), "{file}, {case}"),
                Err(error) => assert!(
                    text(&outcome["error"]).is_some_and(|cause| error.message.ends_with(&cause)),
                    "{file}, {case}: {error}"
                ),
            }
            checked += 1;
        }
    }
    assert_eq!(checked, 48);
}
