//! A request, and the shell line that repeats it.

use serde_json::Value;

pub(crate) const CHAT: &str = "/v1/chat/completions";
pub(crate) const COMPLETIONS: &str = "/v1/completions";
pub(crate) const EMBEDDINGS: &str = "/v1/embeddings";
pub(crate) const MODELS: &str = "/v1/models";
/// Marks where [`Request::filled`] puts its text.
pub(crate) const FILL: &str = "<<fill>>";

/// Which API key a request is sent with.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Key {
    #[default]
    Own,
    Other,
    Wrong,
    Absent,
}

impl Key {
    pub(crate) const WRONG: &str = "sk-conformance-not-a-real-key-7391";
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Request {
    pub(crate) path: String,
    /// Null for a GET.
    pub(crate) json: Value,
    pub(crate) key: Key,
    /// Hang up after this many pieces of output.
    pub(super) hang_up_after: Option<usize>,
    /// Sent in place of `json`.
    raw: Option<String>,
    fill: Option<(&'static str, usize)>,
}

impl Request {
    pub(crate) fn get(path: &str) -> Self {
        Self::post(path, Value::Null)
    }

    pub(crate) fn post(path: &str, json: Value) -> Self {
        Self { path: path.to_owned(), json, ..Self::default() }
    }

    pub(crate) fn with(&self, fields: Value) -> Self {
        let mut request = self.clone();
        if let (Some(body), Value::Object(fields)) = (request.json.as_object_mut(), fields) {
            body.extend(fields);
        }
        request
    }

    pub(crate) fn without(&self, field: &str) -> Self {
        let mut request = self.clone();
        request.json.as_object_mut().map(|body| body.shift_remove(field));
        request
    }

    pub(crate) fn streamed(&self) -> Self {
        self.with(serde_json::json!({"stream": true}))
    }

    /// Streamed, with usage at the end.
    pub(crate) fn metered(&self) -> Self {
        self.streamed().with(serde_json::json!({"stream_options": {"include_usage": true}}))
    }

    /// With logprobs, and this many alternatives for each token.
    pub(crate) fn scored(&self, alternatives: usize) -> Self {
        self.with(match self.path.as_str() {
            COMPLETIONS => serde_json::json!({"logprobs": alternatives}),
            _ => serde_json::json!({"logprobs": true, "top_logprobs": alternatives}),
        })
    }

    /// Streamed, and dropped after `pieces` of output: for a reply that might run on and on.
    pub(crate) fn cut_after(&self, pieces: usize) -> Self {
        Self { hang_up_after: Some(pieces), ..self.streamed() }
    }

    pub(crate) fn keyed(&self, key: Key) -> Self {
        Self { key, ..self.clone() }
    }

    /// Edits the body's text, to make what no JSON library would write.
    pub(crate) fn rewritten(&self, edit: impl Fn(&str) -> String) -> Self {
        Self { raw: Some(edit(&self.json.to_string())), ..self.clone() }
    }

    /// Replaces [`FILL`] by `piece`, repeated. The curl line stays short.
    pub(crate) fn filled(&self, piece: &'static str, times: usize) -> Self {
        Self { fill: Some((piece, times)), ..self.clone() }
    }

    fn outline(&self) -> Option<String> {
        self.raw.clone().or_else(|| (!self.json.is_null()).then(|| self.json.to_string()))
    }

    pub(super) fn body(&self) -> Option<String> {
        let outline = self.outline()?;
        Some(match self.fill {
            Some((piece, times)) => outline.replacen(FILL, &piece.repeat(times), 1),
            None => outline,
        })
    }

    /// A key is named by its environment variable, never written out.
    pub(super) fn curl(&self, root: &str, has_key: bool) -> String {
        let mut line = format!("curl -sSig {}", quote(&format!("{root}{}", self.path)));
        let key = match self.key {
            Key::Own => has_key.then_some("$CONFORMANCE_KEY"),
            Key::Other => Some("$CONFORMANCE_OTHER_KEY"),
            Key::Wrong => Some(Key::WRONG),
            Key::Absent => None,
        };
        line.extend(key.map(|key| format!(" -H \"Authorization: Bearer {key}\"")));
        let Some(body) = self.outline() else { return line };
        line += " -H 'Content-Type: application/json'";
        match self.fill.zip(body.split_once(FILL)) {
            Some(((piece, times), (before, after))) => {
                let [before, piece, after] = [before, piece, after].map(quote);
                let middle = format!("yes {piece} | head -n {times} | tr -d '\\n'");
                format!("{{ printf %s {before}; {middle}; printf %s {after}; }} | {line} --data-binary @-")
            }
            None => format!("{line} --data-raw {}", quote(&body)),
        }
    }
}

/// JSON leaves some control characters as they are; escaped, they mean the same and are safe to paste.
fn quote(text: &str) -> String {
    let escape = |c: char| match c {
        '\'' => r"'\''".to_owned(),
        _ if c.is_control() => format!("\\u{:04x}", c as u32),
        _ => c.to_string(),
    };
    format!("'{}'", text.chars().map(escape).collect::<String>())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_shell_gives_curl_the_very_body_that_was_sent() {
        let text = format!("it's $HOME `id` \"\\ \n \u{9b} ! 🚂 {FILL}'");
        let plain = Request::post(CHAT, json!({"prompt": text}));
        for request in [plain.filled(" the", 1000), plain] {
            let curl = r#"curl() { for last; do :; done; [ "$last" = @- ] && cat || printf %s "$last"; }"#;
            let script = format!("{curl}; {}", request.curl("http://127.0.0.1", true));
            let output = std::process::Command::new("sh").args(["-c", &script]).output().unwrap();
            let sent: Value = serde_json::from_str(&request.body().unwrap()).unwrap();
            assert_eq!(serde_json::from_slice::<Value>(&output.stdout).unwrap(), sent);
        }
    }
}
