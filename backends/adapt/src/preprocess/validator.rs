//! Checks that a finished text has the format that was asked for. No engine is trusted to have enforced it.

use std::collections::HashMap;

use jsonschema::error::ValidationErrorKind;
use jsonschema::{PatternOptions, Validator};
use regex::{Regex, RegexBuilder};
use roundhouse_api::{Constraint, Error, ErrorKind, Grammar};
use serde_json::Value;

/// The largest schema, regex, or list of choices, as it is written.
const MAX_BYTES: usize = 1 << 20;
/// Values in a schema once each reference stands for its target.
const MAX_EXPANDED: usize = 1_000_000;
/// The deepest nesting of objects and references in a schema.
const MAX_DEPTH: usize = 256;
const MAX_COMPILED_REGEX: usize = 16 << 20;

/// Checks a text against one grammar of a request.
pub(crate) struct OutputValidator {
    param: &'static str,
    rule: Rule,
}

/// A grammar, compiled for validation.
enum Rule {
    Object,
    Schema(Box<Validator>),
    Regex(Regex),
    Choice(Vec<String>),
}

impl OutputValidator {
    /// This can be slow.
    pub(crate) fn new(constraint: &Constraint) -> Result<Self, Error> {
        let param = constraint.param;
        let bad = |what: &str, cause: String| Error::invalid(param, format!("has {what}: {cause:.500}"));
        let within = |bytes: usize| match bytes <= MAX_BYTES {
            true => Ok(()),
            false => Err(Error::invalid(param, format!("has a grammar of over {MAX_BYTES} bytes"))),
        };
        let rule = match &*constraint.grammar {
            Grammar::Object => Rule::Object,
            Grammar::Choice(choices) => {
                within(choices.iter().map(String::len).sum())?;
                Rule::Choice(choices.clone())
            }
            Grammar::Regex(source) => {
                within(source.len())?;
                // By itself too, since its own brackets could close ours.
                let build = |source: &str| RegexBuilder::new(source).size_limit(MAX_COMPILED_REGEX).build();
                let whole = build(source).and_then(|_| build(&format!(r"\A(?:{source})\z")));
                Rule::Regex(whole.map_err(|error| match error {
                    regex::Error::CompiledTooBig(_) => bad("a regex that is too large", error.to_string()),
                    _ => bad("a regex that is not valid", error.to_string()),
                })?)
            }
            Grammar::Schema(schema) => {
                within(schema.to_string().len())?;
                expand(schema, schema, 0, &mut HashMap::new()).ok_or_else(|| {
                    let limits = format!("over {MAX_EXPANDED} values, or over {MAX_DEPTH} levels");
                    bad(
                        "a schema that is too large",
                        format!("with its references filled in it has {limits}"),
                    )
                })?;
                let patterns =
                    PatternOptions::fancy_regex().backtrack_limit(100_000).size_limit(MAX_COMPILED_REGEX);
                let options =
                    jsonschema::options().should_validate_formats(false).with_pattern_options(patterns);
                let validator = options.build(&roundhouse_api::schema::portable(schema));
                Rule::Schema(
                    validator.map_err(|error| bad("a schema that is not valid", error.to_string()))?.into(),
                )
            }
        };
        Ok(Self { param, rule })
    }

    /// Whether `object` fits the schema, but for required members that it does not have yet.
    pub(crate) fn allows_members(&self, object: &Value) -> bool {
        let Rule::Schema(validator) = &self.rule else { return false };
        validator.iter_errors(object).all(|error| {
            matches!(error.kind(), ValidationErrorKind::Required { .. })
                && error.instance_path().as_str().is_empty()
        })
    }

    /// The error is logged, so it quotes nothing of the text.
    pub(crate) fn verify(&self, text: &str) -> Result<(), Error> {
        let json = || serde_json::from_str::<Value>(text);
        let fault = match &self.rule {
            Rule::Object if json().is_ok_and(|value| value.is_object()) => return Ok(()),
            Rule::Object => "is not a JSON object",
            Rule::Schema(validator) => match json() {
                Ok(value) if validator.is_valid(&value) => return Ok(()),
                Ok(_) => "does not fit the schema",
                Err(_) => "is not JSON",
            },
            Rule::Regex(regex) if regex.is_match(text) => return Ok(()),
            Rule::Regex(_) => "does not match the regex",
            Rule::Choice(choices) if choices.iter().any(|choice| choice == text) => return Ok(()),
            Rule::Choice(_) => "is none of the choices",
        };
        Err(unmet(self.param, format!("what it wrote {fault}")))
    }
}

pub(crate) fn unmet(param: &str, how: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::InvalidOutput, format!("this model's engine did not keep to `{param}`: {how}"))
        .about(param)
}

/// The size of a schema once its references are replaced by their targets.
#[derive(Clone, Copy)]
struct Extent {
    values: usize,
    levels: usize,
    /// It leads back to a reference that it is within. Such a target counts once, however often it is named.
    recurs: bool,
}

/// Measures `value` with its references filled in. `None` if it is over a limit.
fn expand<'a>(
    value: &'a Value,
    root: &'a Value,
    depth: usize,
    known: &mut HashMap<&'a str, Extent>,
) -> Option<Extent> {
    if depth >= MAX_DEPTH {
        return None;
    }
    let mut whole = Extent { values: 1, levels: 1, recurs: false };
    let items = value.as_array().into_iter().flatten().map(|item| ("", item));
    for (key, item) in
        items.chain(value.as_object().into_iter().flatten().map(|(key, item)| (key.as_str(), item)))
    {
        let part = match (key, item.as_str()) {
            ("$defs" | "definitions", _) => continue,
            ("$ref", Some(reference)) if let Some(part) = known.get(reference) => *part,
            ("$ref", Some(reference)) => {
                known.insert(reference, Extent { values: 1, levels: 1, recurs: true });
                let target = reference.strip_prefix('#').and_then(|pointer| root.pointer(pointer));
                let part = expand(target.unwrap_or(item), root, depth + 1, known)?;
                known.insert(reference, Extent { values: if part.recurs { 1 } else { part.values }, ..part });
                part
            }
            _ => expand(item, root, depth + 1, known)?,
        };
        whole.values += part.values;
        whole.levels = whole.levels.max(1 + part.levels);
        whole.recurs |= part.recurs;
        if whole.values > MAX_EXPANDED || whole.levels > MAX_DEPTH {
            return None;
        }
    }
    Some(whole)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn check(grammar: Grammar) -> Result<OutputValidator, Error> {
        OutputValidator::new(&Constraint::new(grammar, "format"))
    }

    #[test]
    fn a_text_passes_only_if_all_of_it_has_the_form() {
        let list = json!({"anyOf": [{"type": "null"}, {"type": "array", "items": {"$ref": "#"}}]});
        for (grammar, good, bad) in [
            (Grammar::Object, " {}\n", "[]"),
            (Grammar::Schema(list), "[[null]]", "[[1]]"),
            (Grammar::Regex("a|ab".into()), "ab", "ab\n"),
            (Grammar::Choice(vec!["a".into()]), "a", "a "),
        ] {
            let check = check(grammar).unwrap();
            assert_eq!(
                (check.verify(good), check.verify(bad).unwrap_err().kind),
                (Ok(()), ErrorKind::InvalidOutput)
            );
        }
    }

    #[test]
    fn a_schema_whose_parts_all_name_each_other_is_small() {
        let any = json!({"anyOf": Value::from_iter((0..20).map(|kind| json!({"$ref": format!("#/$defs/{kind}")})))});
        let node =
            |kind: usize| json!({"type": "object", "properties": {"kind": {"const": kind}, "of": any}});
        let kinds = Value::from_iter((0..20).map(|kind| (kind.to_string(), node(kind))));
        let check = check(Grammar::Schema(json!({"$ref": "#/$defs/0", "$defs": kinds}))).unwrap();
        assert!(
            check.verify(r#"{"of": {"kind": 19}}"#).is_ok()
                && check.verify(r#"{"of": {"kind": 20}}"#).is_err()
        );
    }

    #[test]
    fn a_grammar_that_is_wrong_or_without_bounds_is_refused() {
        let twice = |level: usize| json!({"$ref": format!("#/$defs/{}", level + 1)});
        let levels = Value::from_iter(
            (0..40).map(|level| (level.to_string(), json!({"allOf": [twice(level), twice(level)]}))),
        );
        for (grammar, cause) in [
            (Grammar::Schema(json!({"$ref": "#/$defs/0", "$defs": levels})), "too large"),
            (Grammar::Schema(json!({"$ref": "schemas/other.json"})), "not valid"),
            (Grammar::Schema(json!({"type": "text"})), "not valid"),
            (Grammar::Regex("a)|(b".into()), "not valid"),
            (Grammar::Regex(r"\w{9999}".into()), "too large"),
            (Grammar::Choice(vec!["a".repeat(MAX_BYTES + 1)]), "bytes"),
        ] {
            let error = check(grammar).err().unwrap();
            assert!(error.kind == ErrorKind::Invalid && error.message.contains(cause), "{error}");
        }
    }
}
