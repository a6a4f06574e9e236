//! NVIDIA's driver.
//!
//! The calls are sound because each pointer is to a local that outlives its call, or is a handle that
//! the caller vouches for.

mod blas;
pub(super) mod nvrtc;

use std::ffi::CStr;
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result, bail, ensure};
use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUfunction_attribute, CUresult};

use self::blas::Blas;
use super::driver::{
    Driver, Handle, Info, Kernel, Launch, Library, NoGpu, OnChip, Product, Resource, text, written,
};

/// The size of cuBLASLt's workspace, as NVIDIA advises for Hopper.
const WORKSPACE_BYTES: usize = 32 << 20;

fn check(status: CUresult) -> Result<()> {
    if status == CUresult::CUDA_SUCCESS {
        return Ok(());
    }
    let mut message = std::ptr::null();
    // SAFETY: the driver gives a static string, or null.
    let message = unsafe {
        sys::cuGetErrorString(status, &raw mut message);
        if message.is_null() { c"unknown" } else { CStr::from_ptr(message) }
    };
    bail!("{} (CUDA error {})", message.to_string_lossy(), status as u32)
}

pub(super) fn devices() -> Result<usize> {
    // SAFETY: see above; cudarc would panic on a call into a library that is not there.
    unsafe {
        ensure!(
            sys::is_culib_present(),
            NoGpu("no NVIDIA driver is installed (libcuda.so.1 was not found)".into())
        );
        let count = match sys::cuInit(0) {
            CUresult::CUDA_ERROR_NO_DEVICE | CUresult::CUDA_ERROR_STUB_LIBRARY => 0,
            status => {
                check(status).context("the NVIDIA driver does not start")?;
                written(|count| check(sys::cuDeviceGetCount(count)))?
            }
        };
        ensure!(count > 0, NoGpu("the NVIDIA driver finds no GPU".into()));
        Ok(count as usize)
    }
}

/// One NVIDIA GPU, with its context and its stream.
pub(super) struct Cuda {
    info: Info,
    device: sys::CUdevice,
    context: Handle,
    stream: Handle,
    /// Always there once the device is open.
    blas: Option<(Mutex<Blas>, Handle)>,
}

fn describe(device: sys::CUdevice) -> Result<Info> {
    let mut name = [0u8; 256];
    // SAFETY: see above.
    let driver = unsafe {
        check(sys::cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32, device))?;
        written(|version| check(sys::cuDriverGetVersion(version)))?
    };
    // SAFETY: see above.
    let get =
        |attribute| written(|value| check(unsafe { sys::cuDeviceGetAttribute(value, attribute, device) }));
    let major = get(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
    let minor = get(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
    let name = text(&name);
    let driver = (driver / 1000, driver % 1000 / 10);
    ensure!(
        major >= 8,
        "{name} is too old: its compute capability is {major}.{minor}, and 8.0 (Ampere) is needed"
    );
    let compiler = nvrtc::version()?;
    ensure!(
        driver.0 >= compiler.0,
        "the NVIDIA driver is too old: it runs CUDA {}.{}, and NVRTC {}.{} needs CUDA {2}",
        driver.0,
        driver.1,
        compiler.0,
        compiler.1
    );
    let library = blas::version(driver.0)?;
    let hopper = major == 9;
    Ok(Info {
        name,
        architecture: format!("sm_{major}{minor}{}", if hopper { "a" } else { "" }),
        versions: format!(
            "CUDA {}.{}, NVRTC {}.{}, cuBLASLt {library}",
            driver.0, driver.1, compiler.0, compiler.1
        ),
        warp: 32,
        multiprocessors: get(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
        integrated: get(Attribute::CU_DEVICE_ATTRIBUTE_INTEGRATED)? != 0,
        shared_bytes: get(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)? as usize,
        tensor_cores: true,
        hopper,
        fp8: (major, minor) >= (8, 9),
        // Graphs keep such launches from CUDA 12.3 on.
        early_start: major >= 9 && driver >= (12, 3),
        library: Library::Anywhere,
    })
}

impl Cuda {
    pub(super) fn open(index: usize) -> Result<Self> {
        // SAFETY: see above.
        unsafe {
            let device = written(|device| check(sys::cuDeviceGet(device, index as i32)))?;
            let info = describe(device)?;
            let context = written(|context| check(sys::cuDevicePrimaryCtxRetain(context, device)))?;
            let mut cuda = Self { info, device, context: context as Handle, stream: 0, blas: None };
            let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
            cuda.stream = written(|stream| cuda.call(|| sys::cuStreamCreate(stream, flags)))? as Handle;
            let blas = Mutex::new(Blas::new()?);
            cuda.blas = Some((blas, cuda.allocate(WORKSPACE_BYTES).context("the GPU's memory is full")?));
            Ok(cuda)
        }
    }

    /// The context belongs to a thread, and the device moves between threads.
    fn bind(&self) -> Result<()> {
        // SAFETY: the context lives as long as `self`.
        check(unsafe { sys::cuCtxSetCurrent(self.context as _) })
    }

    fn call(&self, call: impl FnOnce() -> CUresult) -> Result<()> {
        self.bind().and_then(|()| check(call()))
    }

    /// It points to `attributes`.
    fn launch_config(
        &self,
        kernel: Kernel,
        grid: [u32; 2],
        attributes: &mut [sys::CUlaunchAttribute],
    ) -> sys::CUlaunchConfig {
        sys::CUlaunchConfig {
            gridDimX: grid[0],
            gridDimY: grid[1],
            gridDimZ: 1,
            blockDimX: kernel.threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: kernel.shared_bytes,
            hStream: self.stream as _,
            attrs: attributes.as_mut_ptr(),
            numAttrs: attributes.len() as u32,
        }
    }
}

fn launch_attribute(id: sys::CUlaunchAttributeID) -> sys::CUlaunchAttribute {
    sys::CUlaunchAttribute { id, pad: [0; 4], value: sys::CUlaunchAttributeValue { pad: [0; 64] } }
}

fn early_start() -> sys::CUlaunchAttribute {
    let mut attribute =
        launch_attribute(sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION);
    attribute.value.programmaticStreamSerializationAllowed = 1;
    attribute
}

fn cluster_along_y(blocks: u32) -> sys::CUlaunchAttribute {
    let mut attribute = launch_attribute(sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION);
    attribute.value.clusterDim.x = 1;
    attribute.value.clusterDim.y = blocks;
    attribute.value.clusterDim.z = 1;
    attribute
}

impl Drop for Cuda {
    fn drop(&mut self) {
        // cuBLASLt acts on the thread's current context, which may be another device's.
        let _ = self.bind();
        // SAFETY: the queue has waited for all work, and nothing else holds these.
        unsafe {
            if let Some((_, workspace)) = self.blas.take() {
                self.release(Resource::Memory, workspace);
            }
            if self.stream != 0 {
                let _ = self.call(|| sys::cuStreamDestroy_v2(self.stream as _));
            }
            sys::cuDevicePrimaryCtxRelease_v2(self.device);
        }
    }
}

impl Driver for Cuda {
    fn info(&self) -> &Info {
        &self.info
    }

    fn free_memory(&self) -> Result<u64> {
        Ok(written(|free| self.call(|| unsafe { sys::cuMemGetInfo_v2(free, &mut 0) }))? as u64)
    }

    fn compile(&self, source: &CStr) -> Result<Vec<u8>> {
        nvrtc::compile(source, &self.info.architecture, &[]).map(|(image, _)| image)
    }

    unsafe fn load(&self, image: &[u8]) -> Result<Handle> {
        Ok(written(|module| self.call(|| unsafe { sys::cuModuleLoadData(module, image.as_ptr().cast()) }))?
            as Handle)
    }

    fn function(&self, module: Handle, name: &CStr, on_chip: OnChip) -> Result<Handle> {
        let function = written(|out| {
            self.call(|| unsafe { sys::cuModuleGetFunction(out, module as _, name.as_ptr()) })
        })?;
        let OnChip::Shared(bytes) = on_chip else { return Ok(function as Handle) };
        for (attribute, value) in [
            (CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, bytes as i32),
            (CUfunction_attribute::CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100),
        ] {
            self.call(|| unsafe { sys::cuFuncSetAttribute(function, attribute, value) })?;
        }
        Ok(function as Handle)
    }

    fn allocate(&self, bytes: usize) -> Result<Handle> {
        written(|address| self.call(|| unsafe { sys::cuMemAlloc_v2(address, bytes) }))
    }

    fn pin(&self, bytes: usize) -> Result<Handle> {
        Ok(written(|address| self.call(|| unsafe { sys::cuMemHostAlloc(address, bytes, 0) }))? as Handle)
    }

    fn event(&self) -> Result<Handle> {
        let flags = sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        Ok(written(|event| self.call(|| unsafe { sys::cuEventCreate(event, flags) }))? as Handle)
    }

    fn capture(&self, submit: &dyn Fn() -> Result<()>) -> Result<Handle> {
        let stream = self.stream as _;
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        self.call(|| unsafe { sys::cuStreamBeginCapture_v2(stream, mode) })?;
        let submitted = submit();
        // Also after a failure: only this returns the stream to running work.
        let graph = written(|graph| self.call(|| unsafe { sys::cuStreamEndCapture(stream, graph) }));
        let graph = match graph {
            Ok(graph) => graph,
            Err(error) => return submitted.and(Err(error)),
        };
        let ready = submitted.and_then(|()| {
            written(|ready| self.call(|| unsafe { sys::cuGraphInstantiateWithFlags(ready, graph, 0) }))
        });
        let _ = self.call(|| unsafe { sys::cuGraphDestroy(graph) });
        Ok(ready? as Handle)
    }

    unsafe fn release(&self, resource: Resource, handle: Handle) {
        // After a fault these fail too, and there is nothing more to do.
        let _ = self.call(|| unsafe {
            match resource {
                Resource::Memory => sys::cuMemFree_v2(handle),
                Resource::Pinned => sys::cuMemFreeHost(handle as _),
                Resource::Module => sys::cuModuleUnload(handle as _),
                Resource::Graph => sys::cuGraphExecDestroy(handle as _),
                Resource::Event => sys::cuEventDestroy_v2(handle as _),
            }
        });
    }

    unsafe fn copy(&self, to: Handle, from: Handle, bytes: usize) -> Result<()> {
        self.call(|| unsafe { sys::cuMemcpyAsync(to, from, bytes, self.stream as _) })
    }

    fn resident_clusters(&self, kernel: Kernel, blocks: usize) -> Result<usize> {
        let mut attributes = [cluster_along_y(blocks as u32)];
        let config = self.launch_config(kernel, [1, blocks as u32], &mut attributes);
        let count = written(|count| {
            self.call(|| unsafe { sys::cuOccupancyMaxActiveClusters(count, kernel.function as _, &config) })
        })?;
        Ok(count as usize)
    }

    fn launch(&self, launch: &Launch, early: bool) -> Result<()> {
        let mut both = [early_start(), cluster_along_y(launch.grid[1])];
        let first = if early && self.info.early_start { 0 } else { 1 };
        let end = if launch.kernel.clustered { 2 } else { 1 };
        let config = self.launch_config(launch.kernel, launch.grid, &mut both[first..end]);
        let function = launch.kernel.function as _;
        let mut arguments = launch.pointers();
        self.call(|| unsafe {
            sys::cuLaunchKernelEx(&config, function, arguments.as_mut_ptr(), std::ptr::null_mut())
        })
    }

    fn multiply(&self, product: &Product) -> Result<()> {
        let (blas, workspace) = self.blas.as_ref().context("cuBLASLt is not open")?;
        self.bind()?;
        blas.lock().unwrap_or_else(PoisonError::into_inner).multiply(product, *workspace, self.stream)
    }

    fn replay(&self, graph: Handle) -> Result<()> {
        self.call(|| unsafe { sys::cuGraphLaunch(graph as _, self.stream as _) })
    }

    fn record(&self, event: Handle) -> Result<()> {
        self.call(|| unsafe { sys::cuEventRecord(event as _, self.stream as _) })
    }

    fn wait(&self, event: Handle) -> Result<()> {
        self.call(|| unsafe { sys::cuEventSynchronize(event as _) })
    }

    fn synchronize(&self) -> Result<()> {
        self.call(|| unsafe { sys::cuStreamSynchronize(self.stream as _) })
    }
}
