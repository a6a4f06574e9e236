//! Every call across the ABI. A driver is code that the operator chose to run in this process, so it is
//! trusted to keep the header's rules.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::{CString, c_void};
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use libloading::Library;
use roundhouse_api::{Alternative, Error, ErrorKind, FinishReason, Generation, Input, Output, Scores, Token};
use tokio::sync::mpsc::Sender;

use crate::abi;

/// An engine that a driver has opened, and the driver's functions for it.
pub(crate) struct Engine {
    handle: *mut c_void,
    probe: abi::Probe,
    generate: abi::Generate,
    close: abi::Close,
}

// SAFETY: the header requires a driver to take calls from many threads at once.
unsafe impl Send for Engine {}
unsafe impl Sync for Engine {}

impl Drop for Engine {
    fn drop(&mut self) {
        // SAFETY: each call borrows `self`, so none is still running.
        unsafe { (self.close)(self.handle) }
    }
}

/// The library stays loaded for good, since threads of its own may outlive an engine.
pub(crate) fn driver(path: &Path) -> Result<&'static abi::Driver> {
    // A bare file name would be looked up among the system's libraries.
    let path = std::path::absolute(path)?;
    // SAFETY: loading runs the library's own code, which is what the operator asked for.
    let library = Box::leak(Box::new(
        unsafe { Library::new(&path) }.with_context(|| format!("cannot load {}", path.display()))?,
    ));
    // SAFETY: this is the symbol's type in every version.
    let entry =
        unsafe { library.get::<unsafe extern "C" fn() -> *const abi::Driver>(b"roundhouse_driver\0") };
    let entry = entry
        .map_err(|_| anyhow!("{} is no driver: it does not export `roundhouse_driver`", path.display()))?;
    // SAFETY: only the first field is read until the version is known. The result lives as long as the library.
    unsafe {
        let driver = entry();
        let version = *driver.cast::<u32>().as_ref().context("its `roundhouse_driver` returned null")?;
        ensure!(
            version == abi::VERSION,
            "{} was built for version {version} of the plugin ABI, and this Roundhouse has version {}; build it with this release's header",
            path.display(),
            abi::VERSION
        );
        Ok(&*driver)
    }
}

impl Engine {
    pub(crate) fn open(path: &Path, options: &[(String, String)]) -> Result<Self> {
        let abi::Driver {
            open: Some(open),
            probe: Some(probe),
            generate: Some(generate),
            close: Some(close),
            ..
        } = *driver(path)?
        else {
            bail!("the driver in {} leaves one of its functions null", path.display());
        };
        let texts = options.iter().map(|(name, value)| Ok((CString::new(&**name)?, CString::new(&**value)?)));
        let texts: Vec<_> = texts.collect::<Result<_>>().context("an option holds a NUL character")?;
        let options = Vec::from_iter(
            texts.iter().map(|(name, value)| abi::Setting { name: name.as_ptr(), value: value.as_ptr() }),
        );
        let mut handle = std::ptr::null_mut();
        // SAFETY: the pointers outlive the call.
        call(|error| unsafe { open(options.as_ptr(), options.len(), &mut handle, error) })?;
        Ok(Self { handle, probe, generate, close })
    }

    pub(crate) fn probe(&self) -> Result<abi::Status, Error> {
        let mut status = abi::Status::default();
        // SAFETY: the pointers outlive the call.
        call(|error| unsafe { (self.probe)(self.handle, &mut status, error) }).map(|_| status)
    }

    /// Blocks until the job has ended, or nobody receives from `outputs`.
    pub(crate) fn generate(&self, job: &Generation, outputs: Sender<Result<Output, Error>>) {
        let Input::Tokens(prompt) = &job.input else { return };
        let sampling = job.sampling;
        let stop_tokens = Vec::from_iter(job.ending_tokens());
        let biases = Vec::from_iter(
            job.logit_bias.iter().map(|&(token, bias)| abi::Score { token, value: bias as f32 }),
        );
        let salt = CString::new(job.cache_salt.escape_default().to_string()).unwrap_or_default();
        let count = |count: usize| count.try_into().unwrap_or(u32::MAX);
        let raw = abi::Job {
            prompt: prompt[..].into(),
            stop_tokens: stop_tokens[..].into(),
            banned_tokens: if job.ignore_eos { &job.end_tokens[..] } else { &[] }.into(),
            logit_bias: biases[..].into(),
            cache_salt: salt.as_ptr(),
            seed: job.seed.unwrap_or_else(|| fastrand::u64(..)),
            max_tokens: job.max_tokens.map_or(u32::MAX, count),
            min_tokens: count(job.min_tokens),
            logprobs: job.logprobs.map_or(-1, i32::from),
            top_k: sampling.top_k,
            temperature: if sampling.is_greedy() { 0.0 } else { sampling.temperature as f32 },
            top_p: sampling.top_p as f32,
            min_p: sampling.min_p as f32,
            presence_penalty: sampling.presence_penalty as f32,
            frequency_penalty: sampling.frequency_penalty as f32,
            repetition_penalty: sampling.repetition_penalty as f32,
        };
        let sink = Sink {
            calls: abi::Sink { accept, token, cancelled },
            outputs,
            accepted: Cell::new(false),
            alternatives: job.logprobs,
        };
        // SAFETY: the pointers outlive the call, and the callbacks get back the `Sink` that they expect.
        let ended =
            call(|error| unsafe { (self.generate)(self.handle, &raw, (&raw const sink).cast(), error) });
        let ended = ended.map(|code| {
            Output::Finished(if code == abi::LENGTH { FinishReason::Length } else { FinishReason::Stop })
        });
        if ended.is_ok() {
            sink.accept(0);
        }
        sink.send(ended);
    }
}

fn call(function: impl FnOnce(&mut abi::Error) -> i32) -> Result<i32, Error> {
    let mut error = abi::Error { message: [0; 512] };
    let kind = match function(&mut error) {
        code @ (abi::OK | abi::LENGTH) => return Ok(code),
        abi::INVALID => ErrorKind::Invalid,
        abi::OVERLOADED => ErrorKind::Overloaded,
        abi::UNAVAILABLE => ErrorKind::Unavailable,
        _ => ErrorKind::BadBackend,
    };
    let said = error.message.split(|byte| *byte == 0).next().filter(|said| !said.is_empty());
    let message =
        format!("the driver answered: {}", String::from_utf8_lossy(said.unwrap_or(b"no reason given")));
    Err(Error { quotes: true, ..Error::new(kind, message) })
}

/// A pointer to this is also one to its first field.
#[repr(C)]
struct Sink {
    calls: abi::Sink,
    outputs: Sender<Result<Output, Error>>,
    accepted: Cell<bool>,
    alternatives: Option<u8>,
}

impl Sink {
    fn send(&self, output: Result<Output, Error>) -> i32 {
        self.outputs.blocking_send(output).is_err().into()
    }

    fn accept(&self, cached_tokens: usize) -> i32 {
        if self.accepted.replace(true) {
            return self.outputs.is_closed().into();
        }
        self.send(Ok(Output::Prefilled { cached_tokens, scores: vec![] }))
    }
}

// SAFETY, for these three: a driver passes back the sink that it was given, while `generate` runs.

unsafe extern "C" fn accept(sink: *const abi::Sink, cached_tokens: u32) -> i32 {
    unsafe { &*sink.cast::<Sink>() }.accept(cached_tokens as usize)
}

unsafe extern "C" fn token(
    sink: *const abi::Sink,
    id: u32,
    logprob: f32,
    top: *const abi::Score,
    count: usize,
) -> i32 {
    let sink = unsafe { &*sink.cast::<Sink>() };
    let scores = sink.alternatives.map(|wanted| {
        // SAFETY: the driver has `count` scores there.
        let top = if top.is_null() {
            &[]
        } else {
            unsafe { std::slice::from_raw_parts(top, count.min(wanted.into())) }
        };
        Scores {
            logprob,
            top: top.iter().map(|score| Alternative::of_id(score.token, score.value)).collect(),
        }
    });
    sink.accept(0);
    sink.send(Ok(Output::Token(Token::of_id(id, scores))))
}

unsafe extern "C" fn cancelled(sink: *const abi::Sink) -> i32 {
    unsafe { &*sink.cast::<Sink>() }.outputs.is_closed().into()
}
