//! Reads the header of a GGUF file. The input is a list of edits to a valid file, since random bytes would hardly
//! get past its first field. Each edit is a place, in two bytes, and the byte to put there.

#![no_main]

use std::sync::LazyLock;

use roundhouse_testkit::Model;
use roundhouse_testkit::gguf_file::GgufFile;
use tempfile::NamedTempFile;

/// The tiny model's header is shorter than this.
const HEADER_BYTES: usize = 8 << 10;

static VALID: LazyLock<Vec<u8>> = LazyLock::new(|| GgufFile::of(&Model::random().weights).bytes());
static FILE: LazyLock<NamedTempFile> = LazyLock::new(|| NamedTempFile::with_suffix(".gguf").unwrap());

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let mut bytes = VALID.clone();
    let (edits, rest) = input.as_chunks();
    for [low, high, byte] in edits {
        bytes[usize::from(u16::from_le_bytes([*low, *high])) % HEADER_BYTES] = *byte;
    }
    if let [low, high] = rest {
        bytes.truncate(u16::from_le_bytes([*low, *high]).into());
    }
    std::fs::write(FILE.path(), bytes).unwrap();
    roundhouse_engine::lacks_gguf_header(FILE.path());
    drop(roundhouse_engine::gguf_files(FILE.path()));
    drop(roundhouse_engine::check_config(FILE.path()));
});
