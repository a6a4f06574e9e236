//! Writes calls as a description says: the start of a call that the model must make, and whole calls for a
//! template that cannot write them.

use serde_json::{Map, Value};

use super::marker::{ID, INDEX, KEY, NAME, TYPE};
use super::{ArgumentStyle, CallSyntax, LiteralStyle, TaggedStyle};

impl CallSyntax {
    /// The text of a turn's call number `place`, up to its arguments.
    pub(crate) fn write_head(&self, name: &str, place: usize) -> String {
        let opening = if place == 0 { &self.opening[..] } else { "" };
        self.fill(&[opening, &self.head].concat(), place).replace(NAME, name)
    }

    /// The text of a turn's first call, up to the tool's name.
    pub(crate) fn write_until_name(&self) -> String {
        let head = self.write_head(NAME, 0);
        head.split(NAME).next().unwrap_or_default().to_owned()
    }

    pub(crate) fn write_tail(&self, name: &str, place: usize) -> String {
        self.fill(&self.tail, place).replace(NAME, name)
    }

    /// All the calls of a turn, each given as a name and its arguments' text.
    pub(crate) fn write_calls<'a>(&self, calls: impl IntoIterator<Item = (&'a str, String)>) -> String {
        let written = calls.into_iter().enumerate().map(|(place, (name, arguments))| {
            [self.write_head(name, place), arguments, self.write_tail(name, place)].concat()
        });
        Vec::from_iter(written).join(self.separator.as_deref().unwrap_or("\n")) + &self.closing
    }

    /// Ids have nine characters, which is all that some models have seen.
    fn fill(&self, marker: &str, place: usize) -> String {
        marker.replace(ID, &format!("call{place:05}")).replace(INDEX, &(self.first_index + place).to_string())
    }
}

impl ArgumentStyle {
    pub(crate) fn write(&self, arguments: &Value) -> String {
        match (self, arguments) {
            (Self::Literal(style), Value::Object(arguments)) if style.is_python => {
                style.write_python(arguments)
            }
            (Self::Literal(style), _) if !style.is_python => style.write_quoted(arguments),
            (Self::Tagged(style), Value::Object(arguments)) => {
                let pairs = arguments.iter().map(|(key, value)| style.write_argument(key, value));
                Vec::from_iter(pairs).join(&style.separator)
            }
            _ => arguments.to_string(),
        }
    }
}

impl LiteralStyle {
    fn write_python(&self, arguments: &Map<String, Value>) -> String {
        let pairs = arguments.iter().map(|(key, value)| match value {
            Value::String(text) if !self.has_escapes => format!("{key}={0}{text}{0}", self.quote),
            _ => format!("{key}={value}"),
        });
        format!("({})", Vec::from_iter(pairs).join(", "))
    }

    fn write_quoted(&self, value: &Value) -> String {
        match value {
            Value::String(text) => format!("{0}{text}{0}", self.quote),
            Value::Array(items) => {
                format!("[{}]", Vec::from_iter(items.iter().map(|item| self.write_quoted(item))).join(","))
            }
            Value::Object(members) => {
                let pairs = members.iter().map(|(key, item)| format!("{key}:{}", self.write_quoted(item)));
                format!("{{{}}}", Vec::from_iter(pairs).join(","))
            }
            _ => value.to_string(),
        }
    }
}

impl TaggedStyle {
    fn write_argument(&self, key: &str, value: &Value) -> String {
        let (kind, text) = match value {
            Value::String(text) => ("string", text.clone()),
            Value::Number(_) => ("number", value.to_string()),
            Value::Bool(_) => ("boolean", value.to_string()),
            Value::Array(_) => ("array", value.to_string()),
            Value::Object(_) => ("object", value.to_string()),
            Value::Null => ("null", value.to_string()),
        };
        let open = self.open.replace(TYPE, self.type_word(kind).unwrap_or(kind));
        [open.replace(KEY, key), text, self.close.replace(KEY, key)].concat()
    }

    pub(crate) fn type_word(&self, kind: &str) -> Option<&str> {
        self.type_words.iter().find(|(other, _)| *other == kind).map(|(_, word)| &word[..])
    }
}
