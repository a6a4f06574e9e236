//! Pingora asks flate2 for zlib-ng, which builds only with cmake. Plain zlib has the same
//! interface and needs only a C compiler.

pub use libz_sys::*;
