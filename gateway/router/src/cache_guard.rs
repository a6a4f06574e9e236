//! Keeps tenants' cached prompts apart on an engine that takes no cache salt.
//!
//! Such an engine would tell a caller how much of its prompt was cached, and so whether somebody else had sent it.
//! The guard remembers what each caller has sent. It reports the cached tokens that the caller's own earlier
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
    history: Arc<Mutex<History>>,
}

/// What the engine has been sent, and what it has said of its cache.
#[derive(Default)]
struct History {
    /// Each prompt is in it under no salt, and once the engine has read it, under its caller's too.
    prefixes: PrefixIndex,
    /// The fewest cached tokens that it has reported, other than none. Hosted APIs cache only long prefixes.
    shortest_hit: Option<usize>,
}

/// What a caller's own earlier prompts have in common with this one.
struct OwnPrefix {
    history: Arc<Mutex<History>>,
    /// The prompt under the caller's salt, until the engine has read it.
    unread: Option<Prefixes>,
    /// A shorter prefix is not reported.
    shortest_hit: Option<usize>,
    bytes: usize,
    prompt_bytes: usize,
    /// `None` if only the engine can count them.
    prompt_tokens: Option<usize>,
    /// Another caller has sent more of the prompt.
    is_shorter_than_anothers: bool,
}

impl CacheGuard {
    pub(crate) fn new(backend: Arc<dyn Backend>, queue: Arc<AdmissionQueue>) -> Self {
        Self { backend, queue, history: Arc::default() }
    }

    fn remember(&self, job: &Generation) -> OwnPrefix {
        let own = Prefixes::of_input(&job.input, (Some(&job.cache_salt), &job.adapter));
        let anybodys = Prefixes::of_input(&job.input, (None::<()>, &job.adapter));
        let mut history = lock(&self.history);
        let bytes = history.prefixes.find(&own).length;
        let is_shorter_than_anothers = bytes < history.prefixes.find(&anybodys).length;
        history.prefixes.add(&anybodys);
        OwnPrefix {
            history: self.history.clone(),
            shortest_hit: if job.capabilities.cache_switch { Some(1) } else { history.shortest_hit },
            bytes,
            prompt_bytes: own.length(),
            prompt_tokens: if let Input::Tokens(ids) = &job.input { Some(ids.len()) } else { None },
            is_shorter_than_anothers,
            unread: Some(own),
        }
    }
}

impl OwnPrefix {
    /// The cached tokens to report. Unless the caller has sent all of the prompt before, they do not depend on
    /// `by_engine`, which would show whether another caller has.
    fn cached(&self, by_engine: usize, counted_by_engine: Option<usize>) -> usize {
        if by_engine > 0 {
            let shortest_hit = &mut lock(&self.history).shortest_hit;
            *shortest_hit = Some(shortest_hit.map_or(by_engine, |shortest| shortest.min(by_engine)));
        }
        let share = |tokens: usize| tokens.saturating_mul(self.bytes) / self.prompt_bytes.max(1);
        let own = match self.prompt_tokens {
            _ if self.bytes == self.prompt_bytes => return by_engine,
            Some(tokens) => share(tokens),
            None => share(counted_by_engine.unwrap_or(0)).min(self.bytes / BYTES_OF_A_TOKEN),
        };
        if self.shortest_hit.is_some_and(|shortest| own >= shortest) { own } else { 0 }
    }

    fn limit(&mut self, mut output: Output) -> Output {
        match &mut output {
            Output::Prefilled { cached_tokens, .. } => *cached_tokens = self.cached(*cached_tokens, None),
            Output::Counted(counts) => {
                counts.cached = counts.cached.map(|cached| self.cached(cached, counts.prompt))
            }
            Output::Progress | Output::Interrupted(_) => {}
            // Only a reply shows that the engine has read the whole prompt.
            _ => {
                if let Some(prefixes) = self.unread.take() {
                    lock(&self.history).prefixes.add(&prefixes);
                }
            }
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
        let mut own = self.remember(&job);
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

    fn job(cache_switch: bool, salt: &str, tokens: u32) -> Generation {
        let capabilities = Arc::new(Capabilities { cache_switch, ..Capabilities::default() });
        Generation {
            cache_salt: salt.into(),
            ..Generation::new(capabilities, Input::Tokens((0..tokens).collect()))
        }
    }

    /// Runs the job to its first token, and returns the cached tokens that are reported.
    fn cached(guard: &CacheGuard, job: &Generation, by_engine: usize) -> usize {
        let mut own = guard.remember(job);
        let cached = own.cached(by_engine, None);
        own.limit(Output::Reasoning("a".into()));
        cached
    }

    #[test]
    fn a_caller_is_told_the_same_whether_or_not_another_has_sent_its_prompt() {
        for has_another_sent_it in [false, true] {
            for by_engine in [0, 200, 600] {
                for (cache_switch, own_part) in [(true, 200), (false, 0)] {
                    let guard = CacheGuard::new(Arc::new(Dead), Arc::default());
                    if has_another_sent_it {
                        assert_eq!(cached(&guard, &job(cache_switch, "a", 600), 0), 0);
                    }
                    assert_eq!(cached(&guard, &job(cache_switch, "b", 200), 0), 0);
                    assert_eq!(cached(&guard, &job(cache_switch, "b", 600), by_engine), own_part);
                    assert_eq!(cached(&guard, &job(cache_switch, "b", 600), 599), 599);
                }
            }
        }
    }

    #[test]
    fn a_prefix_is_reported_once_the_engine_has_shown_that_it_caches_one_so_short() {
        let guard = CacheGuard::new(Arc::new(Dead), Arc::default());
        // Long prefixes are matched in steps, so the last is credited with a little under its 1,600.
        for (tokens, by_engine, reported) in [(200, 0, 0), (1200, 0, 0), (1600, 1024, 0), (2000, 1536, 1555)]
        {
            assert_eq!(cached(&guard, &job(false, "a", tokens), by_engine), reported, "{tokens}");
        }
    }

    #[test]
    fn a_prompt_that_the_engine_has_not_read_is_not_its_callers_own() {
        let guard = CacheGuard::new(Arc::new(Dead), Arc::default());
        cached(&guard, &job(true, "a", 600), 0);
        guard.remember(&job(true, "b", 600)).limit(Output::Progress);
        assert_eq!(cached(&guard, &job(true, "b", 600), 600), 0);
    }
}
