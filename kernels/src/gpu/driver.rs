//! The little that differs between CUDA and HIP on the host.

use std::ffi::{CStr, c_void};

use anyhow::Result;

use crate::Dtype;

/// An address, or whatever else the driver names a resource by.
pub(super) type Handle = u64;

pub(super) const MAX_ARGUMENTS: usize = 10;

/// Why a machine has no GPU of a kind.
#[derive(Debug)]
pub struct NoGpu(pub(super) String);

impl std::fmt::Display for NoGpu {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for NoGpu {}

/// What the host code needs to know of a device.
#[derive(Clone, Debug, Default)]
pub(super) struct Info {
    pub(super) name: String,
    /// The compiler's name for it, such as `sm_90` or `gfx942`.
    pub(super) architecture: String,
    /// The versions of the driver, the compiler and the matrix library.
    pub(super) versions: String,
    pub(super) warp: usize,
    pub(super) multiprocessors: usize,
    /// Whether its memory is the host's.
    pub(super) integrated: bool,
    /// The most shared memory that a block can have.
    pub(super) shared_bytes: usize,
    pub(super) tensor_cores: bool,
    /// Whether it has Hopper's own instructions: products of whole warpgroups, and clusters of blocks.
    pub(super) hopper: bool,
    pub(super) fp8: bool,
    /// Whether a kernel can start before the previous one ends.
    pub(super) early_start: bool,
    pub(super) library: Library,
}

/// The vendor's matrix library.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum Library {
    #[default]
    Missing,
    /// It may allocate during a call, which a graph cannot record.
    OutsideGraphs,
    Anywhere,
}

/// The kinds of handle that the driver must release.
#[derive(Clone, Copy, Debug)]
pub(super) enum Resource {
    Memory,
    Pinned,
    Module,
    Graph,
    Event,
}

/// A compiled kernel, and what it is launched with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Kernel {
    pub(super) name: &'static str,
    pub(super) function: Handle,
    pub(super) threads: u32,
    pub(super) shared_bytes: u32,
    /// Whether the blocks along y are launched as one cluster.
    pub(super) clustered: bool,
}

/// What a kernel wants of the memory that a multiprocessor divides between shared memory and its cache.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum OnChip {
    /// As much shared memory as there can be, of which a launch takes this many bytes. Kernels that overlap
    /// can share a multiprocessor only if they divide it alike, so this is also for those that take none.
    Shared(u32),
    /// The driver's choice, which leaves the most to the cache.
    Cache,
}

/// One call of a kernel, with its grid and its arguments.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Launch {
    pub(super) kernel: Kernel,
    pub(super) grid: [u32; 2],
    /// A parameter of four bytes takes the low half of its word.
    pub(super) arguments: [u64; MAX_ARGUMENTS],
    pub(super) count: usize,
}

impl Launch {
    /// A pointer to each argument, then nulls.
    pub(super) fn pointers(&self) -> [*mut c_void; MAX_ARGUMENTS + 1] {
        let mut pointers = [std::ptr::null_mut(); MAX_ARGUMENTS + 1];
        for (pointer, argument) in pointers.iter_mut().zip(&self.arguments[..self.count]) {
            *pointer = std::ptr::from_ref(argument).cast_mut().cast();
        }
        pointers
    }
}

/// The number formats of a product.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Format {
    Fp8,
    Bf16,
    F16,
    F32,
}

impl From<Dtype> for Format {
    fn from(dtype: Dtype) -> Self {
        match dtype {
            Dtype::Bf16 => Self::Bf16,
            Dtype::F16 => Self::F16,
            Dtype::F32 => Self::F32,
            _ => unreachable!("the library does not multiply {dtype:?}"),
        }
    }
}

/// The sizes and formats of a product, for which the library chooses an algorithm once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct ProductShape {
    pub(super) rows: usize,
    pub(super) inputs: usize,
    pub(super) outputs: usize,
    pub(super) operands: Format,
    pub(super) result: Format,
}

/// `out` is `x` times the transpose of `weights`; all are dense and row by row. To a column-major
/// library that is the transpose of `weights`, times `x`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Product {
    pub(super) shape: ProductShape,
    pub(super) weights: Handle,
    pub(super) x: Handle,
    pub(super) out: Handle,
}

/// One device, and one stream on it that runs all work in order.
///
/// Every handle that is passed in must come from this driver and not have been released.
pub(super) trait Driver: Send + Sync {
    fn info(&self) -> &Info;
    fn free_memory(&self) -> Result<u64>;
    fn compile(&self, source: &CStr) -> Result<Vec<u8>>;

    /// # Safety
    /// The image must be what `compile` returned.
    unsafe fn load(&self, image: &[u8]) -> Result<Handle>;
    fn function(&self, module: Handle, name: &CStr, on_chip: OnChip) -> Result<Handle>;
    /// How many clusters of `blocks` blocks run at once. Each must lie within one group of multiprocessors.
    fn resident_clusters(&self, _kernel: Kernel, _blocks: usize) -> Result<usize> {
        Ok(0)
    }
    fn allocate(&self, bytes: usize) -> Result<Handle>;
    /// Host memory that the device can copy to and from on its own.
    fn pin(&self, bytes: usize) -> Result<Handle>;
    fn event(&self) -> Result<Handle>;
    /// Makes a graph of what `submit` submits, without running it. After an error the device is as it was.
    fn capture(&self, submit: &dyn Fn() -> Result<()>) -> Result<Handle>;
    /// # Safety
    /// Nothing may use the resource any more.
    unsafe fn release(&self, resource: Resource, handle: Handle);

    /// # Safety
    /// The host must leave its side of the copy alone until the stream has passed it.
    unsafe fn copy(&self, to: Handle, from: Handle, bytes: usize) -> Result<()>;
    /// With `early`, the kernel may start before the previous one ends, if the device can.
    fn launch(&self, launch: &Launch, early: bool) -> Result<()>;
    fn multiply(&self, product: &Product) -> Result<()>;
    fn replay(&self, graph: Handle) -> Result<()>;
    fn record(&self, event: Handle) -> Result<()>;
    fn wait(&self, event: Handle) -> Result<()>;
    fn synchronize(&self) -> Result<()>;
}

/// The value that a C function writes through a pointer.
pub(super) fn written<T: Default>(call: impl FnOnce(*mut T) -> Result<()>) -> Result<T> {
    let mut value = T::default();
    call(&raw mut value)?;
    Ok(value)
}

/// The text in a buffer that a C function has filled.
pub(super) fn text(buffer: &[u8]) -> String {
    String::from_utf8_lossy(buffer.split(|byte| *byte == 0).next().unwrap_or_default()).into_owned()
}
