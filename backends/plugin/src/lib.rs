//! The [`Backend`] over a driver in a shared library, which speaks the C ABI of `include/roundhouse_plugin.h`.

mod abi;
mod engine;

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use async_trait::async_trait;
use futures::{StreamExt, stream};
use roundhouse_api::{Backend, Capabilities, Error, ErrorKind, Generation, Level, Outputs, Status};
use tokio::sync::{Semaphore, mpsc};

use crate::engine::Engine;

const DEFAULT_SLOTS: usize = 16;
/// Outputs that a driver may be ahead of its reader.
const BACKLOG: usize = 32;
/// Bounds the threads that a driver which ignores cancellation can hold.
const MAX_THREADS: usize = 1024;
const PROBE_TIMEOUT: Duration = Duration::from_secs(5);

/// A backend whose engine is a driver in a shared library.
pub struct Plugin {
    engine: Arc<Engine>,
    can: AtomicU64,
    threads: Arc<Semaphore>,
}

impl Plugin {
    /// Loads the library and looks at its version, without opening an engine.
    pub fn check(library: &Path) -> anyhow::Result<()> {
        engine::driver(library).map(drop)
    }

    /// This blocks.
    pub fn open(library: &Path, options: &[(String, String)]) -> anyhow::Result<Self> {
        let engine = Arc::new(Engine::open(library, options)?);
        Ok(Self { engine, can: AtomicU64::new(0), threads: Arc::new(Semaphore::new(MAX_THREADS)) })
    }

    /// A driver's calls block, so each has a thread of its own.
    fn spawn(&self, work: impl FnOnce(&Engine) + Send + 'static) -> Result<(), Error> {
        let full = || Error::new(ErrorKind::Overloaded, "the driver has too many calls running");
        let engine = self.engine.clone();
        let thread = self.threads.clone().try_acquire_owned().map_err(|_| full())?;
        let spawned =
            std::thread::Builder::new().name("plugin".into()).stack_size(8 << 20).spawn(move || {
                work(&engine);
                drop(thread);
            });
        spawned.map(drop).map_err(|_| full())
    }
}

#[async_trait]
impl Backend for Plugin {
    async fn probe(&self) -> Result<Status, Error> {
        let (answer, answered) = tokio::sync::oneshot::channel();
        self.spawn(move |engine| drop(answer.send(engine.probe())))?;
        let status = tokio::time::timeout(PROBE_TIMEOUT, answered).await.ok().and_then(Result::ok);
        let status =
            status.ok_or_else(|| Error::new(ErrorKind::Timeout, "the driver's probe does not return"))??;
        self.can.store(status.can, Relaxed);
        let known = |count: u32| (count > 0).then_some(count as usize);
        let capabilities = Capabilities {
            levels: vec![Level::Tokens],
            context: known(status.context),
            vocabulary: known(status.vocabulary),
            slots: Some(known(status.slots).unwrap_or(DEFAULT_SLOTS)),
            cache_salt: status.can & abi::CAN_CACHE_SALT != 0,
            reports_every_id: true,
            lacks_top_k: status.can & abi::CAN_TOP_K == 0,
            task: Some(roundhouse_api::Task::Generate),
            ..Capabilities::default()
        };
        Ok(Status { capabilities: capabilities.into(), load: None })
    }

    fn accepts(&self, job: &Generation) -> Result<(), Error> {
        let sampling = job.sampling;
        let can = self.can.load(Relaxed);
        let needs = [
            ("top_k", abi::CAN_TOP_K, sampling.top_k > 0 && !sampling.is_greedy()),
            ("min_p", abi::CAN_MIN_P, sampling.min_p > 0.0 && !sampling.is_greedy()),
            ("presence_penalty", abi::CAN_PENALTIES, sampling.presence_penalty != 0.0),
            ("frequency_penalty", abi::CAN_PENALTIES, sampling.frequency_penalty != 0.0),
            ("repetition_penalty", abi::CAN_REPETITION_PENALTY, sampling.repetition_penalty != 1.0),
            ("logit_bias", abi::CAN_LOGIT_BIAS, !job.logit_bias.is_empty()),
            ("min_tokens", abi::CAN_MIN_TOKENS, job.min_tokens > 0),
            ("ignore_eos", abi::CAN_BAN_TOKENS, job.ignore_eos),
            ("logprobs", abi::CAN_LOGPROBS, job.logprobs.is_some()),
            // No flag offers these.
            ("echo", 0, job.prompt_logprobs),
            ("typical_p", 0, job.typical_p.is_some()),
            (job.constraint.as_ref().map_or("", |constraint| constraint.param), 0, job.constraint.is_some()),
        ];
        let missing = needs.into_iter().find(|(_, flag, is_needed)| *is_needed && can & flag == 0);
        missing.map_or(Ok(()), |(param, ..)| Err(Error::unhonoured(param)))
    }

    async fn generate(&self, job: Generation) -> Result<Outputs, Error> {
        let (sender, mut outputs) = mpsc::channel(BACKLOG);
        self.spawn(move |engine| engine.generate(&job, sender))?;
        let first = outputs.recv().await.transpose()?;
        Ok(stream::iter(first.map(Ok))
            .chain(stream::poll_fn(move |context| outputs.poll_recv(context)))
            .boxed())
    }
}
