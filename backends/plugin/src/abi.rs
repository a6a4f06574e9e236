//! `include/roundhouse_plugin.h`, which says what each of these means.

use std::ffi::{c_char, c_void};

pub const VERSION: u32 = 1;

pub const OK: i32 = 0;
pub const LENGTH: i32 = 1;
pub const INVALID: i32 = -1;
pub const OVERLOADED: i32 = -2;
pub const UNAVAILABLE: i32 = -3;

pub const CAN_TOP_K: u64 = 1 << 0;
pub const CAN_MIN_P: u64 = 1 << 1;
pub const CAN_PENALTIES: u64 = 1 << 2;
pub const CAN_REPETITION_PENALTY: u64 = 1 << 3;
pub const CAN_LOGIT_BIAS: u64 = 1 << 4;
pub const CAN_MIN_TOKENS: u64 = 1 << 5;
pub const CAN_BAN_TOKENS: u64 = 1 << 6;
pub const CAN_LOGPROBS: u64 = 1 << 7;
pub const CAN_CACHE_SALT: u64 = 1 << 8;

/// A buffer into which a plugin writes why a call failed.
#[repr(C)]
pub struct Error {
    pub message: [u8; 512],
}

/// One of the `options` of a plugin's backend, as a name and a value.
#[repr(C)]
pub struct Setting {
    pub name: *const c_char,
    pub value: *const c_char,
}

/// What a plugin's engine can do, and its limits.
#[derive(Default)]
#[repr(C)]
pub struct Status {
    pub can: u64,
    pub context: u32,
    pub vocabulary: u32,
    pub slots: u32,
}

/// A token with a logprob or a bias.
#[repr(C)]
pub struct Score {
    pub token: u32,
    pub value: f32,
}

/// A pointer, then a count.
#[repr(C)]
pub struct List<T>(*const T, usize);

impl<T> From<&[T]> for List<T> {
    fn from(items: &[T]) -> Self {
        Self(items.as_ptr(), items.len())
    }
}

/// One sequence for a plugin to generate.
#[repr(C)]
pub struct Job {
    pub prompt: List<u32>,
    pub stop_tokens: List<u32>,
    pub banned_tokens: List<u32>,
    pub logit_bias: List<Score>,
    pub cache_salt: *const c_char,
    pub seed: u64,
    pub max_tokens: u32,
    pub min_tokens: u32,
    pub logprobs: i32,
    pub top_k: u32,
    pub temperature: f32,
    pub top_p: f32,
    pub min_p: f32,
    pub presence_penalty: f32,
    pub frequency_penalty: f32,
    pub repetition_penalty: f32,
}

/// The callbacks through which a plugin accepts a job and delivers its tokens.
#[repr(C)]
pub struct Sink {
    pub accept: unsafe extern "C" fn(*const Sink, u32) -> i32,
    pub token: unsafe extern "C" fn(*const Sink, u32, f32, *const Score, usize) -> i32,
    pub cancelled: unsafe extern "C" fn(*const Sink) -> i32,
}

/// The table of functions that a plugin exports.
#[repr(C)]
pub struct Driver {
    pub abi_version: u32,
    pub open: Option<unsafe extern "C" fn(*const Setting, usize, *mut *mut c_void, *mut Error) -> i32>,
    pub probe: Option<Probe>,
    pub generate: Option<Generate>,
    pub close: Option<Close>,
}

pub type Probe = unsafe extern "C" fn(*mut c_void, *mut Status, *mut Error) -> i32;
pub type Generate = unsafe extern "C" fn(*mut c_void, *const Job, *const Sink, *mut Error) -> i32;
pub type Close = unsafe extern "C" fn(*mut c_void);
