//! Checks that grammars are enforced, and that a wrong or costly one is refused without holding up others.

use roundhouse_engine::GrammarState;
use serde_json::{Value, json};

use super::*;

const WORDS: [&str; 4] = ["\":", "\"}", "true", "\n\n"];
const ROWS: usize = 300;

/// Each byte, `WORDS`, and a special token.
#[derive(Debug)]
struct Bytes;

impl Vocabulary for Bytes {
    fn token_bytes(&self) -> Vec<Option<Vec<u8>>> {
        (0..=255).map(|byte| vec![byte]).chain(WORDS.map(Vec::from)).map(Some).chain([None]).collect()
    }

    fn bytes_of(&self, id: u32) -> Vec<u8> {
        self.token_bytes().swap_remove(id as usize).unwrap_or_default()
    }

    fn ids(&self, text: &str) -> Vec<u32> {
        // A tokenizer may read a special token into a text.
        text.bytes().map(|byte| if byte == b'#' { 260 } else { byte.into() }).collect()
    }
}

struct Bench {
    grammars: Grammars,
    vocabulary: Arc<dyn Vocabulary>,
}

impl Bench {
    fn new() -> Self {
        Self { grammars: Grammars::new(ROWS), vocabulary: Arc::new(Bytes) }
    }

    fn guide(&self, grammar: Grammar, salt: &str) -> Result<Box<dyn Guide>, Error> {
        let constraint =
            Constraint { vocabulary: Some(self.vocabulary.clone()), ..Constraint::new(grammar, "form") };
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        runtime.block_on(self.grammars.guide(&constraint, salt.into()))
    }

    fn takes(&self, grammar: &Grammar, text: &str) -> bool {
        let mut guide = self.guide(grammar.clone(), "").unwrap();
        let mut state = guide.fork().allow(&mut [0; ROWS.div_ceil(32)]);
        for byte in text.bytes() {
            if state == GrammarState::Complete || !allowed(&mut *guide).contains(&byte.into()) {
                return false;
            }
            state = guide.advance(byte.into());
        }
        matches!(state, GrammarState::MayEnd | GrammarState::Complete)
    }

    fn cached(&self) -> usize {
        self.grammars.tokenizer_cache(&self.vocabulary).cache.lock().unwrap().len()
    }
}

fn allowed(guide: &mut dyn Guide) -> Vec<u32> {
    let mut mask = [u32::MAX; ROWS.div_ceil(32)];
    guide.allow(&mut mask);
    (0..32 * mask.len() as u32).filter(|token| mask[*token as usize / 32] >> (token % 32) & 1 == 1).collect()
}

fn choice(choices: &[&str]) -> Grammar {
    Grammar::Choice(choices.iter().map(|choice| choice.to_string()).collect())
}

fn tagged(tag: &str) -> Value {
    json!({"type": "object", "properties": {"kind": {"const": tag, "enum": [tag]}}, "required": ["kind"]})
}

#[test]
fn each_kind_of_grammar_takes_its_own_texts_and_no_others() {
    let (bench, schema) = (Bench::new(), Grammar::Schema);
    let union = json!({"oneOf": [{"$ref": "#/$defs/a"}, {"$ref": "#/$defs/b"}], "$defs": {"a": tagged("a"), "b": tagged("b")}});
    let list =
        json!({"type": "array", "uniqueItems": false, "items": {"anyOf": [{"not": {}}, {"$ref": "#"}]}});
    let named = json!({"type": "object", "properties": {"not": {"type": "string", "format": "path"}, "format": {"format": "date"}}});
    let lenient = json!({"type": "null", "x-guidance": {"whitespace_pattern": "x"}});
    for (grammar, good, bad) in [
        (
            Grammar::Object,
            &["{}", "{\n  \"é\\u00e9\": [1, null]\n}"][..],
            &["[]", "{} ", "{\n\n}", "{\"\\ud800\":1}"][..],
        ),
        (Grammar::Regex(r"^\d{2}/a*$".into()), &["12/", "12/aa"], &["1/", "12/b"]),
        (Grammar::Regex(String::new()), &[""], &["a"]),
        (choice(&["a", "ab", "", "c.\n/\"#"]), &["a", "ab", "", "c.\n/\"#"], &["b", "c", "cc\n/\"#"]),
        (schema(json!({})), &["1", "\"\"", "[{}]"], &["", "01"]),
        (schema(json!({"type": "integer", "minimum": 7, "maximum": 70})), &["7", "70"], &["6", "71"]),
        (schema(union), &["{\"kind\":\"b\"}"], &["{\"kind\":\"c\"}"]),
        (schema(list), &["[[], [[]]]"], &["[1]"]),
        (
            schema(named),
            &["{\"not\":\"a\",\"format\":\"2020-01-31\"}"],
            &["{\"not\":1}", "{\"format\":\"a\"}"],
        ),
        (schema(lenient), &["null"], &["xnull"]),
    ] {
        good.iter().for_each(|text| assert!(bench.takes(&grammar, text), "{grammar:?} refuses {text:?}"));
        bad.iter().for_each(|text| assert!(!bench.takes(&grammar, text), "{grammar:?} takes {text:?}"));
    }
}

#[test]
fn the_rest_of_a_schema_is_enforced_where_a_keyword_cannot_be() {
    let bench = Bench::new();
    let text = |pattern: &str| json!({"type": "string", "pattern": pattern});
    let nothing = json!({"type": "null"});
    let money = r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,3}|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$)";
    for (schema, good, bad) in [
        (text(r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"), r#""-1.50""#, r#""1a""#),
        (text(money), r#""12.50""#, "12"),
        (text(r"^\w+\b$"), r#""ab""#, r#""a b""#),
        (text(r"^(a)\1$"), r#""aa""#, "1"),
        (
            json!({"type": "array", "items": nothing, "uniqueItems": true, "contains": nothing}),
            "[null]",
            "[1]",
        ),
        (json!({"type": "integer", "not": {"const": 1}, "if": {}, "then": {}}), "2", "null"),
        (json!({"oneOf": [{"type": "number"}, {"type": "integer"}]}), "1.5", "null"),
        (
            json!({"type": "object", "properties": {"a": nothing, "b": nothing}, "minProperties": 2}),
            r#"{"a":null,"b":null}"#,
            r#"{"a":1}"#,
        ),
        (
            json!({"type": "object", "patternProperties": {"^a": nothing, "b$": nothing}}),
            r#"{"ab":null}"#,
            "[]",
        ),
    ] {
        let grammar = Grammar::Schema(schema);
        assert!(bench.takes(&grammar, good) && !bench.takes(&grammar, bad), "{grammar:?}");
    }
}

#[test]
fn a_mask_has_tokens_that_span_json_tokens_and_none_that_spell_nothing() {
    let bench = Bench::new();
    let mut guide = bench.guide(Grammar::Object, "").unwrap();
    "{\"a".bytes().for_each(|byte| assert_eq!(guide.advance(byte.into()), GrammarState::Open));
    assert_eq!(Vec::from_iter(allowed(&mut *guide).into_iter().filter(|token| *token >= 0xf5)), [256, 258]);
    let mut fork = guide.fork();
    assert_eq!(
        [256, 258, 125].map(|token| fork.advance(token)),
        [GrammarState::Open, GrammarState::Open, GrammarState::Complete]
    );
    assert!(allowed(&mut *guide).contains(&97));
}

#[test]
fn dictated_text_is_split_as_the_tokenizer_splits_it() {
    let bench = Bench::new();
    let first = |text| allowed(&mut *bench.guide(choice(&[text]), "").unwrap());
    assert_eq!([first("true or not"), first("true or #1")], [[116], [258]]);
}

#[test]
fn a_model_that_wants_only_digits_still_ends_its_value() {
    let bench = Bench::new();
    for (schema, start, length) in [
        (json!({"type": "integer"}), "", 20),
        (json!({"type": "number"}), "-1.", 23),
        (json!({"type": "array"}), "[\"\\\"\", 1e-", 13),
        (json!({"type": "integer", "multipleOf": 12}), "", 14),
        (json!({"type": "string", "format": "time"}), "\"10:00:00.", 26),
        (json!({"type": "string", "format": "email"}), "\"", 167),
        (json!({"type": "string", "pattern": "^7{30}$"}), "", 32),
    ] {
        let (mut guide, mut text) = (bench.guide(Grammar::Schema(schema), "").unwrap(), start.to_owned());
        start.bytes().for_each(|byte| drop((allowed(&mut *guide), guide.advance(byte.into()))));
        let rank = |token: &u32| "7]\"Z@2468".chars().position(|c| c as u32 == *token);
        while let Some(token) = allowed(&mut *guide)
            .into_iter()
            .filter_map(|token| rank(&token).zip(Some(token)))
            .min()
            .map(|(_, token)| token)
            && text.len() < 300
        {
            text.push(token as u8 as char);
            assert_ne!(guide.advance(token), GrammarState::Stuck, "{text}");
        }
        assert_eq!(text.len(), length, "{text}");
        assert!(serde_json::from_str::<Value>(&text).is_ok(), "{text}");
    }
}

#[test]
fn a_value_nests_32_deep_and_deeper_only_where_its_schema_needs_it() {
    let bench = Bench::new();
    let nested =
        |open: &str, inner: &str, close: &str, depth| open.repeat(depth) + inner + &close.repeat(depth);
    let link = json!({"properties": {"a": {"anyOf": [{"$ref": "#"}, {"type": "null"}]}}, "type": "object"});
    let takes_links =
        |depth| bench.takes(&Grammar::Schema(link.clone()), &nested("{\"a\": ", "null", "}", depth));
    assert_eq!([32, 33].map(takes_links), [true, false]);

    let any = Grammar::Schema(json!({}));
    assert!(bench.takes(&any, &nested("[", "\"\\\"[{\"", "]", 32)));
    assert!(bench.takes(&any, &nested("[", "[], [], 1", "]", 31)));
    assert!(!bench.takes(&any, &nested("[", "\"]]\", []", "]", 32)));

    let deep = (0..40).fold(json!({}), |inner, _| json!({"type": "array", "items": inner, "minItems": 1}));
    let takes_lists = |depth| bench.takes(&Grammar::Schema(deep.clone()), &nested("[", "1", "]", depth));
    assert_eq!([40, 41].map(takes_lists), [true, false]);
    assert!(bench.takes(&Grammar::Regex(r"\[*".into()), &"[".repeat(40)));
}

#[test]
fn what_cannot_be_enforced_is_refused_with_its_cause() {
    let many = |count: usize, schema: Value| {
        Value::from_iter((0..count).map(|name| (name.to_string(), schema.clone())))
    };
    let either = json!({"properties": {"a": {"anyOf": [{"type": "object"}, {"type": "object"}]}}});
    let chain = Value::from_iter(
        (0..999).map(|link| (link.to_string(), json!({"$ref": format!("#/$defs/{}", link + 1)}))),
    );
    let bench = Bench::new();
    for (schema, cause) in [
        (json!({"$ref": "other.json"}), "no pointer"),
        (json!({"$ref": "#"}), "no text"),
        (json!({"type": "string", "pattern": "^a{1000000000}$"}), "no text"),
        (json!({"type": "integer", "minimum": 2, "maximum": 1}), "Unsatisfiable"),
        (json!({"properties": many(3000, json!(true))}), "entries"),
        (
            json!({"properties": many(2000, json!(true)), "anyOf": vec![json!({"type": "object"}); 2000]}),
            "parts",
        ),
        (json!({"allOf": vec![either; 30]}), "parts"),
        (json!({"$ref": "#/$defs/0", "$defs": chain}), "levels"),
    ] {
        let error = bench.guide(Grammar::Schema(schema), "").err().expect(cause);
        assert!(error.param.as_deref() == Some("form") && error.message.contains(cause), "{cause}: {error}");
        assert_eq!(error.kind, ErrorKind::Unsupported);
    }
}

#[test]
fn large_grammars_within_the_limits_compile() {
    let names = Vec::from_iter((0..16_384).map(|number| format!("line {number}")));
    let properties = Value::from_iter(names[..500].iter().map(|name| (name, json!({"type": "null"}))));
    let bench = Bench::new();
    for (grammar, text) in [
        (Grammar::Schema(json!({"type": "object", "properties": properties})), "{\"line 499\":null}"),
        (Grammar::Schema(json!({"type": "string", "enum": names[..5000]})), "\"line 4999\""),
        (
            Grammar::Schema(
                json!({"type": "array", "maxItems": 1u64 << 40, "items": {"maxLength": 1 << 30}}),
            ),
            "[\"a\"]",
        ),
        (Grammar::Choice(names), "line 16383"),
    ] {
        assert!(bench.takes(&grammar, text), "{text}");
    }
}

#[test]
fn the_cache_is_bounded_and_keeps_apart_salts_and_orders_of_properties() {
    let bench = Bench::new();
    let ordered = |[a, b]: [&str; 2]| {
        Grammar::Schema(json!({"properties": {a: {}, b: {}}, "required": ["a", "b"], "type": "object"}))
    };
    assert!(bench.takes(&ordered(["a", "b"]), r#"{"a":1,"b":1}"#));
    assert!(bench.takes(&ordered(["b", "a"]), r#"{"b":1,"a":1}"#));
    ["", "other", "other"].iter().for_each(|salt| drop(bench.guide(ordered(["a", "b"]), salt).unwrap()));
    assert_eq!(bench.cached(), 3);
    (0..200).for_each(|number| drop(bench.guide(choice(&[&number.to_string()]), "").unwrap()));
    assert_eq!(bench.cached(), CACHE_BYTES / LEAST_BYTES);
}

#[test]
fn slow_compilations_hold_up_neither_the_runtime_nor_a_grammar_that_is_cached() {
    let bench = Arc::new(Bench::new());
    bench.guide(Grammar::Object, "").unwrap();
    let gate = Arc::new(std::sync::Barrier::new(COMPILATIONS + 1));
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    for salt in 0..COMPILATIONS {
        let (bench, gate, salt) = (bench.clone(), gate.clone(), salt.to_string().into());
        runtime.spawn(async move {
            bench.grammars.on_compiler_thread(&salt, move || gate.wait().is_leader()).await
        });
    }
    runtime.block_on(tokio::task::yield_now());
    assert!(bench.grammars.compilations.try_acquire(&"".into(), 1).is_none());
    bench.guide(Grammar::Object, "").unwrap();
    gate.wait();
}
