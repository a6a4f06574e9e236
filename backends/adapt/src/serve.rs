//! One request on one backend: a job for each choice, and their events merged.

use std::sync::{Arc, LazyLock};

use async_stream::try_stream;
use futures::stream::{self, FuturesUnordered};
use futures::{FutureExt, StreamExt, TryFutureExt};
use roundhouse_api::{
    Backend, Error, ErrorKind, Event, Events, FinishReason, Generation, Output, Outputs, Prompt, Request,
};
use tokio::sync::Semaphore;

use crate::Model;
use crate::choice::Choice;

/// Requests heavier than this take turns to be prepared. That work cannot be cancelled, and must not
/// occupy every blocking thread while light requests wait.
const HEAVY: usize = 64 << 10;
static HEAVY_TURNS: LazyLock<Semaphore> = LazyLock::new(|| {
    Semaphore::new(std::thread::available_parallelism().map_or(1, |cores| cores.get().div_ceil(2)))
});

impl Model {
    /// Returns once the backend has accepted the request.
    pub async fn serve(
        self: Arc<Self>,
        backend: Arc<dyn Backend>,
        request: Arc<Request>,
    ) -> Result<Events, Error> {
        let status = backend.probe().await?;
        let (model, shared) = (self.clone(), request.clone());
        let is_heavy = request.prompts.iter().map(Prompt::weight).sum::<usize>() > HEAVY;
        let turn = if is_heavy { HEAVY_TURNS.acquire().await.ok() } else { None };
        let prompts = tokio::task::spawn_blocking(move || {
            let _turn = turn;
            model.prepare(&shared, status)
        });
        let prompts = prompts.await;
        let prompts =
            prompts.map_err(|_| Error::new(ErrorKind::Internal, "preparing the prompt failed"))??;

        if let Some(allowance) = &request.allowance {
            let sum = |count: fn(&Generation) -> usize| {
                prompts.iter().map(|prompt| count(&prompt.job)).sum::<usize>()
            };
            allowance.reserve(sum(|job| job.prompt.len()), request.n * sum(|job| job.max_tokens)).await?;
        }

        let stops: Arc<[String]> = request.stop.clone().into();
        let mut opening = FuturesUnordered::new();
        for prepared in prompts.into_iter().map(Arc::new) {
            for copy in 0..request.n {
                let choice =
                    Choice::new(self.clone(), prepared.clone(), stops.clone(), opening.len(), copy == 0);
                // Far apart, so that a choice does not repeat the first choice of a nearby seed.
                let seed = prepared.job.seed.wrapping_add((copy as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15));
                let job = Generation { seed, ..prepared.job.clone() };
                opening.push(open(backend.clone(), job).map_ok(|outputs| choice.events(outputs)).boxed());
            }
        }

        // An engine with few slots accepts later choices only as earlier ones end. So this waits for
        // the first, and takes the answers that are in by then.
        let mut accepted = Vec::from_iter(opening.next().await.transpose()?);
        while let Some(Some(events)) = tokio::task::unconstrained(opening.next()).now_or_never() {
            accepted.push(events?);
        }
        let late = opening.into_iter().map(|events| events.try_flatten_stream().boxed());
        let merged = stream::select_all(accepted.into_iter().chain(late));
        Ok(Box::pin(try_stream! {
            for await event in merged {
                yield event?;
            }
            yield Event::Done;
        }))
    }
}

async fn open(backend: Arc<dyn Backend>, job: Generation) -> Result<Outputs, Error> {
    if job.max_tokens > 0 || job.prompt_logprobs {
        return backend.generate(job).await;
    }
    let nothing =
        [Output::Prefilled { cached_tokens: 0, scores: vec![] }, Output::Finished(FinishReason::Length)];
    Ok(stream::iter(nothing.map(Ok)).boxed())
}
