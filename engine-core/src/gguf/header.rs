//! The start of a GGUF file: its keys, and where its tensors are.
//!
//! No length in the file is believed before it is checked against what is left of the file, and lists
//! stay as the bytes that they were, so a header takes about as much memory as it does disk.

use std::collections::BTreeMap;
use std::fmt;
use std::fs::File;
use std::io::{BufReader, Read};

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value, json};

/// The largest vocabularies take about 16 MiB.
const MAX_HEADER_BYTES: u64 = 128 << 20;
/// The most keys, and the most tensors, in one file.
const MAX_ENTRIES: u64 = 1 << 16;
const MAX_NAME_BYTES: u64 = 1024;
const MAX_LIST_ITEMS: u64 = 1 << 21;
/// No architecture has more settings for each layer.
const MAX_SECTION_LISTS: usize = 64;
const MAX_DIMENSIONS: u32 = 4;

const TEXT: u32 = 8;
const LIST: u32 = 9;

/// The error for a header that is longer than its file.
#[derive(Debug)]
pub(super) struct Truncated;

impl fmt::Display for Truncated {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("the file is truncated or damaged: its header runs past its end")
    }
}

/// The keys of one GGUF file, and its list of tensors.
pub(super) struct Header {
    values: BTreeMap<String, Value>,
    lists: BTreeMap<String, List>,
    pub(super) tensors: Vec<TensorInfo>,
    pub(super) data_start: u64,
}

/// The value of a key that is a list, still as the file's bytes.
struct List {
    kind: u32,
    bytes: Vec<u8>,
}

pub(super) struct TensorInfo {
    pub(super) name: String,
    /// The slowest dimension first, as in safetensors.
    pub(super) shape: Vec<usize>,
    pub(super) kind: u32,
    /// The tensor's offset from the start of the file's data.
    pub(super) offset: u64,
}

impl Header {
    pub(super) fn read(file: &File) -> Result<Self> {
        let mut input = Input { file: BufReader::new(file), position: 0, size: file.metadata()?.len() };
        ensure!(
            &input.array()? == b"GGUF",
            "this is not a GGUF file; if it is a Git LFS pointer, run `git lfs pull`"
        );
        match input.u32()? {
            2 | 3 => {}
            version if version.swap_bytes() <= 3 && version > 3 => bail!("big-endian GGUF is not supported"),
            version => bail!("GGUF version {version} is not supported; 2 and 3 are"),
        }
        let tensors = input.count("tensors", MAX_ENTRIES)?;
        let keys = input.count("keys", MAX_ENTRIES)?;
        let mut header =
            Self { values: BTreeMap::new(), lists: BTreeMap::new(), tensors: Vec::new(), data_start: 0 };
        for _ in 0..keys {
            let key = input.text(MAX_NAME_BYTES)?;
            header.read_value(&key, &mut input).with_context(|| format!("at the key {key:?}"))?;
        }
        for _ in 0..tensors {
            header.tensors.push(input.tensor()?);
        }
        let alignment = header.values.get("general.alignment").map_or(Some(32), Value::as_u64);
        let alignment = alignment.filter(|bytes| bytes.is_power_of_two());
        header.data_start =
            input.position.next_multiple_of(alignment.context("`general.alignment` is not a power of two")?);
        Ok(header)
    }

    fn read_value(&mut self, key: &str, input: &mut Input) -> Result<()> {
        ensure!(!self.values.contains_key(key) && !self.lists.contains_key(key), "it is there twice");
        let value = match input.u32()? {
            TEXT => input.text(MAX_HEADER_BYTES)?.into(),
            LIST => {
                self.lists.insert(key.to_owned(), input.list()?);
                return Ok(());
            }
            kind => {
                let mut bytes = Vec::new();
                input.append(width(kind)?, &mut bytes)?;
                Some(number(kind, &bytes))
                    .filter(|value| !value.is_null())
                    .context("it is not a finite number")?
            }
        };
        self.values.insert(key.to_owned(), value);
        Ok(())
    }

    pub(super) fn forget_keys(&mut self) {
        (self.values, self.lists) = Default::default();
    }

    /// Null if the key is missing, or a list.
    pub(super) fn get(&self, key: &str) -> &Value {
        self.values.get(key).unwrap_or(&Value::Null)
    }

    /// The keys that start with `prefix`, without it. Of lists it has those of up to `longest` whole numbers.
    pub(super) fn section(&self, prefix: &str, longest: usize) -> Map<String, Value> {
        let values = self
            .values
            .iter()
            .filter_map(|(key, value)| Some((key.strip_prefix(prefix)?.to_owned(), value.clone())));
        let lists = self.lists.iter().filter_map(|(key, list)| {
            let name = key.strip_prefix(prefix).filter(|_| list.bytes.len() <= longest * size_of::<u32>())?;
            Some((name.to_owned(), self.numbers(key).ok()?.into_iter().map(|number| number as u64).collect()))
        });
        values.chain(lists.take(MAX_SECTION_LISTS)).collect()
    }

    pub(super) fn has_tensor(&self, name: &str) -> bool {
        self.tensors.iter().any(|tensor| tensor.name == name)
    }

    pub(super) fn texts(&self, key: &str) -> Result<Vec<&str>> {
        let list = self.lists.get(key).filter(|list| list.kind == TEXT);
        let mut rest =
            &list.with_context(|| format!("`{key}` is missing, or not a list of strings"))?.bytes[..];
        let mut texts = Vec::new();
        while let Some((len, after)) = rest.split_first_chunk() {
            let text;
            (text, rest) = after.split_at(u64::from_le_bytes(*len) as usize);
            let text = std::str::from_utf8(text);
            texts.push(text.with_context(|| format!("item {} of `{key}` is not UTF-8", texts.len()))?);
        }
        Ok(texts)
    }

    /// Booleans count as 0 and 1.
    pub(super) fn numbers(&self, key: &str) -> Result<Vec<f64>> {
        let list = self.lists.get(key).filter(|list| list.kind != TEXT);
        let List { kind, bytes } =
            list.with_context(|| format!("`{key}` is missing, or not a list of numbers"))?;
        let numbers = bytes.chunks_exact(width(*kind)? as usize).map(|bytes| number(*kind, bytes));
        Ok(numbers.map(|number| number.as_f64().unwrap_or(f64::from(number == true))).collect())
    }
}

fn width(kind: u32) -> Result<u64> {
    Ok(match kind {
        0 | 1 | 7 => 1,
        2 | 3 => 2,
        4..=6 => 4,
        10..=12 => 8,
        LIST => bail!("lists of lists are not supported"),
        _ => bail!("there is no type of value {kind}"),
    })
}

fn number(kind: u32, bytes: &[u8]) -> Value {
    let mut padded = [0; 8];
    padded[..bytes.len()].copy_from_slice(bytes);
    let bits = u64::from_le_bytes(padded);
    let spare = 64 - 8 * bytes.len();
    match kind {
        1 | 3 | 5 | 11 => json!((bits << spare) as i64 >> spare),
        6 => json!(f32::from_bits(bits as u32)),
        7 => json!(bits != 0),
        12 => json!(f64::from_bits(bits)),
        _ => json!(bits),
    }
}

/// Reads a header, checking each length against what is left of the file.
struct Input<'a> {
    file: BufReader<&'a File>,
    position: u64,
    size: u64,
}

impl Input<'_> {
    fn claim(&mut self, bytes: u64) -> Result<()> {
        self.position = self.position.saturating_add(bytes);
        ensure!(self.position <= self.size, Truncated);
        ensure!(self.position <= MAX_HEADER_BYTES, "its header is over {} MiB", MAX_HEADER_BYTES >> 20);
        Ok(())
    }

    fn append(&mut self, bytes: u64, out: &mut Vec<u8>) -> Result<()> {
        self.claim(bytes)?;
        let start = out.len();
        out.resize(start + bytes as usize, 0);
        Ok(self.file.read_exact(&mut out[start..])?)
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        self.claim(N as u64)?;
        self.file.read_exact(&mut bytes)?;
        Ok(bytes)
    }

    fn u32(&mut self) -> Result<u32> {
        self.array().map(u32::from_le_bytes)
    }

    fn count(&mut self, what: &str, most: u64) -> Result<u64> {
        let count = u64::from_le_bytes(self.array()?);
        ensure!(count <= most, "the file claims {count} {what}, and the limit is {most}");
        Ok(count)
    }

    fn text(&mut self, most: u64) -> Result<String> {
        let len = self.count("bytes in a string", most)?;
        let mut bytes = Vec::new();
        self.append(len, &mut bytes)?;
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }

    fn list(&mut self) -> Result<List> {
        let kind = self.u32()?;
        let len = self.count("items in a list", MAX_LIST_ITEMS)?;
        let mut bytes = Vec::new();
        if kind == TEXT {
            for _ in 0..len {
                let len = self.count("bytes in a string", MAX_HEADER_BYTES)?;
                bytes.extend_from_slice(&len.to_le_bytes());
                self.append(len, &mut bytes)?;
            }
        } else {
            self.append(len * width(kind)?, &mut bytes)?;
        }
        Ok(List { kind, bytes })
    }

    fn tensor(&mut self) -> Result<TensorInfo> {
        let name = self.text(MAX_NAME_BYTES)?;
        let dimensions = self.u32()?;
        ensure!((1..=MAX_DIMENSIONS).contains(&dimensions), "{name:?} has {dimensions} dimensions");
        let sizes = (0..dimensions).map(|_| Ok(self.count("values in a dimension", 1 << 40)? as usize));
        let mut shape = sizes.collect::<Result<Vec<_>>>()?;
        shape.reverse();
        Ok(TensorInfo { name, shape, kind: self.u32()?, offset: u64::from_le_bytes(self.array()?) })
    }
}
