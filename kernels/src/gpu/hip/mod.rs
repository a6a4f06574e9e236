//! AMD's runtime.
//!
//! The calls are sound because each pointer is to a local that outlives its call, or is a handle that
//! the caller vouches for.

mod declarations;
#[cfg(test)]
mod headers;
pub(super) mod hiprtc;

use std::ffi::{CStr, c_int};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::{Context, Result, bail, ensure};

use self::declarations::constants::*;
use self::declarations::{Blas, Runtime};
use super::driver::{
    Driver, Format, Handle, Info, Launch, Library, NoGpu, OnChip, Product, Resource, text, written,
};

fn check(hip: &Runtime, status: c_int) -> Result<()> {
    // SAFETY: the runtime has a static string for every status.
    ensure!(
        status == 0,
        "{} (HIP error {status})",
        unsafe { CStr::from_ptr((hip.hipGetErrorString)(status)) }.to_string_lossy()
    );
    Ok(())
}

fn check_blas(status: c_int) -> Result<()> {
    ensure!(status == 0, "hipBLAS error {status}");
    Ok(())
}

pub(super) fn devices() -> Result<usize> {
    Runtime::installed().map_err(|why| NoGpu(format!("no ROCm 6 or 7 is installed: {why:#}")))?;
    let hip = Runtime::get()?;
    // SAFETY: see above.
    let count = match unsafe { (hip.hipInit)(0) } {
        status if [hipErrorNoDevice, hipErrorInvalidDevice].contains(&status) => 0,
        status => {
            check(hip, status).context("ROCm does not start")?;
            // SAFETY: see above.
            written(|count| check(hip, unsafe { (hip.hipGetDeviceCount)(count) }))?
        }
    };
    ensure!(count > 0, NoGpu("ROCm finds no GPU".into()));
    Ok(count as usize)
}

/// One AMD GPU, with its streams.
pub(super) struct Hip {
    hip: &'static Runtime,
    info: Info,
    device: c_int,
    stream: Handle,
    /// Graphs are recorded on a stream of their own, since ROCm may leave one unusable after a failed capture.
    capture_stream: Handle,
    is_capturing: AtomicBool,
    blas: Option<(&'static Blas, Handle)>,
}

fn describe(hip: &Runtime, device: c_int) -> Result<Info> {
    // The structure begins with the name. Where in it the architecture is has changed between versions,
    // so that is found by its text.
    let mut properties = [0u64; 1024];
    // SAFETY: the buffer is several times as large as the structure.
    check(hip, unsafe { (hip.hipGetDevicePropertiesR0600)(properties.as_mut_ptr().cast(), device) })?;
    let (name, rest) = bytemuck::cast_slice::<_, u8>(&properties).split_at(256);
    let start = rest.windows(3).rposition(|bytes| bytes == b"gfx").context("ROCm names no architecture")?;
    let name = text(name);
    let architecture = text(&rest[start..]);
    let model = architecture[3..].split(':').next().and_then(|model| u32::from_str_radix(model, 16).ok());
    ensure!(
        // gfx90c is older than its number says.
        model >= Some(0x90a) && model != Some(0x90c),
        "{name} is too old: it is {architecture}, and gfx90a (MI200) or later is needed"
    );

    // SAFETY: see above.
    let get = |attribute| {
        written(|value| check(hip, unsafe { (hip.hipDeviceGetAttribute)(value, attribute, device) }))
    };
    // SAFETY: see above.
    let runtime = written(|version| check(hip, unsafe { (hip.hipRuntimeGetVersion)(version) }))?;
    // The library aborts the process on an architecture that it was not built for, and only these are in
    // all its builds.
    let has_library = matches!(model, Some(0x90a | 0x942)) && Blas::get().is_ok();
    let library = if has_library { Library::OutsideGraphs } else { Library::Missing };
    let blas = if library == Library::Missing { "no hipBLAS, so prompts are slow" } else { "hipBLAS" };
    let runtime = format!("{}.{}.{}", runtime / 10_000_000, runtime / 100_000 % 100, runtime % 100_000);
    Ok(Info {
        name,
        architecture,
        versions: format!("HIP {runtime}, hiprtc {}, {blas}", hiprtc::version()?),
        warp: get(hipDeviceAttributeWarpSize)? as usize,
        multiprocessors: get(hipDeviceAttributeMultiprocessorCount)? as usize,
        integrated: get(hipDeviceAttributeIntegrated)? != 0,
        library,
        ..Info::default()
    })
}

impl Hip {
    pub(super) fn open(index: usize) -> Result<Self> {
        let hip = Runtime::get()?;
        let device = index as c_int;
        let mut this = Self {
            hip,
            info: describe(hip, device)?,
            device,
            stream: 0,
            capture_stream: 0,
            is_capturing: false.into(),
            blas: None,
        };
        // SAFETY: see above.
        unsafe {
            let flags = hipStreamNonBlocking as _;
            this.stream =
                written(|stream| this.call(|| (hip.hipStreamCreateWithFlags)(stream, flags)))? as Handle;
            this.capture_stream =
                written(|stream| this.call(|| (hip.hipStreamCreateWithFlags)(stream, flags)))? as Handle;
            if this.info.library != Library::Missing {
                let blas = Blas::get()?;
                let handle = written(|handle| check_blas((blas.hipblasCreate)(handle)))
                    .context("hipBLAS does not start")?;
                this.blas = Some((blas, handle as Handle));
                check_blas((blas.hipblasSetStream)(handle, this.stream as _))?;
            }
        }
        Ok(this)
    }

    /// The current device belongs to a thread, and the device moves between threads.
    fn bind(&self) -> Result<()> {
        // SAFETY: it takes a number.
        check(self.hip, unsafe { (self.hip.hipSetDevice)(self.device) })
    }

    fn call(&self, call: impl FnOnce() -> c_int) -> Result<()> {
        self.bind().and_then(|()| check(self.hip, call()))
    }
}

impl Drop for Hip {
    fn drop(&mut self) {
        // hipBLAS acts on the thread's current device, which may be another.
        let _ = self.bind();
        // SAFETY: the queue has waited for all work, and nothing else holds these.
        unsafe {
            if let Some((blas, handle)) = self.blas {
                (blas.hipblasDestroy)(handle as _);
            }
            for stream in [self.capture_stream, self.stream].into_iter().filter(|stream| *stream != 0) {
                let _ = self.call(|| (self.hip.hipStreamDestroy)(stream as _));
            }
        }
    }
}

impl Driver for Hip {
    fn info(&self) -> &Info {
        &self.info
    }

    fn free_memory(&self) -> Result<u64> {
        Ok(written(|free| self.call(|| unsafe { (self.hip.hipMemGetInfo)(free, &mut 0) }))? as u64)
    }

    fn compile(&self, source: &CStr) -> Result<Vec<u8>> {
        hiprtc::compile(source, &self.info.architecture)
    }

    unsafe fn load(&self, image: &[u8]) -> Result<Handle> {
        Ok(written(|module| {
            self.call(|| unsafe { (self.hip.hipModuleLoadData)(module, image.as_ptr().cast()) })
        })? as Handle)
    }

    fn function(&self, module: Handle, name: &CStr, _: OnChip) -> Result<Handle> {
        Ok(written(|out| {
            self.call(|| unsafe { (self.hip.hipModuleGetFunction)(out, module as _, name.as_ptr()) })
        })? as Handle)
    }

    fn allocate(&self, bytes: usize) -> Result<Handle> {
        Ok(written(|address| self.call(|| unsafe { (self.hip.hipMalloc)(address, bytes) }))? as Handle)
    }

    fn pin(&self, bytes: usize) -> Result<Handle> {
        Ok(written(|address| self.call(|| unsafe { (self.hip.hipHostMalloc)(address, bytes, 0) }))? as Handle)
    }

    fn event(&self) -> Result<Handle> {
        let flags = hipEventDisableTiming as _;
        Ok(written(|event| self.call(|| unsafe { (self.hip.hipEventCreateWithFlags)(event, flags) }))?
            as Handle)
    }

    fn capture(&self, submit: &dyn Fn() -> Result<()>) -> Result<Handle> {
        let hip = self.hip;
        let stream = self.capture_stream as _;
        self.call(|| unsafe { (hip.hipStreamBeginCapture)(stream, hipStreamCaptureModeRelaxed) })?;
        self.is_capturing.store(true, Relaxed);
        let submitted = submit();
        self.is_capturing.store(false, Relaxed);
        let graph = match written(|graph| self.call(|| unsafe { (hip.hipStreamEndCapture)(stream, graph) })) {
            Ok(graph) => graph,
            Err(error) => return submitted.and(Err(error)),
        };
        let ready = submitted.and_then(|()| {
            written(|ready| {
                self.call(|| unsafe { (hip.hipGraphInstantiate)(ready, graph, null_mut(), null_mut(), 0) })
            })
        });
        let _ = self.call(|| unsafe { (hip.hipGraphDestroy)(graph) });
        Ok(ready? as Handle)
    }

    unsafe fn release(&self, resource: Resource, handle: Handle) {
        let release = match resource {
            Resource::Memory => self.hip.hipFree,
            Resource::Pinned => self.hip.hipHostFree,
            Resource::Module => self.hip.hipModuleUnload,
            Resource::Graph => self.hip.hipGraphExecDestroy,
            Resource::Event => self.hip.hipEventDestroy,
        };
        // After a fault this fails too, and there is nothing more to do.
        let _ = self.call(|| unsafe { release(handle as _) });
    }

    unsafe fn copy(&self, to: Handle, from: Handle, bytes: usize) -> Result<()> {
        self.call(|| unsafe {
            (self.hip.hipMemcpyAsync)(to as _, from as _, bytes, hipMemcpyDefault, self.stream as _)
        })
    }

    fn launch(&self, launch: &Launch, _: bool) -> Result<()> {
        let kernel = launch.kernel;
        let [x, y] = launch.grid;
        let mut arguments = launch.pointers();
        let function = kernel.function as _;
        let threads = kernel.threads;
        let shared = kernel.shared_bytes;
        let stream = if self.is_capturing.load(Relaxed) { self.capture_stream } else { self.stream };
        self.call(|| unsafe {
            (self.hip.hipModuleLaunchKernel)(
                function,
                x,
                y,
                1,
                threads,
                1,
                1,
                shared,
                stream as _,
                arguments.as_mut_ptr(),
                null_mut(),
            )
        })
    }

    fn multiply(&self, product: &Product) -> Result<()> {
        let (blas, handle) = self.blas.context("hipBLAS is missing")?;
        let shape = product.shape;
        let [rows, inputs, outputs] = [shape.rows, shape.inputs, shape.outputs].map(|size| size as c_int);
        let format = |format| match format {
            Format::Fp8 => bail!("hipBLAS has no FP8"),
            Format::Bf16 => Ok(HIP_R_16BF),
            Format::F16 => Ok(HIP_R_16F),
            Format::F32 => Ok(HIP_R_32F),
        };
        let operands = format(shape.operands)?;
        let result = format(shape.result)?;
        self.bind()?;
        check_blas(unsafe {
            (blas.hipblasGemmEx_v2)(
                handle as _,
                HIPBLAS_OP_T,
                HIPBLAS_OP_N,
                outputs,
                rows,
                inputs,
                &1.0,
                product.weights as _,
                operands,
                inputs,
                product.x as _,
                operands,
                inputs,
                &0.0,
                product.out as _,
                result,
                outputs,
                HIPBLAS_COMPUTE_32F,
                HIPBLAS_GEMM_DEFAULT,
            )
        })
    }

    fn replay(&self, graph: Handle) -> Result<()> {
        self.call(|| unsafe { (self.hip.hipGraphLaunch)(graph as _, self.stream as _) })
    }

    fn record(&self, event: Handle) -> Result<()> {
        self.call(|| unsafe { (self.hip.hipEventRecord)(event as _, self.stream as _) })
    }

    fn wait(&self, event: Handle) -> Result<()> {
        self.call(|| unsafe { (self.hip.hipEventSynchronize)(event as _) })
    }

    fn synchronize(&self) -> Result<()> {
        self.call(|| unsafe { (self.hip.hipStreamSynchronize)(self.stream as _) })
    }
}
