//! Our declarations against AMD's headers and libraries.

use std::process::Command;

use super::declarations::{Blas, Compiler, Runtime, constants};

/// A function's type as a string: `p` for a pointer, else the size in bytes of an integer.
const PRELUDE: &str = r#"
#define __HIP_PLATFORM_AMD__
#define __HIP_DISABLE_CPP_FUNCTIONS__
#include <hip/hip_runtime_api.h>
#include <hip/hiprtc.h>
#include <hip/library_types.h>
#if __has_include(<hipblas/hipblas.h>)
#include <hipblas/hipblas.h>
#define HAS_BLAS
#endif
#include <string_view>
#include <type_traits>
#if HIP_VERSION_MAJOR < 6
#define hipGetDevicePropertiesR0600 hipGetDeviceProperties
#endif
template <class T> constexpr char kind = std::is_pointer_v<T> ? 'p' : std::is_class_v<T> ? '?' : '0' + sizeof(T);
template <class R, class... P> constexpr bool is(R (*)(P...), std::string_view ours) {
    const char theirs[] = {kind<R>, kind<P>..., 0};
    return ours == theirs;
}
static_assert(sizeof(hipDeviceProp_t) <= 8192 && offsetof(hipDeviceProp_t, name) == 0);
"#;

fn kind(rust: &str) -> char {
    match rust {
        "Status" | "c_int" | "c_uint" => '4',
        "usize" => '8',
        _ if rust == "Pointer" || rust.starts_with('*') => 'p',
        _ => panic!("unknown type {rust}"),
    }
}

#[test]
#[ignore = "needs a C++ compiler, and AMD's headers in CPLUS_INCLUDE_PATH"]
fn declarations_match_amds_headers() {
    let functions =
        [Runtime::SIGNATURES, Compiler::SIGNATURES, Blas::SIGNATURES].concat().into_iter().map(|signature| {
            let kinds: String = signature[1..].iter().map(|rust| kind(rust)).collect();
            (signature[0], format!("is({}, \"{kinds}\")", signature[0]))
        });
    let values = constants::ALL.iter().map(|(name, value)| (*name, format!("{name} == {value}")));
    let assertions = functions.chain(values).map(|(name, claim)| {
        // Only hipBLAS uses bfloat16, and headers from before ROCm 6 lack it.
        let for_blas = name.to_lowercase().starts_with("hipblas") || name == "HIP_R_16BF";
        format!("#if {}\nstatic_assert({claim});\n#endif\n", if for_blas { "defined(HAS_BLAS)" } else { "1" })
    });
    let file = tempfile::NamedTempFile::with_suffix(".cpp").unwrap();
    std::fs::write(&file, PRELUDE.to_owned() + &assertions.collect::<String>()).unwrap();
    let compiler =
        Command::new("c++").args(["-std=c++17", "-fsyntax-only"]).arg(file.path()).output().unwrap();
    assert!(compiler.status.success(), "{}", String::from_utf8_lossy(&compiler.stderr));
}

#[test]
#[ignore = "needs ROCm's runtime"]
fn amds_runtime_has_every_function() {
    let hip = Runtime::get().unwrap();
    // SAFETY: the string is static.
    assert_eq!(unsafe { std::ffi::CStr::from_ptr((hip.hipGetErrorString)(2)) }, c"out of memory");
}
