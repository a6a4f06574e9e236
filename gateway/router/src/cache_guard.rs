//! Keeps tenants' cached prompts apart on an engine that takes no cache salt.
//!
//! Such an engine would tell a caller how much of its prompt was cached, and so whether somebody else had sent it.
//! The guard remembers what each caller has sent. It reports no more cached tokens than the caller's own earlier
//! prompts explain, and asks the engine not to use a cache that may be another's.

use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use futures::{StreamExt, TryStreamExt};
use roundhouse_api::{
    Backend, Capabilities, Encoding, EngineDefaults, Error, Generation, Input, Output, Outputs, Status,
    Vectors,
};

use crate::admission::AdmissionQueue;
use crate::affinity::{PrefixIndex, Prefixes};
use crate::lock;

/// Where only the engine knows the tokens, a part of a prompt is credited with no more than one for this many bytes.
const BYTES_OF_A_TOKEN: usize = 3;

/// Wraps a backend. It does nothing unless there are several tenants.
pub(crate) struct CacheGuard {
    backend: Arc<dyn Backend>,
    queue: Arc<AdmissionQueue>,
    /// Each prompt is in it twice: under its caller's salt, and under none.
    sent: Mutex<PrefixIndex>,
}

/// What a caller's own earlier prompts have in common with this one.
#[derive(Clone, Copy)]
struct OwnPrefix {
    bytes: usize,
    prompt_bytes: usize,
    /// `None` if only the engine can count them.
    prompt_tokens: Option<usize>,
    /// Another caller has sent more of the prompt.
    is_shorter_than_anothers: bool,
}

impl CacheGuard {
    pub(crate) fn new(backend: Arc<dyn Backend>, queue: Arc<AdmissionQueue>) -> Self {
        Self { backend, queue, sent: Mutex::default() }
    }

    fn remember(&self, job: &Generation) -> OwnPrefix {
        let own = Prefixes::of_input(&job.input, (Some(&job.cache_salt), &job.adapter));
        let anybodys = Prefixes::of_input(&job.input, (None::<()>, &job.adapter));
        let mut sent = lock(&self.sent);
        let bytes = sent.find(&own).length;
        let is_shorter_than_anothers = bytes < sent.find(&anybodys).length;
        sent.add(&own);
        sent.add(&anybodys);
        let prompt_tokens = if let Input::Tokens(ids) = &job.input { Some(ids.len()) } else { None };
        OwnPrefix { bytes, prompt_bytes: own.length(), prompt_tokens, is_shorter_than_anothers }
    }
}

impl OwnPrefix {
    /// The cached tokens to report. They are the same whether or not another caller has sent the prompt.
    fn cached(self, by_engine: usize, counted_by_engine: Option<usize>) -> usize {
        let share = |tokens: usize| tokens.saturating_mul(self.bytes) / self.prompt_bytes.max(1);
        let own = match self.prompt_tokens {
            _ if self.bytes == self.prompt_bytes => return by_engine,
            Some(tokens) => share(tokens),
            None => share(counted_by_engine.unwrap_or(0)).min(self.bytes / BYTES_OF_A_TOKEN),
        };
        // The engine was kept from its cache for another's sake, which is not to show.
        if self.is_shorter_than_anothers { own } else { own.min(by_engine) }
    }

    fn limit(self, mut output: Output) -> Output {
        match &mut output {
            Output::Prefilled { cached_tokens, .. } => *cached_tokens = self.cached(*cached_tokens, None),
            Output::Counted(counts) => {
                counts.cached = counts.cached.map(|cached| self.cached(cached, counts.prompt))
            }
            _ => {}
        }
        output
    }
}

#[async_trait]
impl Backend for CacheGuard {
    async fn probe(&self) -> Result<Status, Error> {
        self.backend.probe().await
    }

    fn accepts(&self, job: &Generation) -> Result<(), Error> {
        self.backend.accepts(job)
    }

    async fn generate(&self, mut job: Generation) -> Result<Outputs, Error> {
        if job.capabilities.cache_salt || !self.queue.has_several_tenants() {
            return self.backend.generate(job).await;
        }
        let own = self.remember(&job);
        // With nothing of the caller's own to find, the cache is not used at all: it may be older than this process.
        job.may_use_cache = own.bytes > 0 && !own.is_shorter_than_anothers;
        Ok(self.backend.generate(job).await?.map_ok(move |output| own.limit(output)).boxed())
    }

    async fn encode(&self, job: Encoding) -> Result<Vectors, Error> {
        self.backend.encode(job).await
    }

    async fn engine_defaults(&self, capabilities: &Capabilities, greeting: &str) -> EngineDefaults {
        self.backend.engine_defaults(capabilities, greeting).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pool::tests::Dead;

    /// The cached tokens that are reported, if the engine says that all are.
    fn cached(guard: &CacheGuard, salt: &str, ids: impl Iterator<Item = u32>) -> usize {
        let ids: Arc<[u32]> = ids.collect();
        let job = Generation {
            cache_salt: salt.into(),
            ..Generation::new(Arc::default(), Input::Tokens(ids.clone()))
        };
        guard.remember(&job).cached(ids.len(), None)
    }

    #[test]
    fn a_caller_is_told_the_same_whether_or_not_another_has_sent_its_prompt() {
        for has_another_sent_it in [false, true] {
            let guard = CacheGuard::new(Arc::new(Dead), Arc::default());
            if has_another_sent_it {
                assert_eq!(cached(&guard, "a", 0..600), 0);
            }
            assert_eq!(cached(&guard, "b", 0..200), 0);
            assert_eq!(cached(&guard, "b", 0..600), 200);
            assert_eq!(cached(&guard, "b", 0..600), 600);
        }
    }
}
