//! The encoder's thread. Jobs take turns text by text, so a query does not wait for a corpus.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};

use anyhow::Result;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};

use super::{EncoderInput, EncoderLimits};
use crate::SubmitError;

type Vectors = Vec<Vec<f32>>;

/// The bounded queue of jobs for the encoder's thread.
pub(super) struct Queue {
    /// Bounded by `permits`.
    arrivals: mpsc::Sender<Job>,
    permits: Arc<Semaphore>,
    capacity: usize,
    thread: JoinHandle<()>,
}

/// The texts of one call that are still to be encoded, and the vectors of those that are done.
struct Job {
    permit: OwnedSemaphorePermit,
    texts: VecDeque<EncoderInput>,
    vectors: Vectors,
    /// Dropped if a step fails.
    reply: oneshot::Sender<Vectors>,
}

impl Queue {
    /// `encode` gets at most `step_tokens` at a time, or one text.
    pub(super) fn start(
        limits: EncoderLimits,
        step_tokens: usize,
        mut encode: impl FnMut(&[&EncoderInput]) -> Result<Vectors> + Send + 'static,
    ) -> Result<Self> {
        let (arrivals, inbox) = mpsc::channel::<Job>();
        let thread = thread::Builder::new().name("encoder".into()).spawn(move || {
            let mut jobs = VecDeque::new();
            loop {
                jobs.extend(inbox.try_iter());
                jobs.retain(|job| !job.reply.is_closed());
                if !jobs.is_empty() {
                    step(&mut jobs, limits.running, step_tokens, &mut encode);
                } else if let Ok(job) = inbox.recv() {
                    jobs.push_back(job);
                } else {
                    return;
                }
            }
        })?;
        let capacity = limits.jobs.min(Semaphore::MAX_PERMITS);
        Ok(Self { arrivals, permits: Arc::new(Semaphore::new(capacity)), capacity, thread })
    }

    pub(super) fn jobs(&self) -> Option<usize> {
        (!self.thread.is_finished()).then(|| self.capacity - self.permits.available_permits())
    }

    pub(super) fn submit(&self, texts: Vec<EncoderInput>) -> Result<oneshot::Receiver<Vectors>, SubmitError> {
        let permit = self.permits.clone().try_acquire_owned().map_err(|_| SubmitError::QueueFull)?;
        let (reply, receiver) = oneshot::channel();
        let job = Job { permit, texts: texts.into(), vectors: Vec::new(), reply };
        self.arrivals.send(job).map(|()| receiver).map_err(|_| SubmitError::Stopped)
    }
}

fn step(
    jobs: &mut VecDeque<Job>,
    running: usize,
    step_tokens: usize,
    encode: &mut impl FnMut(&[&EncoderInput]) -> Result<Vectors>,
) {
    let turns = jobs.len().min(running);
    let mut tokens = 0;
    let rounds = jobs.iter().take(turns).map(|job| job.texts.len()).max().unwrap_or(0);
    let in_turn = (0..rounds).flat_map(|round| {
        jobs.iter()
            .take(turns)
            .enumerate()
            .filter_map(move |(owner, job)| Some((owner, job.texts.get(round)?)))
    });
    let (owners, texts): (Vec<usize>, Vec<&EncoderInput>) = in_turn
        .take_while(|(_, text)| {
            tokens += text.ids.len();
            tokens <= step_tokens || tokens == text.ids.len()
        })
        .unzip();
    let outcome =
        catch_unwind(AssertUnwindSafe(|| if texts.is_empty() { Ok(Vec::new()) } else { encode(&texts) }));
    let vectors =
        outcome.ok().and_then(|outcome| outcome.inspect_err(|error| tracing::error!("{error:#}")).ok());
    let failed = vectors.is_none();
    for (owner, vector) in owners.iter().zip(vectors.into_iter().flatten()) {
        jobs[*owner].texts.pop_front();
        jobs[*owner].vectors.push(vector);
    }

    // Those that had a turn go behind the others that are running.
    let served = Vec::from_iter(jobs.drain(..owners.iter().max().map_or(turns, |last| last + 1)));
    let mut end = turns - served.len();
    for job in served {
        if job.texts.is_empty() {
            // Before the reply, so that the caller's next job finds room.
            drop(job.permit);
            let _ = job.reply.send(job.vectors);
        } else if !failed {
            jobs.insert(end, job);
            end += 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PANICS: u32 = 99;

    /// Its model tells the first id of each text of a step, and then waits to be let go on.
    fn queue(jobs: usize) -> (Queue, mpsc::Receiver<Vec<u32>>, mpsc::Sender<()>) {
        let ((tell, steps), (go, wait)) = (mpsc::channel(), mpsc::channel());
        let limits = EncoderLimits { scores: false, vocabulary: 100, context: 9, running: 2, jobs };
        let encode = move |texts: &[&EncoderInput]| {
            let ids = Vec::from_iter(texts.iter().map(|text| text.ids[0]));
            let _ = (tell.send(ids.clone()), wait.recv());
            assert!(!ids.contains(&PANICS));
            Ok(ids.iter().map(|id| vec![*id as f32]).collect())
        };
        (Queue::start(limits, 4, encode).unwrap(), steps, go)
    }

    fn texts(ids: impl IntoIterator<Item = u32>, len: usize) -> Vec<EncoderInput> {
        ids.into_iter()
            .map(|id| EncoderInput { ids: vec![id; len], second_part: len, prompt_len: 0 })
            .collect()
    }

    #[test]
    fn jobs_take_turns_a_full_queue_refuses_and_a_dropped_job_is_not_computed() {
        let (queue, steps, go) = queue(3);
        let corpus = queue.submit(texts(0..6, 2)).unwrap();
        assert_eq!(steps.recv().unwrap(), [0, 1]);
        let [dropped, query] = [20, 30].map(|id| queue.submit(texts([id], 1)).unwrap());
        assert_eq!((queue.submit(vec![]).err(), queue.jobs()), (Some(SubmitError::QueueFull), Some(3)));
        drop((dropped, go));
        assert_eq!(query.blocking_recv().unwrap(), [[30.0]]);
        assert_eq!(corpus.blocking_recv().unwrap().concat(), [0.0, 1.0, 2.0, 3.0, 4.0, 5.0]);
        assert_eq!(Vec::from_iter(steps.try_iter()), [vec![2, 30], vec![3, 4], vec![5]]);
        assert_eq!(queue.jobs(), Some(0));
    }

    #[test]
    fn random_jobs_get_their_own_vectors_and_a_panic_fails_only_its_step() {
        let ((queue, _, _), mut rng) = (queue(999), fastrand::Rng::with_seed(1));
        let bad = queue.submit(texts([PANICS], 9)).unwrap();
        let jobs = Vec::from_iter((0..200).map(|_| {
            let ids = rng.u32(..9)..rng.u32(..20);
            (queue.submit(texts(ids.clone(), rng.usize(1..9))).unwrap(), ids)
        }));
        assert!(bad.blocking_recv().is_err());
        for (reply, ids) in jobs {
            assert_eq!(reply.blocking_recv().unwrap(), Vec::from_iter(ids.map(|id| vec![id as f32])));
        }
    }
}
