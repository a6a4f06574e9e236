//! The functions and constants of AMD's libraries that are used.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;

use anyhow::{Context, Result, anyhow};
use libloading::Library;

pub(super) type Pointer = *mut c_void;
type Status = c_int;

/// Declares a table of a library's functions. A function may have a second name, which is tried if the
/// first is missing.
macro_rules! library {
    ($table:ident, $files:expr, $($name:ident $(or $other:ident)? ($($parameter:ty),*) -> $result:ty;)+) => {
        #[expect(non_snake_case, reason = "the library's names")]
        pub(super) struct $table {
            $(pub(super) $name: unsafe extern "C" fn($($parameter),*) -> $result,)+
            _library: Library,
        }

        impl $table {
            /// Each function's name, then the types of its result and its parameters.
            #[cfg(test)]
            pub(super) const SIGNATURES: &[&[&str]] =
                &[$(&[stringify!($name), stringify!($result), $(stringify!($parameter)),*]),+];

            /// The library stays loaded: its own threads may outlive any device.
            pub(super) fn get() -> Result<&'static Self> {
                static TABLE: OnceLock<Result<$table>> = OnceLock::new();
                let load = || {
                    let library = open($files)?;
                    Ok(Self {
                        // SAFETY: the types are those of AMD's headers.
                        $($name: *unsafe {
                            library.get(stringify!($name))$(.or_else(|_| library.get(stringify!($other))))?
                        }
                        .with_context(|| format!("{} lacks {}", $files[0], stringify!($name)))?,)+
                        _library: library,
                    })
                };
                TABLE.get_or_init(load).as_ref().map_err(|error| anyhow!("{error:#}"))
            }
        }
    };
}

fn open(files: &[&str]) -> Result<Library> {
    let root = std::env::var("ROCM_PATH").unwrap_or_else(|_| "/opt/rocm".into());
    let mut paths = files
        .iter()
        .map(|file| file.to_string())
        .chain(files.iter().map(|file| format!("{root}/lib/{file}")));
    // SAFETY: loading runs the library's initialisers, which is what it is installed for.
    let library = paths.find_map(|path| unsafe { Library::new(path) }.ok());
    library.with_context(|| format!("{} was not found in the library path or {root}/lib", files.join(" or ")))
}

const RUNTIME_FILES: &[&str] = &["libamdhip64.so.7", "libamdhip64.so.6"];

impl Runtime {
    /// Whether the library is there, usable or not.
    pub(super) fn installed() -> Result<()> {
        Self::get().map(drop).or_else(|_| open(RUNTIME_FILES).map(std::mem::forget))
    }
}

library! {
    Runtime, RUNTIME_FILES,
    hipGetErrorString(Status) -> *const c_char;
    hipInit(c_uint) -> Status;
    hipRuntimeGetVersion(*mut c_int) -> Status;
    hipGetDeviceCount(*mut c_int) -> Status;
    hipSetDevice(c_int) -> Status;
    hipDeviceGetAttribute(*mut c_int, c_int, c_int) -> Status;
    hipGetDevicePropertiesR0600(Pointer, c_int) -> Status;
    hipMemGetInfo(*mut usize, *mut usize) -> Status;
    hipMalloc(*mut Pointer, usize) -> Status;
    hipFree(Pointer) -> Status;
    hipHostMalloc(*mut Pointer, usize, c_uint) -> Status;
    hipHostFree(Pointer) -> Status;
    hipMemcpyAsync(Pointer, Pointer, usize, c_int, Pointer) -> Status;
    hipStreamCreateWithFlags(*mut Pointer, c_uint) -> Status;
    hipStreamSynchronize(Pointer) -> Status;
    hipStreamDestroy(Pointer) -> Status;
    hipEventCreateWithFlags(*mut Pointer, c_uint) -> Status;
    hipEventRecord(Pointer, Pointer) -> Status;
    hipEventSynchronize(Pointer) -> Status;
    hipEventDestroy(Pointer) -> Status;
    hipModuleLoadData(*mut Pointer, *const c_void) -> Status;
    hipModuleGetFunction(*mut Pointer, Pointer, *const c_char) -> Status;
    hipModuleUnload(Pointer) -> Status;
    hipModuleLaunchKernel(
        Pointer, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, Pointer, *mut Pointer, *mut Pointer
    ) -> Status;
    hipStreamBeginCapture(Pointer, c_int) -> Status;
    hipStreamEndCapture(Pointer, *mut Pointer) -> Status;
    hipGraphInstantiate(*mut Pointer, Pointer, *mut Pointer, *mut c_char, usize) -> Status;
    hipGraphLaunch(Pointer, Pointer) -> Status;
    hipGraphDestroy(Pointer) -> Status;
    hipGraphExecDestroy(Pointer) -> Status;
}

library! {
    Compiler, &["libhiprtc.so.7", "libhiprtc.so.6"],
    hiprtcVersion(*mut c_int, *mut c_int) -> Status;
    hiprtcCreateProgram(*mut Pointer, *const c_char, *const c_char, c_int, Pointer, Pointer) -> Status;
    hiprtcCompileProgram(Pointer, c_int, *const *const c_char) -> Status;
    hiprtcGetProgramLogSize(Pointer, *mut usize) -> Status;
    hiprtcGetProgramLog(Pointer, *mut c_char) -> Status;
    hiprtcGetCodeSize(Pointer, *mut usize) -> Status;
    hiprtcGetCode(Pointer, *mut c_char) -> Status;
    hiprtcDestroyProgram(*mut Pointer) -> Status;
}

// ROCm 7 gave the plain name to what ROCm 6 calls `_v2`.
library! {
    Blas, &["libhipblas.so.3", "libhipblas.so.2"],
    hipblasCreate(*mut Pointer) -> Status;
    hipblasDestroy(Pointer) -> Status;
    hipblasSetStream(Pointer, Pointer) -> Status;
    hipblasGemmEx_v2 or hipblasGemmEx(
        Pointer, c_int, c_int, c_int, c_int, c_int, *const f32, Pointer, c_int, c_int, Pointer, c_int, c_int,
        *const f32, Pointer, c_int, c_int, c_int, c_int
    ) -> Status;
}

macro_rules! constants {
    ($($name:ident = $value:literal),+ $(,)?) => {
        #[expect(non_upper_case_globals, reason = "the library's names")]
        pub(super) mod constants {
            $(pub(in crate::gpu::hip) const $name: std::ffi::c_int = $value;)+
            #[cfg(test)]
            pub(in crate::gpu::hip) const ALL: &[(&str, std::ffi::c_int)] = &[$((stringify!($name), $name)),+];
        }
    };
}

constants! {
    hipErrorNoDevice = 100,
    hipErrorInvalidDevice = 101,
    hipDeviceAttributeIntegrated = 16,
    hipDeviceAttributeMultiprocessorCount = 63,
    hipDeviceAttributeWarpSize = 87,
    hipMemcpyDefault = 4,
    hipStreamNonBlocking = 1,
    hipEventDisableTiming = 2,
    hipStreamCaptureModeRelaxed = 2,
    HIP_R_32F = 0,
    HIP_R_16F = 2,
    HIP_R_16BF = 14,
    HIPBLAS_OP_N = 111,
    HIPBLAS_OP_T = 112,
    HIPBLAS_COMPUTE_32F = 2,
    HIPBLAS_GEMM_DEFAULT = 160,
}
