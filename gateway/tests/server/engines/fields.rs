//! Checks on a request's fields. Lists of names are written as words.

use serde_json::{Value, json};

use super::errors::{Answer, Halt, require};

/// A field, with its least and greatest value.
pub type Range = (&'static str, f64, f64);
pub const ABOVE_ZERO: f64 = f64::MIN_POSITIVE;
pub const ANY: f64 = f64::INFINITY;
pub const PENALTIES: [Range; 2] = [("presence_penalty", -2.0, 2.0), ("frequency_penalty", -2.0, 2.0)];

const INTEGERS: &str = "max_tokens max_completion_tokens max_new_tokens min_tokens min_new_tokens n seed \
    sampling_seed top_k top_logprobs top_logprobs_num top_n_tokens logprob_start_len n_predict n_probs";
const NUMBERS: &str =
    "temperature top_p min_p presence_penalty frequency_penalty repetition_penalty repeat_penalty";
const FLAGS: &str = "stream echo ignore_eos detokenize raw shift details do_sample return_logprob";

pub fn listed(names: &str, name: &str) -> bool {
    names.split_whitespace().any(|listed| listed == name)
}

/// Checks the types of the fields on which all engines agree.
pub fn well_formed(fields: &Value) -> Answer {
    let fields = fields.as_object().ok_or_else(|| Halt::Malformed("expected a JSON object".into()))?;
    let wrong = fields.iter().filter(|(_, value)| !value.is_null()).find(|(name, value)| {
        listed(INTEGERS, name) && !(value.is_i64() || value.is_u64())
            || listed(NUMBERS, name) && !value.is_number()
            || listed(FLAGS, name) && !value.is_boolean()
    });
    wrong.map_or(Ok(()), |(name, value)| Err(Halt::Malformed(format!("{name}: invalid type: {value}"))))
}

pub fn shaped(holds: bool, message: &str) -> Answer {
    if holds { Ok(()) } else { Err(Halt::Malformed(message.into())) }
}

/// The first field that none of `known` lists.
pub fn unknown<'a>(fields: &'a Value, known: &[&str]) -> Option<&'a String> {
    fields.as_object()?.keys().find(|name| !known.iter().any(|names| listed(names, name)))
}

pub fn within(fields: &Value, ranges: &[Range]) -> Answer {
    ranges.iter().try_for_each(|&(name, least, most)| {
        let value = &fields[name];
        let from = if least == ABOVE_ZERO { "(0".to_owned() } else { format!("[{least}") };
        let holds = value.as_f64().is_none_or(|value| (least..=most).contains(&value));
        require(holds, format!("{name} must be in {from}, {most}], got {value}."))
    })
}

/// `defaults`, overlaid with the fields that are named and not null. `ours=theirs` renames one.
pub fn pick(mut defaults: Value, fields: &Value, names: &str) -> Value {
    for name in names.split_whitespace() {
        let (ours, theirs) = name.split_once('=').unwrap_or((name, name));
        if !fields[theirs].is_null() {
            defaults[ours] = fields[theirs].clone();
        }
    }
    defaults
}

/// The items of a list, or the one value that stands for a list.
pub fn items(value: &Value) -> &[Value] {
    match value {
        Value::Null => &[],
        Value::Array(items) => items,
        one => std::slice::from_ref(one),
    }
}

pub fn count(value: &Value) -> Option<usize> {
    value.as_u64().map(|count| count as usize)
}

/// Where `wanted`, how many alternatives each logprob is to come with.
pub fn alternatives(wanted: &Value, number: &Value) -> Value {
    json!((wanted == true).then(|| count(number).unwrap_or(0)))
}
