//! Downloads only the header of a GGUF file. That is its whole tokenizer, and says whether its weights can be
//! used, in a thousandth of the file's size.

use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};
use futures::TryStreamExt;
use roundhouse_native::lacks_gguf_header;

use super::snapshot::explain;

/// Writes the start of `file` to `to`, up to the end of its header or a little more. Returns the size of the
/// whole file, if the hub says it.
pub(super) async fn download(id: &str, revision: &str, file: &str, to: &Path) -> Result<Option<u64>> {
    tracing::info!("downloading the header of {file}");
    let (owner, name) = hf_hub::split_id(id);
    let repository = super::client()?.model(owner, name);
    let request = repository.download_file_stream().filename(file).revision(revision);
    let (size, mut chunks) = request.send().await.map_err(explain)?;

    let folder = to.parent().context("it has no folder")?;
    std::fs::create_dir_all(folder)?;
    let mut start = tempfile::NamedTempFile::new_in(folder)?;
    let mut written = 0;
    let mut next_look = 0;
    while let Some(chunk) = chunks.try_next().await.map_err(explain)? {
        start.write_all(&chunk)?;
        written += chunk.len();
        // A header does not state its length. Reading it at each doubling takes linear time in all.
        if written >= next_look {
            if !lacks_gguf_header(start.path()) {
                break;
            }
            next_look = 2 * written;
        }
    }
    start.persist(to)?;
    Ok(size)
}
