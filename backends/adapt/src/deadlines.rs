//! Bounds how long an engine may keep a job waiting. Only output counts as a sign of life: an engine that
//! has hung may well go on sending keep-alive comments.

use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use async_trait::async_trait;
use futures::{FutureExt, StreamExt, stream};
use roundhouse_api::{
    Backend, Capabilities, Encoding, EngineDefaults, Error, Generation, Output, Outputs, Status, Vectors,
};
use tokio::time::{Instant, sleep, timeout};

/// Wraps a backend, and fails a job whose first or next token takes too long.
pub struct Deadlines {
    pub backend: Arc<dyn Backend>,
    pub first_token: Duration,
    pub next_token: Duration,
}

#[async_trait]
impl Backend for Deadlines {
    async fn probe(&self) -> Result<Status, Error> {
        self.backend.probe().await
    }

    fn accepts(&self, job: &Generation) -> Result<(), Error> {
        self.backend.accepts(job)
    }

    async fn generate(&self, job: Generation) -> Result<Outputs, Error> {
        let first_token = self.first_token;
        let next_token = self.next_token;
        let asked = Instant::now();
        let mut outputs = timeout(first_token, self.backend.generate(job))
            .await
            .map_err(|_| Error::silent(first_token))??;
        let mut limit = first_token;
        let mut left = first_token.saturating_sub(asked.elapsed());
        // One timer serves all waits, since moving its deadline later takes no lock.
        let mut timer = Box::pin(sleep(left));
        let mut is_waiting = false;
        Ok(Box::pin(stream::poll_fn(move |context| {
            let Poll::Ready(output) = outputs.poll_next_unpin(context) else {
                // The clock runs only from here, so a slow client never counts against the engine.
                if !std::mem::replace(&mut is_waiting, true) {
                    timer.as_mut().reset(Instant::now() + left);
                }
                return timer.poll_unpin(context).map(|()| Some(Err(Error::silent(limit))));
            };
            is_waiting = false;
            match &output {
                Some(Ok(Output::Prefilled { .. } | Output::Counted(_))) => {}
                Some(Ok(Output::Progress)) => left = limit,
                _ => {
                    limit = next_token;
                    left = next_token;
                }
            }
            Poll::Ready(output)
        })))
    }

    async fn encode(&self, job: Encoding) -> Result<Vectors, Error> {
        timeout(self.first_token, self.backend.encode(job))
            .await
            .map_err(|_| Error::silent(self.first_token))?
    }

    async fn engine_defaults(&self, capabilities: &Capabilities, greeting: &str) -> EngineDefaults {
        self.backend.engine_defaults(capabilities, greeting).await
    }
}
