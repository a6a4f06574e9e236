//! From kernel source to functions on the device, with the compiler's output cached on disk.

use std::ffi::CString;
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};

use super::driver::{Info, Kernel, OnChip, Resource};
use super::queue::{Owned, Queue};
use crate::Dtype;

const HEADERS: [(&str, &str); 5] = [
    ("types.h", include_str!("source/types.h")),
    ("cuda.h", include_str!("source/cuda.h")),
    ("hopper.h", include_str!("source/hopper.h")),
    ("hip.h", include_str!("source/hip.h")),
    ("rows.h", include_str!("source/rows.h")),
];

/// Joins `files`, after the constants that the host and the kernels must agree on.
pub(super) fn source(
    info: &Info,
    narrow: Dtype,
    constants: &[(&str, usize)],
    files: &[(&str, &str)],
) -> String {
    let common = [("WARP", info.warp), ("BF16", (narrow == Dtype::Bf16).into())];
    let defines = common.iter().chain(constants).map(|(name, value)| format!("#define {name} {value}\n"));
    let files = HEADERS.iter().chain(files).map(|(name, text)| format!("#line 1 \"{name}\"\n{text}"));
    defines.chain(files).collect()
}

/// A compiled module that is loaded on the device.
pub(super) struct Program {
    module: Owned,
}

impl Program {
    pub(super) fn build(queue: &Queue, source: &str) -> Result<Self> {
        let driver = queue.driver();
        let Info { architecture, versions, .. } = driver.info();
        let key = blake3::hash(format!("{architecture}\n{versions}\n{source}").as_bytes());
        let path =
            dirs::cache_dir().map(|cache| cache.join(format!("roundhouse/kernels/{architecture}-{key}")));
        let image = cached(path.as_deref(), || {
            tracing::info!("compiling kernels for {architecture}");
            driver.compile(&CString::new(source)?)
        })?;
        // SAFETY: the image is the compiler's; one from the cache has passed its checksum.
        let module = unsafe { driver.load(&image) }.context("the driver cannot load the kernels")?;
        Ok(Self { module: queue.own(Resource::Module, module) })
    }

    /// The kernel is valid for as long as the program lives.
    pub(super) fn kernel(
        &self,
        queue: &Queue,
        name: &'static str,
        threads: usize,
        shared_bytes: usize,
    ) -> Result<Kernel> {
        self.find(queue, name, threads, OnChip::Shared(shared_bytes as u32))
    }

    /// The same for a kernel that reads the same data many times, and so lives on the first-level cache.
    pub(super) fn cached_kernel(&self, queue: &Queue, name: &'static str, threads: usize) -> Result<Kernel> {
        self.find(queue, name, threads, OnChip::Cache)
    }

    fn find(&self, queue: &Queue, name: &'static str, threads: usize, on_chip: OnChip) -> Result<Kernel> {
        let function = queue.driver().function(self.module.handle, &CString::new(name)?, on_chip);
        let function = function.with_context(|| format!("cannot prepare the kernel `{name}`"))?;
        let shared_bytes = if let OnChip::Shared(bytes) = on_chip { bytes } else { 0 };
        Ok(Kernel { name, function, threads: threads as u32, shared_bytes, clustered: false })
    }
}

/// A cached file is the image's checksum, then the image.
fn cached(path: Option<&Path>, compile: impl FnOnce() -> Result<Vec<u8>>) -> Result<Vec<u8>> {
    let Some(path) = path else { return compile() };
    let stored = std::fs::read(path).unwrap_or_default();
    if let Some((checksum, image)) = stored.split_first_chunk()
        && blake3::hash(image).as_bytes() == checksum
    {
        return Ok(image.to_vec());
    }
    let image = compile()?;
    if let Err(error) = store(path, &image) {
        tracing::warn!("cannot cache kernels in {}, so each start compiles them: {error}", path.display());
    }
    Ok(image)
}

fn store(path: &Path, image: &[u8]) -> Result<()> {
    let folder = path.parent().context("it has no folder")?;
    std::fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(&[blake3::hash(image).as_bytes(), image].concat())?;
    file.persist(path)?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_image_is_compiled_once_unless_its_file_is_damaged() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("new/image");
        let get = |path: &Path, image: u8| cached(Some(path), || Ok(vec![image; 100])).unwrap()[0];
        assert_eq!([get(&path, 1), get(&path, 2)], [1, 1]);
        std::fs::write(&path, &std::fs::read(&path).unwrap()[..90]).unwrap();
        assert_eq!([get(&path, 3), get(&path, 4)], [3, 3]);
        assert_eq!(get(&path.join("below a file"), 5), 5);
    }
}
