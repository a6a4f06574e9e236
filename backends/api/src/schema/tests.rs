//! Checks that relaxing a schema takes out what no grammar has, and nothing else.

use super::*;

#[test]
fn a_pattern_loses_its_assertions_and_keeps_the_rest() {
    for (source, regular) in [
        (r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$", Some(r"^[+-]?0*\d*\.?\d*$")),
        (r"^(?=.*([)(]|\)))(?<!é).{8,}$", Some("^.{8,}$")),
        (r"^[(?=]\(?=a$", Some(r"^[(?=]\(?=a$")),
        (r"\bred\b", Some("red")),
        (r"(?i)^a$|(^b$)", Some(r"(?i)^a$|(^b$)")),
        (r"^(a$|b)c?$", Some("^(a|b)c?$")),
        (r"^(a)\1$", None),
    ] {
        assert_eq!(enforceable(&json!({"pattern": source}))["pattern"].as_str(), regular, "{source}");
    }
}

#[test]
fn keywords_are_dropped_from_subschemas_and_not_from_names_or_data() {
    let schema = |list: Value| json!({"properties": {"not": {"const": {"if": 1}}, "if": {"not": {}}}, "$defs": {"contains": {"items": [list]}}});
    let unique = json!({"minItems": 1, "uniqueItems": true, "if": {}, "then": {}});
    assert_eq!(enforceable(&schema(unique)), schema(json!({"minItems": 1})));
}

#[test]
fn what_is_left_refuses_no_value_that_the_schema_takes() {
    let named = json!({"patternProperties": {"^(?!x)": {"type": "null"}}, "additionalProperties": false});
    assert_eq!(enforceable(&named), json!({}));
    let either = json!({"oneOf": [{"pattern": "^(?=a)"}, {"pattern": "^(?!a)"}]});
    assert_eq!(enforceable(&either), json!({"anyOf": [{"pattern": "^"}, {"pattern": "^"}]}));
    let plain = json!({"oneOf": [{"type": "null"}, {"pattern": "^a$"}]});
    assert_eq!(enforceable(&plain), plain);
}

#[test]
fn a_pattern_of_javascripts_or_pythons_is_respelled() {
    for (source, respelled) in [
        (r"^[\w-.]+\Z", r"^[\w\-.]+$"),
        (r"[.-\d][a-z[]\\Z", r"[.\-\d][a-z\[]\\Z"),
        (r"[^]\d-\d[[:alpha:]]é\", r"[\s\S]\d-\d[[:alpha:]]é\"),
    ] {
        assert_eq!(portable(&json!({"pattern": source}))["pattern"], respelled);
    }
}

#[test]
fn unevaluated_properties_are_additional_ones_where_no_subschema_can_evaluate_any() {
    assert_eq!(enforceable(&json!({"unevaluatedProperties": false})), json!({"additionalProperties": false}));
    assert_eq!(enforceable(&json!({"allOf": [], "unevaluatedProperties": false})), json!({"allOf": []}));
}
