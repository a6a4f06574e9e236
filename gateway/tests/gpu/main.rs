//! The binary on GPUs that are made of the CPU: `kernels/tests/shim` stands in for the vendors'
//! libraries and runs the kernels' own source. Tests that use it need a C++ compiler on x86-64 Linux,
//! and are ignored unless asked for; `.ci/gpu` asks.

mod checkpoint;
mod choosing;
mod commands;
mod disk;
mod drafts;
mod families;
mod graphs;
mod grouped;
mod images;
mod memory;
mod real_sizes;
mod reloading;
mod replicas;
mod serving;
mod shim;
