//! Runs a template's source as Python's Jinja does in transformers. Models were trained on exactly that text,
//! so each way in which minijinja differs is made up for here.

use std::collections::HashSet;

use jiff::ZonedDateTime;
use minijinja::ErrorKind::{InvalidOperation, OutOfFuel};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Serde, ValueKind};
use minijinja::{AutoEscape, Environment};
use regex::Regex;
use serde_json::{Map, Value};

use super::tojson;

/// Instructions that one rendering may take: hundreds for each message of the longest conversation.
const FUEL: u64 = 50_000_000;

/// Patterns in a template's source, and what minijinja needs in their place.
const REWRITES: [(&str, &str); 5] = [
    // `{% generation %}` only marks text for training.
    (r"(\{%[-+]?\s*)generation(\s*[-+]?%\})", "${1}if true${2}"),
    (r"(\{%[-+]?\s*)endgeneration\b", "${1}endif"),
    // Lists cannot be changed here, but a namespace's can be replaced.
    (
        r"(\{%[-+]?\s*)(?:set\s+_\s*=|do)\s*(\w+\.\w+)\.append\(([^%]*)\)(\s*[-+]?%\})",
        "${1}set ${2} = ${2} + [${3}]${4}",
    ),
    (
        r"(\{%[-+]?\s*set\s+\w+\s*=\s*)(\w+\.\w+)\.pop\(0\)(\s*[-+]?%\})",
        "${1}${2}[0] %}{% set ${2} = ${2}[1:]${3}",
    ),
    // Jinja reads every line ending as a line feed.
    ("\r\n", "\n"),
];

/// A compiled template, with the tokenizer's special tokens.
pub(super) struct Jinja {
    pub(super) environment: Environment<'static>,
    special_tokens: Map<String, Value>,
    /// The variables that the template reads and may not have set itself.
    variables: HashSet<String>,
}

impl Jinja {
    pub(super) fn compile(source: &str, special_tokens: Map<String, Value>) -> anyhow::Result<Self> {
        let mut environment = Environment::new();
        environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        environment.set_auto_escape_callback(|_| AutoEscape::None);
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.set_fuel(Some(FUEL));
        environment.set_debug(false);
        // In Python `None` is not iterable, and whatever has a length and items is a sequence.
        environment
            .add_test("iterable", |value: &minijinja::Value| !value.is_none() && value.try_iter().is_ok());
        environment
            .add_test("sequence", |value: &minijinja::Value| value.is_undefined() || value.len().is_some());
        environment.set_formatter(|out, _, value| match value.as_str() {
            Some(text) => Ok(out.write_str(text)?),
            None => Ok(out.write_str(&printed(value))?),
        });
        environment.add_filter("string", |value: &minijinja::Value| printed(value));
        environment.add_filter("indent", indent);
        environment.add_filter("tojson", tojson::tojson);
        environment.add_function("raise_exception", |message: String| {
            Err::<String, _>(minijinja::Error::new(InvalidOperation, message))
        });
        environment.add_function("strftime_now", |format: &str| strftime(&ZonedDateTime::now(), format));

        let mut source = source.to_owned();
        for (pattern, replacement) in REWRITES {
            source = Regex::new(pattern)?.replace_all(&source, replacement).into_owned();
        }
        environment.add_template_owned("chat", source)?;
        let variables = environment.get_template("chat")?.undeclared_variables(false);
        Ok(Self { environment, special_tokens, variables })
    }

    pub(super) fn reads(&self, variable: &str) -> bool {
        self.variables.contains(variable)
    }

    /// `variables` is an object. The error is its cause, in the template's own words if it raised one.
    pub(super) fn render(&self, mut variables: Value) -> Result<String, String> {
        self.special_tokens.iter().for_each(|(name, token)| variables[name] = token.clone());
        // A template from before transformers had `tools` takes them as text, with the date.
        if self.reads("functions") && !self.reads("tools") && variables.get("functions").is_none() {
            let tools = variables["tools"].as_array().cloned().unwrap_or_default();
            variables["functions"] = format!("{:#}", Value::from(tools)).into();
            if variables.get("datetime").is_none() {
                variables["datetime"] =
                    strftime(&ZonedDateTime::now(), "%b %d %Y").unwrap_or_default().into();
            }
        }
        let template = self.environment.get_template("chat");
        let rendered = template.and_then(|template| template.render(Serde(&variables)));
        rendered.map_err(|error| match error.kind() {
            OutOfFuel => format!("it takes over the limit of {FUEL} steps; send fewer messages or tools"),
            kind => error.detail().map_or_else(|| kind.to_string(), str::to_owned),
        })
    }
}

/// Unlike minijinja's, this keeps a last line ending.
fn indent(
    text: String,
    width: Option<usize>,
    first: Option<bool>,
    blank: Option<bool>,
    options: Kwargs,
) -> Result<String, minijinja::Error> {
    let padding = " ".repeat(width.or(options.get("width")?).unwrap_or(4).min(tojson::MAX_INDENT));
    let indents_first = first.or(options.get("first")?).unwrap_or(false);
    let indents_blank = blank.or(options.get("blank")?).unwrap_or(false);
    let lines = text.split('\n').enumerate().map(|(place, line)| {
        let is_indented = if place == 0 { indents_first } else { indents_blank || !line.is_empty() };
        [if is_indented { &padding[..] } else { "" }, line].concat()
    });
    Ok(Vec::from_iter(lines).join("\n"))
}

fn printed(value: &minijinja::Value) -> String {
    let float =
        (value.kind() == ValueKind::Number && !value.is_integer()).then(|| f64::try_from(value.clone()));
    float.and_then(Result::ok).map_or_else(|| value.to_string(), tojson::python_float)
}

pub(super) fn strftime(time: &ZonedDateTime, format: &str) -> Result<String, minijinja::Error> {
    jiff::fmt::strtime::format(format, time)
        .map_err(|error| minijinja::Error::new(InvalidOperation, error.to_string()))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_rendering_that_takes_too_many_steps_names_the_limit() {
        let quadratic = "{% for a in messages %}{% for b in messages %}.{% endfor %}{% endfor %}";
        let mut jinja = Jinja::compile(quadratic, Map::new()).unwrap();
        assert_eq!(jinja.environment.fuel(), Some(FUEL));
        jinja.environment.set_fuel(Some(1000));
        assert_eq!(jinja.render(json!({"messages": [1, 2]})).unwrap(), "....");
        let refusal = jinja.render(json!({"messages": vec![1; 100]})).unwrap_err();
        assert!(refusal.contains("over the limit of 50000000 steps"), "{refusal}");
    }
}
