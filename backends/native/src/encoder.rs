//! The [`Backend`] over a model that embeds or reranks.

use std::time::Duration;

use async_trait::async_trait;
use roundhouse_api::{
    Backend, Capabilities, Encoding, Error, ErrorKind, Generation, Level, Load, Outputs, Passage, Status,
    Task, Vectors,
};
use roundhouse_engine::{Encoder, EncoderInput, SubmitError};

/// A backend that runs an embedding or reranking model in this process.
pub(crate) struct NativeEncoder(pub(crate) Encoder);

fn cannot_generate() -> Error {
    Error::unsupported("model", "this one is an encoder, and generates no text")
}

fn failed() -> Error {
    Error::new(ErrorKind::Unavailable, "the encoder has failed")
}

#[async_trait]
impl Backend for NativeEncoder {
    async fn probe(&self) -> Result<Status, Error> {
        let load = self.0.current_load().ok_or_else(failed)?;
        let limits = self.0.limits();
        let capabilities = Capabilities {
            task: Some(if limits.scores { Task::Rerank } else { Task::Embed }),
            levels: vec![Level::Tokens],
            context: Some(limits.context),
            vocabulary: Some(limits.vocabulary),
            slots: Some(limits.running),
            max_sequences: Some(limits.jobs),
            // It keeps nothing of one caller's for another.
            cache_salt: true,
            ..Capabilities::default()
        };
        let load = Load { running: load.running, waiting: load.waiting, ..Load::default() };
        Ok(Status { capabilities: capabilities.into(), load: Some(load) })
    }

    fn accepts(&self, _: &Generation) -> Result<(), Error> {
        Err(cannot_generate())
    }

    async fn generate(&self, _: Generation) -> Result<Outputs, Error> {
        Err(cannot_generate())
    }

    async fn encode(&self, job: Encoding) -> Result<Vectors, Error> {
        let text = |passage: &Passage| EncoderInput {
            ids: passage.ids.clone(),
            second_part: passage.second_part,
            prompt_len: passage.prompt_len,
        };
        let rows =
            self.0.encode(job.passages.iter().map(text).collect()).await.map_err(
                |refusal| match refusal {
                    SubmitError::QueueFull => {
                        let message = format!("the encoder is full, with {} requests", self.0.limits().jobs);
                        Error::new(ErrorKind::Overloaded, message).retry_after(Duration::from_secs(1))
                    }
                    SubmitError::Stopped => failed(),
                    other => {
                        Error::new(ErrorKind::Invalid, format!("the encoder refused the request: {other:?}"))
                    }
                },
            )?;
        Ok(Vectors { rows, tokens: None })
    }
}
