//! Every kernel through the vendors' own compilers, which need no GPU.

use std::ffi::CString;

use super::driver::Info;
use super::{attention, blocks, cuda, hip, source};
use crate::Dtype;

/// Both 16-bit types, and sizes of head on either side of each choice in the attention kernels.
fn programs(info: &Info) -> impl Iterator<Item = CString> {
    let dense = [Dtype::Bf16, Dtype::F16].map(|narrow| source(info, narrow));
    let heads = [
        (Dtype::Bf16, 128, false),
        (Dtype::F16, 80, false),
        (Dtype::Bf16, 256, false),
        (Dtype::Bf16, 128, true),
    ];
    let attention = heads.map(|(narrow, dim, eight_bit)| attention::source(info, narrow, dim, eight_bit));
    dense
        .into_iter()
        .chain([blocks::source(info, Dtype::Bf16)])
        .chain(attention)
        .map(|source| CString::new(source).unwrap())
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_compiles_every_kernel_and_spills_no_register() {
    for architecture in ["sm_80", "sm_90"] {
        let info = Info { warp: 32, tensor_cores: true, ..Info::default() };
        for program in programs(&info) {
            let (image, log) =
                cuda::nvrtc::compile(&program, architecture, &[c"--ptxas-options=-v"]).unwrap();
            println!("{log}");
            let reports: Vec<_> = log.lines().filter(|line| line.contains("spill stores")).collect();
            assert!(
                image.starts_with(b"\x7fELF") && !reports.is_empty() && !log.contains("warning"),
                "{log}"
            );
            assert!(reports.iter().all(|line| line.contains(" 0 bytes spill stores")), "{log}");
        }
    }
}

#[test]
#[ignore = "needs hiprtc"]
fn hiprtc_compiles_every_kernel() {
    for architecture in ["gfx90a:sramecc+:xnack-", "gfx942"] {
        for program in programs(&Info { warp: 64, ..Info::default() }) {
            assert!(hip::hiprtc::compile(&program, architecture).unwrap().starts_with(b"\x7fELF"));
        }
    }
}
