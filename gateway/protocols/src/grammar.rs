//! Structured output, in OpenAI's spelling and in those of other servers.

use roundhouse_api::{Constraint, Error, Grammar};
use serde_json::{Value, json};

use crate::decode_context::DecodeContext;
use crate::fields::{Field, Fields};
use crate::json::parse_json;

const MAX_CHOICES: usize = 16_384;
/// Of a schema that comes as a string, and so was not counted with the body.
const MAX_TEXT_BYTES: usize = 1 << 20;
const NO_EBNF: &str =
    "engines share no language for grammars; send a JSON schema, a regex or a list of choices";

/// Decodes one field that asks for structured output.
type Reader = fn(Field) -> Result<Grammar, Error>;

/// Whichever of its fields a chat or completion request has.
pub(crate) fn requested(
    fields: &mut Fields,
    context: &mut DecodeContext,
) -> Result<Option<Constraint>, Error> {
    let mut found = Vec::from_iter(
        fields.get("response_format", |field| format(field, "response_format", context))?.flatten(),
    );
    let readers: [(_, Reader); 5] = [
        ("guided_json", schema),
        ("guided_regex", regex),
        ("guided_choice", choices),
        ("json_schema", schema),
        ("regex", regex),
    ];
    for (name, read) in readers {
        let field = fields.take(name).filter(|field| field.value != "");
        found.extend(field.map(read).transpose()?.map(|grammar| Constraint::new(grammar, name)));
    }
    if let Some(mut inner) =
        fields.take("structured_outputs").filter(|field| field.value != "").map(Field::object).transpose()?
    {
        let readers: [(_, Reader); 3] = [("json", schema), ("regex", regex), ("choice", choices)];
        let mut grammars = Vec::from_iter(inner.flag("json_object")?.then_some(Grammar::Object));
        for (name, read) in readers {
            grammars.extend(inner.get(name, read)?);
        }
        found.extend(grammars.into_iter().map(|grammar| Constraint::new(grammar, "structured_outputs")));
        ["grammar", "structural_tag"].into_iter().try_for_each(|name| inner.refuse(name, &[], NO_EBNF))?;
        inner.finish(&mut context.unknown);
    }
    // Ignoring one would pass off free text as constrained.
    ["guided_grammar", "grammar", "ebnf"]
        .into_iter()
        .try_for_each(|name| fields.refuse(name, &[json!("")], NO_EBNF))?;
    match &found[..] {
        [first, second, ..] => Err(Error::invalid(
            second.param,
            format!("gives a second form for the reply, after `{}`", first.param),
        )),
        _ => Ok(found.pop()),
    }
}

/// An object with a `type`: OpenAI's `response_format` and `text.format`, Anthropic's `format`, or TGI's `grammar`.
pub(crate) fn format(
    field: Field,
    param: &'static str,
    context: &mut DecodeContext,
) -> Result<Option<Constraint>, Error> {
    let mut fields = field.object()?;
    let kind = fields
        .require("type")?
        .one_of(&["text", "json_object", "json_schema", "json", "regex"].map(|kind| (kind, kind)))?;
    let mut constraint = Constraint::new(Grammar::Object, param);
    let grammar = match kind {
        "text" => None,
        "regex" => Some(regex(fields.take("regex").map_or_else(|| fields.require("value"), Ok)?)?),
        "json_schema" => {
            // Responses and Messages have its fields beside the type.
            let mut inner =
                fields.take("json_schema").or(fields.take("value")).map(Field::object).transpose()?;
            let holder = inner.as_mut().unwrap_or(&mut fields);
            for name in ["name", "description"] {
                constraint
                    .label
                    .extend(holder.get(name, Field::string)?.map(|text| (name.into(), text.into())));
            }
            constraint
                .label
                .extend(holder.get("strict", Field::boolean)?.map(|strict| ("strict".into(), strict.into())));
            let grammar = schema(holder.require("schema")?)?;
            inner.into_iter().for_each(|inner| inner.finish(&mut context.unknown));
            Some(grammar)
        }
        _ => Some(fields.take("value").or(fields.take("schema")).map_or(Ok(Grammar::Object), schema)?),
    };
    fields.finish(&mut context.unknown);
    Ok(grammar.map(|grammar| Constraint { grammar: grammar.into(), ..constraint }))
}

pub(crate) fn schema(field: Field) -> Result<Grammar, Error> {
    let wrong = field.wrong("a JSON Schema: an object, or a string of up to 1 MiB that holds one");
    let schema = match field.value {
        Value::String(text) if text.len() <= MAX_TEXT_BYTES => {
            parse_json(text.as_bytes()).unwrap_or_default()
        }
        other => other,
    };
    if schema.is_object() { Ok(Grammar::Schema(schema)) } else { Err(wrong) }
}

fn regex(field: Field) -> Result<Grammar, Error> {
    field.string().map(Grammar::Regex)
}

fn choices(field: Field) -> Result<Grammar, Error> {
    field.list(1..=MAX_CHOICES, Field::string).map(Grammar::Choice)
}
