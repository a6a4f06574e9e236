//! AMD's compiler library.

use std::ffi::{CStr, CString, c_int};
use std::ptr::null_mut;

use anyhow::{Context, Result, ensure};

use super::declarations::Compiler;
use crate::gpu::driver::{text, written};

fn compiler() -> Result<&'static Compiler> {
    Compiler::get().context("hiprtc, ROCm's compiler library, is missing")
}

fn check(status: c_int) -> Result<()> {
    ensure!(status == 0, "hiprtc error {status}");
    Ok(())
}

pub(super) fn version() -> Result<String> {
    let mut major = 0;
    let mut minor = 0;
    // SAFETY: it writes two integers.
    check(unsafe { (compiler()?.hiprtcVersion)(&raw mut major, &raw mut minor) })?;
    Ok(format!("{major}.{minor}"))
}

pub(in crate::gpu) fn compile(source: &CStr, architecture: &str) -> Result<Vec<u8>> {
    let rtc = compiler()?;
    let target = CString::new(format!("--offload-arch={architecture}"))?;
    let options = [&target, c"-O3", c"-std=c++17"].map(CStr::as_ptr);
    // SAFETY: the program lives until the end, and each buffer has the size that hiprtc asks for.
    unsafe {
        let name = c"kernels.hip".as_ptr();
        let mut program = written(|out| {
            check((rtc.hiprtcCreateProgram)(out, source.as_ptr(), name, 0, null_mut(), null_mut()))
        })?;
        let build = || {
            if let Err(error) =
                check((rtc.hiprtcCompileProgram)(program, options.len() as c_int, options.as_ptr()))
            {
                let mut log =
                    vec![0u8; written(|size| check((rtc.hiprtcGetProgramLogSize)(program, size)))? + 1];
                check((rtc.hiprtcGetProgramLog)(program, log.as_mut_ptr().cast()))?;
                return Err(error.context(format!(
                    "hiprtc cannot compile the kernels for {architecture}: {}",
                    text(&log)
                )));
            }
            let mut image = vec![0u8; written(|size| check((rtc.hiprtcGetCodeSize)(program, size)))?];
            check((rtc.hiprtcGetCode)(program, image.as_mut_ptr().cast()))?;
            Ok(image)
        };
        let image = build();
        check((rtc.hiprtcDestroyProgram)(&raw mut program))?;
        image
    }
}
