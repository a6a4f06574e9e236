//! The `tojson` filter of transformers, which is Python's `json.dumps`.

use std::io::{self, Write};

use minijinja::value::Kwargs;
use minijinja::{Error, ErrorKind::InvalidOperation, Value};
use serde::Serialize;
use serde_json::ser::{Formatter, Serializer};

pub(super) const MAX_INDENT: usize = 64;

pub(super) fn tojson(value: Value, ensure_ascii: Option<bool>, options: Kwargs) -> Result<String, Error> {
    let indent = options.get::<Option<usize>>("indent")?.map(|indent| indent.min(MAX_INDENT));
    let separators =
        options.get::<Option<Vec<String>>>("separators")?.and_then(|pair| <[_; 2]>::try_from(pair).ok());
    let [comma, colon] =
        separators.unwrap_or_else(|| [if indent.is_some() { "," } else { ", " }.into(), ": ".into()]);
    let ascii = options.get::<Option<bool>>("ensure_ascii")?.or(ensure_ascii).unwrap_or(false);
    let sorted = options.get::<Option<bool>>("sort_keys")?.unwrap_or(false);
    options.assert_all_used()?;

    let mut json = Vec::new();
    let python = Python { indent, comma, colon, ascii, depth: 0, empty: false };
    let written = serde_json::to_value(&value).and_then(|mut value| {
        if sorted {
            value.sort_all_objects();
        }
        value.serialize(&mut Serializer::with_formatter(&mut json, python))
    });
    written.map_err(|error| Error::new(InvalidOperation, error.to_string()))?;
    Ok(String::from_utf8_lossy(&json).into_owned())
}

/// Formats JSON exactly as Python's `json.dumps` does, since the model was trained on that spacing.
struct Python {
    indent: Option<usize>,
    comma: String,
    colon: String,
    ascii: bool,
    depth: usize,
    /// Whether the innermost open list or object has no item yet.
    empty: bool,
}

impl Python {
    fn new_line(&self, out: &mut (impl Write + ?Sized)) -> io::Result<()> {
        self.indent.map_or(Ok(()), |indent| write!(out, "\n{:1$}", "", indent * self.depth))
    }

    fn open(&mut self, out: &mut (impl Write + ?Sized), bracket: &[u8]) -> io::Result<()> {
        self.depth += 1;
        self.empty = true;
        out.write_all(bracket)
    }

    fn item(&mut self, out: &mut (impl Write + ?Sized), first: bool) -> io::Result<()> {
        self.empty = false;
        out.write_all(if first { b"" } else { self.comma.as_bytes() })?;
        self.new_line(out)
    }

    fn close(&mut self, out: &mut (impl Write + ?Sized), bracket: &[u8]) -> io::Result<()> {
        self.depth -= 1;
        if !std::mem::take(&mut self.empty) {
            self.new_line(out)?;
        }
        out.write_all(bracket)
    }
}

impl Formatter for Python {
    fn begin_array<W: Write + ?Sized>(&mut self, out: &mut W) -> io::Result<()> {
        self.open(out, b"[")
    }
    fn begin_array_value<W: Write + ?Sized>(&mut self, out: &mut W, first: bool) -> io::Result<()> {
        self.item(out, first)
    }
    fn end_array<W: Write + ?Sized>(&mut self, out: &mut W) -> io::Result<()> {
        self.close(out, b"]")
    }
    fn begin_object<W: Write + ?Sized>(&mut self, out: &mut W) -> io::Result<()> {
        self.open(out, b"{")
    }
    fn begin_object_key<W: Write + ?Sized>(&mut self, out: &mut W, first: bool) -> io::Result<()> {
        self.item(out, first)
    }
    fn begin_object_value<W: Write + ?Sized>(&mut self, out: &mut W) -> io::Result<()> {
        out.write_all(self.colon.as_bytes())
    }
    fn end_object<W: Write + ?Sized>(&mut self, out: &mut W) -> io::Result<()> {
        self.close(out, b"}")
    }

    fn write_string_fragment<W: Write + ?Sized>(&mut self, out: &mut W, text: &str) -> io::Result<()> {
        if !self.ascii {
            return out.write_all(text.as_bytes());
        }
        text.encode_utf16().try_for_each(|unit| match unit {
            ..0x7f => out.write_all(&[unit as u8]),
            _ => write!(out, "\\u{unit:04x}"),
        })
    }

    fn write_f64<W: Write + ?Sized>(&mut self, out: &mut W, value: f64) -> io::Result<()> {
        out.write_all(python_float(value).as_bytes())
    }
}

/// Rust and Python switch to exponents at the same sizes, but Python gives them a sign and two digits.
pub(super) fn python_float(value: f64) -> String {
    let text = format!("{value:?}");
    let parts =
        text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?)));
    parts.map(|(digits, exponent)| format!("{digits}e{exponent:+03}")).unwrap_or(text)
}
