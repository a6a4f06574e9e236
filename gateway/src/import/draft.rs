//! The config that an import is making, and its remarks. A remark names settings, and never shows a secret's value.

use std::fmt::Write;

use toml::{Table, Value};

use super::section::Section;

#[derive(Default)]
pub(super) struct Draft {
    /// The keys at the top of the file.
    pub(super) top: Table,
    pub(super) backends: Vec<(String, Table)>,
    pub(super) models: Vec<(String, Table)>,
    pub(super) tenants: Vec<(String, Table)>,
    not_carried: Vec<String>,
    to_check: Vec<String>,
}

/// Sets `key` if there is a value.
pub(super) fn set(table: &mut Table, key: &str, value: Option<impl Into<Value>>) {
    table.extend(value.map(|value| (key.to_owned(), value.into())));
}

fn toml_key(key: &str) -> String {
    let is_bare =
        !key.is_empty() && key.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte));
    if is_bare { key.into() } else { serde_json::Value::from(key).to_string().replace('\u{7f}', "\\u007f") }
}

impl Draft {
    pub(super) fn not_carried(&mut self, path: &str, reason: &str) {
        self.not_carried.push(format!("{path}: {reason}"));
    }

    /// For what was carried over with another meaning, or needs a step by hand.
    pub(super) fn check(&mut self, remark: String) {
        if !self.to_check.contains(&remark) {
            self.to_check.push(remark);
        }
    }

    /// Names all that is left of a section.
    pub(super) fn finish(&mut self, section: Section) {
        self.not_carried.extend(section.left());
    }

    pub(super) fn model(&mut self, name: &str) -> Option<&mut Table> {
        self.models.iter_mut().find(|(known, _)| known == name).map(|(_, model)| model)
    }

    pub(super) fn remarks(&self) -> String {
        let mut text = String::new();
        for (title, lines) in [("Not carried over:", &self.not_carried), ("To check:", &self.to_check)] {
            if !lines.is_empty() {
                text += title;
                text.extend(lines.iter().map(|line| format!("\n  {}", line.replace(char::is_control, " "))));
                text.push('\n');
            }
        }
        text
    }

    pub(super) fn to_toml(&self) -> String {
        let mut text = String::from_iter(self.remarks().lines().map(|line| format!("# {line}\n")));
        let mut write = |heading: Option<String>, table: &Table| {
            if !text.is_empty() && (heading.is_some() || !table.is_empty()) {
                text.push('\n');
            }
            text.extend(heading);
            for (key, value) in table {
                let _ = writeln!(text, "{} = {value}", toml_key(key));
            }
        };
        write(None, &self.top);
        for (kind, entries) in
            [("backends", &self.backends), ("models", &self.models), ("tenants", &self.tenants)]
        {
            for (name, table) in entries {
                write(Some(format!("[{kind}.{}]\n", toml_key(name))), table);
            }
        }
        text
    }
}
