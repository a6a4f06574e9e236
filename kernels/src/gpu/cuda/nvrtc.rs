//! NVIDIA's compiler library.

use std::ffi::{CStr, CString};

use anyhow::{Context, Result, ensure};
use cudarc::nvrtc::{result, sys};

use crate::gpu::driver::{text, written};

pub(in crate::gpu) fn version() -> Result<(i32, i32)> {
    let mut major = 0;
    let mut minor = 0;
    // SAFETY: the library is there, and writes two integers.
    unsafe {
        ensure!(
            sys::is_culib_present(),
            "NVRTC was not found: install the CUDA toolkit or the `nvidia-cuda-nvrtc` wheel, \
             and put the folder of libnvrtc.so.13 or .12 in LD_LIBRARY_PATH"
        );
        sys::nvrtcVersion(&raw mut major, &raw mut minor).result()?;
    }
    ensure!(major >= 12, "NVRTC {major}.{minor} is too old; 12 or later is needed");
    Ok((major, minor))
}

/// Machine code, which unlike PTX needs no driver as new as the compiler; and the compiler's log.
pub(in crate::gpu) fn compile(
    source: &CStr,
    architecture: &str,
    more: &[&CStr],
) -> Result<(Vec<u8>, String)> {
    version()?;
    let target = CString::new(format!("--gpu-architecture={architecture}"))?;
    // Warning 128 is for the code after a `return` that a constant of the host has chosen.
    let options: Vec<_> = [&target, c"--std=c++17", c"--diag-suppress=128"]
        .iter()
        .chain(more)
        .map(|option| option.as_ptr())
        .collect();
    let program = result::create_program(source, Some(c"kernels.cu"))?;
    // SAFETY: the program lives until the end, and each buffer has the size that NVRTC asks for.
    let build = || unsafe {
        let status = sys::nvrtcCompileProgram(program, options.len() as i32, options.as_ptr());
        let log = text(bytemuck::cast_slice(&result::get_program_log(program)?));
        status
            .result()
            .with_context(|| format!("NVRTC cannot compile the kernels for {architecture}: {log}"))?;
        let mut image = vec![0u8; written(|size| Ok(sys::nvrtcGetCUBINSize(program, size).result()?))?];
        sys::nvrtcGetCUBIN(program, image.as_mut_ptr().cast()).result()?;
        Ok((image, log))
    };
    let built = build();
    // SAFETY: it is not used again.
    unsafe { result::destroy_program(program)? };
    built
}
