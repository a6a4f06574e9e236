//! A mapping of the YAML file, from which each setting is taken out as it is carried over. Whatever is left was not.

use serde_json::{Map, Value};

pub(super) struct Section {
    /// Where it stands, such as `model_list[2].litellm_params`.
    path: String,
    fields: Map<String, Value>,
}

/// LiteLLM's `os.environ/NAME` is our `${NAME}`.
pub(super) fn text(value: &Value) -> Option<String> {
    let text = match value {
        Value::String(text) => text.trim().to_owned(),
        Value::Number(number) => number.to_string(),
        _ => return None,
    };
    match text.strip_prefix("os.environ/") {
        Some(name) => Some(format!("${{{name}}}")),
        None => (!text.is_empty()).then_some(text),
    }
}

pub(super) fn texts(value: &Value) -> Option<Vec<String>> {
    value.as_array()?.iter().map(text).collect()
}

pub(super) fn number(value: &Value) -> Option<f64> {
    value.as_f64().or_else(|| value.as_str()?.trim().parse().ok()).filter(|number| number.is_finite())
}

/// A positive whole number, rounded up.
pub(super) fn count(value: &Value) -> Option<i64> {
    number(value)
        .filter(|number| *number > 0.0 && *number <= u32::MAX.into())
        .map(|number| number.ceil() as i64)
}

impl Section {
    pub(super) fn new(path: String, fields: Map<String, Value>) -> Self {
        Self { path, fields }
    }

    pub(super) fn path_of(&self, key: &str) -> String {
        if self.path.is_empty() { key.into() } else { format!("{}.{key}", self.path) }
    }

    /// Takes a setting out if `read` can make sense of it.
    pub(super) fn take<T>(&mut self, key: &str, read: impl FnOnce(&Value) -> Option<T>) -> Option<T> {
        let value = read(self.fields.get(key)?)?;
        self.fields.shift_remove(key);
        Some(value)
    }

    /// It is empty if the file has no such mapping.
    pub(super) fn section(&mut self, key: &str) -> Self {
        Self::new(self.path_of(key), self.take(key, |value| value.as_object().cloned()).unwrap_or_default())
    }

    /// The mappings of a list.
    pub(super) fn sections(&mut self, key: &str) -> Vec<Self> {
        let path = self.path_of(key);
        let read = |value: &Value| {
            value.as_array()?.iter().map(|item| item.as_object().cloned()).collect::<Option<Vec<_>>>()
        };
        let items = self.take(key, read).unwrap_or_default().into_iter().enumerate();
        items.map(|(index, fields)| Self::new(format!("{path}[{index}]"), fields)).collect()
    }

    pub(super) fn keys(&self) -> Vec<String> {
        self.fields.keys().cloned().collect()
    }

    pub(super) fn path(&self) -> &str {
        &self.path
    }

    /// Adds the fields that it lacks.
    pub(super) fn fill_from(&mut self, defaults: &Map<String, Value>) {
        for (key, value) in defaults {
            self.fields.entry(key).or_insert_with(|| value.clone());
        }
    }

    /// The paths of the settings that were not taken. One without a value sets nothing.
    pub(super) fn left(self) -> Vec<String> {
        self.fields.iter().filter(|(_, value)| !value.is_null()).map(|(key, _)| self.path_of(key)).collect()
    }
}
