//! Every kernel through the vendors' own compilers, which need no GPU.

use std::ffi::CString;

use super::driver::Info;
use super::stream::Storage;
use super::{attention, blocks, cuda, hip, source, stream};
use crate::Dtype;

/// Both 16-bit types, every format, and sizes of head on either side of each choice in the attention kernels.
fn programs(info: &Info) -> impl Iterator<Item = CString> {
    let mut sources = Vec::from([Dtype::Bf16, Dtype::F16].map(|narrow| source(info, narrow)));
    let formats = blocks::FORMATS.map(|(_, dtype)| dtype);
    sources.extend(formats.map(|dtype| blocks::source(info, Dtype::Bf16, dtype)));
    if info.tensor_cores {
        sources.extend(Storage::all().map(|(_, storage)| stream::source(info, Dtype::Bf16, storage)));
        sources.push(stream::source(info, Dtype::F16, Storage::Narrow));
    }
    let heads = [
        (Dtype::Bf16, 128, false),
        (Dtype::Bf16, 64, false),
        (Dtype::F16, 80, false),
        (Dtype::Bf16, 256, false),
        (Dtype::Bf16, 128, true),
        (Dtype::Bf16, 256, true),
    ];
    sources.extend(heads.map(|(narrow, dim, eight_bit)| attention::source(info, narrow, dim, eight_bit)));
    sources.into_iter().map(|source| CString::new(source).unwrap())
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_compiles_every_kernel_and_spills_no_register() {
    for (architecture, hopper, shared_bytes) in [("sm_90a", true, 227 << 10), ("sm_80", false, 163 << 10)] {
        let info = Info {
            warp: 32,
            multiprocessors: 108,
            tensor_cores: true,
            hopper,
            shared_bytes,
            ..Info::default()
        };
        for program in programs(&info) {
            let (image, log) =
                cuda::nvrtc::compile(&program, architecture, &[c"--ptxas-options=-v"]).unwrap();
            println!("{log}");
            let reports: Vec<_> = log.lines().filter(|line| line.contains("spill stores")).collect();
            assert!(
                image.starts_with(b"\x7fELF") && !reports.is_empty() && !log.contains("warning"),
                "{log}"
            );
            assert!(!log.contains("Performance Loss"), "{log}");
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
