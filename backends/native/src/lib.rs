//! The [`Backend`] over Roundhouse's own engine.

mod encoder;
mod grammar;
mod images;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use async_stream::try_stream;
use async_trait::async_trait;
use roundhouse_api::{
    Alternative, Backend, Capabilities, Error, ErrorKind, FinishReason, Generation, ImageReader, Input,
    KvLoad, Level, Load, Output, Outputs, Scores, Status, Task, Token,
};
use roundhouse_engine::{
    self as engine, Encoder, EndReason, Engine, Job, SampledToken, Sampler, SubmitError,
};
pub use roundhouse_engine::{
    ADAPTER_FILES, Companions, Depth, Isa, KvCacheType, MAX_STEP_TOKENS, Options, PROCESSOR_FILES, Placement,
    PreviousDevice, Quantize, bench, check_adapter, check_config, check_draft, check_projector, doctor,
    gguf_files, head_suffix, lacks_gguf_header,
};

use crate::encoder::NativeEncoder;
use crate::grammar::Grammars;
use crate::images::{NativeImageReader, engine_image};

const STUCK: &str =
    "could not be followed any further: it is too intricate, or the model has no token for it";

/// Whether the model at `path` is an encoder, which runs only on the CPU.
pub fn is_encoder(path: &Path) -> bool {
    Encoder::is_at(path)
}

/// Loads the model in a folder or a GGUF file. Also returns the device that it runs on. This blocks.
pub fn load(
    path: &Path,
    options: Options,
    companions: Companions,
) -> anyhow::Result<(Arc<dyn Backend>, Placement)> {
    if is_encoder(path) {
        anyhow::ensure!(companions.adapters.is_empty(), "an encoder takes no `adapters`");
        anyhow::ensure!(companions.draft.is_none(), "an encoder takes no `draft`");
        anyhow::ensure!(companions.projector.is_none(), "an encoder takes no `mmproj`");
        anyhow::ensure!(companions.kv_cache_dir.is_none(), "an encoder takes no `kv_cache_dir`");
        return Ok((Arc::new(NativeEncoder(Encoder::load(path, options)?)), Placement::Cpu));
    }
    let engine = Engine::load_with(path, options, companions)?;
    let grammars = Grammars::new(engine.limits().vocabulary);
    let device = engine.device();
    let image_reader =
        engine.image_processor().map(|processor| Arc::new(NativeImageReader(processor.clone())) as _);
    Ok((Arc::new(Native { engine, grammars, image_reader }), device))
}

/// The backend over a generating engine in this process.
struct Native {
    engine: Engine,
    grammars: Grammars,
    image_reader: Option<Arc<dyn ImageReader>>,
}

impl Native {
    fn adapter(&self, name: &str) -> Result<u16, Error> {
        let place = self.engine.adapters().iter().zip(0..).find(|(known, _)| *known == name);
        place.map(|(_, place)| place).ok_or_else(|| self.refusal(SubmitError::UnknownAdapter))
    }

    fn refusal(&self, refusal: SubmitError) -> Error {
        match refusal {
            SubmitError::QueueFull => {
                let message =
                    format!("the engine is full, with {} sequences", self.engine.limits().sequences);
                Error::new(ErrorKind::Overloaded, message).retry_after(Duration::from_secs(1))
            }
            SubmitError::Stopped => Error::new(ErrorKind::Unavailable, "the engine has stopped"),
            SubmitError::EmptyPrompt
            | SubmitError::UnknownToken(_)
            | SubmitError::UnknownAdapter
            | SubmitError::MisplacedImage
            | SubmitError::TooLong => {
                Error::new(ErrorKind::Invalid, format!("the engine refused the request: {refusal:?}"))
            }
        }
    }
}

#[async_trait]
impl Backend for Native {
    async fn probe(&self) -> Result<Status, Error> {
        let engine::Load { running, waiting, kv_tokens, preemptions, drafted, confirmed } =
            self.engine.current_load().ok_or_else(|| self.refusal(SubmitError::Stopped))?;
        let limits = self.engine.limits();
        let capabilities = Capabilities {
            task: Some(Task::Generate),
            levels: vec![Level::Tokens],
            context: Some(limits.context),
            vocabulary: Some(limits.vocabulary),
            slots: Some(limits.running),
            max_sequences: Some(limits.sequences),
            images: self.image_reader.is_some(),
            image_reader: self.image_reader.clone(),
            cache_salt: true,
            reports_every_id: true,
            adapters: self.engine.adapters().to_vec(),
            ..Capabilities::default()
        };
        let kv = Some(KvLoad { tokens: kv_tokens, capacity: limits.kv_tokens, preemptions });
        Ok(Status {
            capabilities: capabilities.into(),
            load: Some(Load { running, waiting, kv, drafted, confirmed }),
        })
    }

    fn accepts(&self, job: &Generation) -> Result<(), Error> {
        job.constraint.iter().try_for_each(grammar::check)
    }

    async fn generate(&self, generation: Generation) -> Result<Outputs, Error> {
        let adapter = generation.adapter.as_deref().map(|name| self.adapter(name)).transpose()?;
        let (guide, param) = match &generation.constraint {
            Some(constraint) => (
                Some(self.grammars.guide(constraint, generation.cache_salt.clone()).await?),
                constraint.param,
            ),
            None => (None, ""),
        };
        let submitted = self.engine.submit_guided(job(generation, adapter)?, guide);
        let mut outputs = submitted.map_err(|refusal| self.refusal(refusal))?;
        Ok(Box::pin(try_stream! {
            let reason = loop {
                yield match outputs.next().await {
                    engine::Output::Prefilled { cached_tokens, scores: sampled } => {
                        Output::Prefilled { cached_tokens, scores: sampled.into_iter().filter_map(scores).collect() }
                    }
                    engine::Output::Token(sampled) => Output::Token(Token::of_id(sampled.token, scores(sampled))),
                    engine::Output::Ended(reason) => break reason,
                };
            };
            yield Output::Finished(match reason {
                EndReason::Stop => FinishReason::Stop,
                EndReason::Length => FinishReason::Length,
                EndReason::Stuck => Err(Error::invalid(param, STUCK))?,
                EndReason::Failed(cause) => Err(Error::new(ErrorKind::Internal, cause))?,
            });
        }))
    }
}

fn job(generation: Generation, adapter: Option<u16>) -> Result<Job, Error> {
    let (Input::Tokens(prompt), Some(max_tokens)) = (&generation.input, generation.max_tokens) else {
        return Err(Error::new(ErrorKind::Internal, "the native engine takes only token ids"));
    };
    let sampling = generation.sampling;
    Ok(Job {
        prompt: prompt.to_vec(),
        images: generation.images.iter().map(engine_image).collect(),
        max_tokens,
        min_tokens: generation.min_tokens,
        stop_tokens: generation.ending_tokens().collect(),
        banned_tokens: if generation.ignore_eos { generation.end_tokens.to_vec() } else { vec![] },
        sampler: Sampler {
            repetition_penalty: sampling.repetition_penalty as f32,
            presence_penalty: sampling.presence_penalty as f32,
            frequency_penalty: sampling.frequency_penalty as f32,
            logit_bias: generation.logit_bias.iter().map(|&(token, bias)| (token, bias as f32)).collect(),
            temperature: sampling.temperature as f32,
            top_k: sampling.top_k,
            top_p: sampling.top_p as f32,
            min_p: sampling.min_p as f32,
            typical_p: generation.typical_p.unwrap_or(1.0) as f32,
        },
        seed: generation.seed.unwrap_or_else(|| fastrand::u64(..)),
        logprobs: generation.logprobs,
        score_prompt: generation.prompt_logprobs,
        cache_salt: generation.cache_salt.to_string(),
        adapter,
    })
}

fn scores(sampled: SampledToken) -> Option<Scores> {
    let top = sampled.top.into_iter().map(|(id, logprob)| Alternative::of_id(id, logprob));
    Some(Scores { logprob: sampled.logprob?, top: top.collect() })
}
