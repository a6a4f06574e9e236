//! The handle to a running engine.

use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::thread::{self, JoinHandle, Thread};

use anyhow::{Result, anyhow};
use tokio::sync::Semaphore;

use crate::disk::DiskCache;
use crate::guide::{MaskWorkers, Masks};
use crate::images::PlacedImage;
use crate::layers::Model;
use crate::scheduler::{Scheduler, SchedulerConfig};
use crate::sequence::{CHANNEL, Sequence};
use crate::speculate::Speculator;
use crate::worker::{ImageEncoder, ImageInputs, Worker};
use crate::{Guide, ImageProcessor, Job, Limits, Load, Outputs, Placement, SubmitError};

/// A loaded model with its own thread. Jobs are submitted to it from any thread.
pub struct Engine {
    limits: Limits,
    pub(crate) device: Placement,
    pub(crate) adapters: Vec<String>,
    image_processor: Option<Arc<ImageProcessor>>,
    /// Bounded by `permits`.
    arrivals: mpsc::Sender<Sequence>,
    permits: Arc<Semaphore>,
    load: Arc<Mutex<Load>>,
    /// After `arrivals`, so that the worker wakes to find that channel closed.
    worker: WakeOnDrop,
}

/// Wakes the worker's thread when the engine is dropped, so that it can end.
struct WakeOnDrop {
    /// `None` only while this is dropped.
    handle: Option<JoinHandle<()>>,
    thread: Thread,
    join: bool,
}

impl Drop for WakeOnDrop {
    fn drop(&mut self) {
        self.thread.unpark();
        if self.join
            && let Some(handle) = self.handle.take()
        {
            let _ = handle.join();
        }
    }
}

impl Engine {
    pub(crate) fn start(
        model: impl Model,
        capacity: SchedulerConfig,
        limits: Limits,
        images: Option<ImageInputs>,
        speculator: Speculator,
        disk: Option<DiskCache>,
    ) -> Result<Self> {
        let mut secret = [0; 32];
        getrandom::fill(&mut secret).map_err(|error| anyhow!("the system has no random numbers: {error}"))?;
        let (arrivals, inbox) = mpsc::channel();
        let load = Arc::<Mutex<Load>>::default();
        let image_processor = images.as_ref().map(|images| images.processor.clone());
        // What is still to be saved must not be lost to the end of the process.
        let join = disk.is_some();
        let worker = Worker {
            images: images.map(ImageEncoder::new),
            model,
            scheduler: Scheduler::new(SchedulerConfig { has_second_tier: disk.is_some(), ..capacity }),
            disk,
            speculator,
            mask_workers: MaskWorkers::spawn()?,
            arrivals: inbox,
            load: load.clone(),
            secret,
        };
        let worker = thread::Builder::new().name("engine".into()).spawn(move || {
            if let Err(error) = worker.run() {
                tracing::error!("the engine has stopped: {error:#}");
            }
        })?;
        let permits = Arc::new(Semaphore::new(limits.sequences.min(Semaphore::MAX_PERMITS)));
        let worker = WakeOnDrop { thread: worker.thread().clone(), handle: Some(worker), join };
        Ok(Self {
            limits,
            device: Placement::Cpu,
            adapters: Vec::new(),
            image_processor,
            arrivals,
            permits,
            load,
            worker,
        })
    }

    /// Makes dropping the engine wait for its thread. A GPU's libraries take themselves apart when the
    /// process exits, and must not be in use then.
    pub(crate) fn joined_on_drop(mut self) -> Self {
        self.worker.join = true;
        self
    }

    pub fn limits(&self) -> Limits {
        self.limits
    }

    /// Where the model runs; never [`Placement::Auto`].
    pub fn device(&self) -> Placement {
        self.device
    }

    pub fn adapters(&self) -> &[String] {
        &self.adapters
    }

    /// `None` if the model takes no images.
    pub fn image_processor(&self) -> Option<&Arc<ImageProcessor>> {
        self.image_processor.as_ref()
    }

    /// `None` if the engine's thread has died.
    pub fn current_load(&self) -> Option<Load> {
        (!self.worker.handle.as_ref()?.is_finished())
            .then(|| *self.load.lock().unwrap_or_else(PoisonError::into_inner))
    }

    pub fn submit(&self, job: Job) -> Result<Outputs, SubmitError> {
        self.submit_guided(job, None)
    }

    /// With a guide, a stop token can be drawn only where it lets the text end, and the job stops when the
    /// text is complete, even short of `min_tokens`.
    pub fn submit_guided(&self, mut job: Job, guide: Option<Box<dyn Guide>>) -> Result<Outputs, SubmitError> {
        let biased = job.sampler.logit_bias.iter().map(|(token, _)| token);
        let mut tokens = job.prompt.iter().chain(&job.stop_tokens).chain(&job.banned_tokens).chain(biased);
        if let Some(token) = tokens.find(|token| **token as usize >= self.limits.vocabulary) {
            return Err(SubmitError::UnknownToken(*token));
        }
        if job.adapter.is_some_and(|adapter| usize::from(adapter) >= self.adapters.len()) {
            return Err(SubmitError::UnknownAdapter);
        }
        if job.prompt.is_empty() {
            return Err(SubmitError::EmptyPrompt);
        }
        let room = self.limits.context.checked_sub(job.prompt.len()).ok_or(SubmitError::TooLong)?;
        job.max_tokens = job.max_tokens.min(room);
        let images =
            PlacedImage::all_of(&job, self.image_processor.as_deref()).ok_or(SubmitError::MisplacedImage)?;

        let permit = self.permits.clone().try_acquire_owned().map_err(|_| SubmitError::QueueFull)?;
        let (sender, receiver) = tokio::sync::mpsc::channel(CHANNEL);
        let masks = guide.map(|guide| Masks::new(guide, &job, self.limits.vocabulary));
        self.arrivals
            .send(Sequence::new(job, images, masks, sender, permit))
            .map_err(|_| SubmitError::Stopped)?;
        let worker = self.worker.thread.clone();
        worker.unpark();
        Ok(Outputs { receiver, worker })
    }
}

#[cfg(test)]
mod tests {
    use roundhouse_kernels::{Batch, SampleRequest, SampledToken, Sampler};

    use super::*;
    use crate::{EndReason, Output};

    const PANICS: u32 = 1;
    const LOSES_THE_DEVICE: u32 = 2;

    /// Always draws zero, unless a token of the batch tells it to fail.
    #[derive(Default)]
    struct Faulty {
        lost: bool,
    }

    impl Model for Faulty {
        fn forward(&mut self, batch: &Batch) {
            assert!(!batch.tokens.contains(&PANICS));
            self.lost = batch.tokens.contains(&LOSES_THE_DEVICE);
        }
        fn sample(&mut self, _: &[SampleRequest], out: &mut [Option<SampledToken>]) -> Result<()> {
            anyhow::ensure!(!self.lost, "the device is lost");
            out.fill(Some(SampledToken::default()));
            Ok(())
        }
    }

    /// An engine that runs one sequence in a step.
    fn engine() -> Engine {
        let limits = Limits { vocabulary: 3, context: 320, kv_tokens: 640, running: 1, sequences: 4 };
        Engine::start(
            Faulty::default(),
            SchedulerConfig { blocks: 40, step_tokens: 8, sequences: 1, ..SchedulerConfig::default() },
            limits,
            None,
            Speculator::default(),
            None,
        )
        .unwrap()
    }

    fn job(token: u32) -> Job {
        Job {
            prompt: vec![token],
            images: vec![],
            max_tokens: 300,
            min_tokens: 0,
            stop_tokens: vec![],
            banned_tokens: vec![],
            sampler: Sampler::GREEDY,
            seed: 0,
            logprobs: None,
            score_prompt: false,
            cache_salt: String::new(),
            adapter: None,
        }
    }

    async fn ending(mut outputs: Outputs) -> EndReason {
        loop {
            if let Output::Ended(ending) = outputs.next().await {
                return ending;
            }
        }
    }

    #[tokio::test]
    async fn a_panicking_step_fails_its_own_jobs_and_the_rest_go_on() {
        let engine = engine();
        let [before, bad, after] = [0, PANICS, 0].map(|token| engine.submit(job(token)).unwrap());
        assert_eq!(ending(bad).await, EndReason::Failed("a step of the engine failed"));
        assert_eq!([ending(before).await, ending(after).await], [EndReason::Length; 2]);
        assert_eq!(engine.current_load(), Some(Load::default()));
    }

    #[tokio::test]
    async fn a_dead_worker_fails_every_job_and_shows_in_the_load() {
        let engine = engine();
        for outputs in [0, LOSES_THE_DEVICE].map(|token| engine.submit(job(token)).unwrap()).into_iter().rev()
        {
            assert_eq!(ending(outputs).await, EndReason::Failed("the engine has stopped"));
        }
        while engine.current_load().is_some() {
            thread::yield_now();
        }
        assert_eq!(engine.submit(job(0)).err(), Some(SubmitError::Stopped));
    }
}
