//! A user's own requests: one a line, in OpenAI's batch format or as bare bodies.

use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use anyhow::{Context, bail, ensure};
use serde_json::Value;

use crate::wire::{CHAT, COMPLETIONS, EMBEDDINGS};

const MAX_LINE_BYTES: u64 = 32 << 20;
const MAX_FILE_BYTES: usize = 1 << 30;

/// One request of a workload file.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Item {
    /// The request's `custom_id`, or else its line.
    pub(crate) name: String,
    pub(crate) path: &'static str,
    pub(crate) body: Value,
}

pub(crate) fn load(path: &Path) -> anyhow::Result<Vec<Item>> {
    let file = std::fs::File::open(path).map_err(anyhow::Error::new);
    file.and_then(|file| read(BufReader::new(file))).with_context(|| path.display().to_string())
}

pub(crate) fn read(mut file: impl BufRead) -> anyhow::Result<Vec<Item>> {
    let mut items = Vec::new();
    let mut size = 0;
    for number in 1.. {
        let mut line = Vec::new();
        let length = (&mut file).take(MAX_LINE_BYTES + 1).read_until(b'\n', &mut line)?;
        if length == 0 {
            break;
        }
        size += length;
        ensure!(size <= MAX_FILE_BYTES, "it is over {} GiB", MAX_FILE_BYTES >> 30);
        items.extend(parse(&line, number).with_context(|| format!("line {number}"))?);
    }
    ensure!(!items.is_empty(), "it holds no request");
    Ok(items)
}

fn parse(line: &[u8], number: usize) -> anyhow::Result<Option<Item>> {
    ensure!(line.len() as u64 <= MAX_LINE_BYTES, "it is over {} MiB", MAX_LINE_BYTES >> 20);
    let line = std::str::from_utf8(line).ok().context("it is not UTF-8; save the file as UTF-8")?;
    let line = line.trim_start_matches('\u{feff}').trim_end();
    if line.is_empty() {
        return Ok(None);
    }
    let mut object: Value = serde_json::from_str(line).map_err(|error| {
        let error = error.to_string().replace("line 1 column", "column");
        anyhow::anyhow!("it is not JSON: {error}; each line must hold one request, and end in LF or CRLF")
    })?;
    ensure!(object.is_object(), "it must be one JSON object");
    let name = object["custom_id"].as_str().map_or_else(|| format!("line {number}"), str::to_owned);
    let mut url = Value::Null;
    let mut body = object.get_mut("body").map(Value::take);
    if body.is_some() {
        let method = &object["method"];
        let posts = method.is_null() || method.as_str().is_some_and(|name| name.eq_ignore_ascii_case("post"));
        ensure!(posts, "`method` must be POST");
        url = object["url"].take();
    }
    let body = body.take().unwrap_or(object);
    ensure!(body.is_object(), "`body` must be an object");

    let routes = [(CHAT, "messages"), (COMPLETIONS, "prompt"), (EMBEDDINGS, "input")];
    let named = url.as_str().map(|url| url.trim_end_matches('/'));
    let found = routes.into_iter().find(|(path, field)| match url {
        Value::Null => body.get(field).is_some(),
        _ => named == Some(path) || named == path.strip_prefix("/v1"),
    });
    let Some((path, field)) = found else {
        ensure!(url.is_null(), "`url` must be {CHAT}, {COMPLETIONS} or {EMBEDDINGS}");
        bail!("it has no `messages`, `prompt` or `input`");
    };
    let is_list = body[field].is_array();
    let is_text = body[field].is_string();
    ensure!(is_list || path != CHAT, "`messages` must be a list");
    ensure!(is_list || is_text, "`{field}` must be a string or a list");
    Ok(Some(Item { name, path, body }))
}

#[cfg(test)]
mod tests {
    use super::*;

    const BATCH: &str = r#"{"custom_id":"a","method":"post","url":"/v1/completions/","body":{"prompt":"x"}}"#;
    const BARE: &str = r#"{"messages":[]}"#;

    #[test]
    fn a_file_means_the_same_however_it_was_saved() {
        let clean = read(format!("{BATCH}\n{BARE}").as_bytes()).unwrap();
        assert_eq!(read(format!("\u{feff}{BATCH}\r\n {BARE}\r\n \t\r\n\n").as_bytes()).unwrap(), clean);
        let read = Vec::from_iter(clean.iter().map(|item| (&*item.name, item.path)));
        assert_eq!(read, [("a", COMPLETIONS), ("line 2", CHAT)]);
    }

    #[test]
    fn a_bad_line_is_named_with_its_cause() {
        for (line, cause) in [
            (&b"{\"prompt\":"[..], "not JSON"),
            (b"[1]", "one JSON object"),
            (b"\xff\xfe{\0", "not UTF-8"),
            (br#"{"model":"m"}"#, "no `messages`"),
            (br#"{"messages":"hi"}"#, "`messages` must be a list"),
            (br#"{"body":3}"#, "`body` must be an object"),
            (br#"{"method":"GET","body":{"prompt":"x"}}"#, "POST"),
            (br#"{"url":"/v1/images","body":{"prompt":"x"}}"#, "`url` must be"),
            (br#"{"url":"/v1/embeddings","body":{"prompt":"x"}}"#, "`input` must be"),
        ] {
            let error = format!("{:#}", read(&*[BARE.as_bytes(), b"\n\n", line].concat()).unwrap_err());
            assert!(error.starts_with("line 3: ") && error.contains(cause), "{error}");
        }
        assert!(format!("{:#}", read(BufReader::new(std::io::repeat(b' '))).unwrap_err()).contains("32 MiB"));
    }

    #[test]
    fn a_damaged_line_is_read_or_named() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let mut line = BATCH.as_bytes().to_vec();
            line[random.usize(..BATCH.len())] = random.u8(..);
            match read(&*line) {
                Ok(items) => assert!(items[0].body["prompt"].is_string()),
                Err(error) => assert!(error.to_string().starts_with("line ")),
            }
        }
    }
}
