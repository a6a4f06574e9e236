//! The wire APIs. Each is a decoder into one request and an encoder out of its events; nothing below knows which.

mod anthropic;
mod body;
mod content;
mod errors;
mod fields;
mod grammar;
mod ollama;
mod openai;
mod reading;
mod reply;
mod responses;
mod tgi;
mod tokens;
mod tools;
mod vectors;

use std::time::Instant;

use roundhouse_api::{Caller, Error, Request, RequestKind};

pub use self::errors::{Family, error_code};
use self::fields::Fields;
use self::reading::Reading;
pub use self::reading::Settings;
use self::reply::{Encoder, Head};
use crate::gateway::{Gateway, unix_time};
use crate::server::{Response, header_text};

type Decoded = Result<(Request, Encoder), Error>;

/// A route that takes a body.
#[derive(Clone, Copy)]
pub struct Post(&'static str, fn(&mut Fields, &mut Reading) -> Decoded);

pub const CHAT: Post = Post("/v1/chat/completions", openai::chat);
const COMPLETIONS: Post = Post("/v1/completions", openai::completion);

/// Paths have no trailing slash, so the root's is empty.
const POSTS: [Post; 21] = [
    CHAT,
    COMPLETIONS,
    Post("/v1/responses", responses::decode),
    Post("/v1/embeddings", vectors::embeddings),
    Post("/v1/rerank", vectors::rerank),
    Post("/v2/rerank", vectors::rerank),
    Post("/rerank", vectors::rerank),
    Post("/v1/messages", anthropic::messages),
    Post("/v1/messages/count_tokens", anthropic::count_tokens),
    Post("/tokenize", tokens::tokenize),
    Post("/detokenize", tokens::detokenize),
    Post("", tgi::root),
    Post("/invocations", tgi::invocations),
    Post("/generate", tgi::generate),
    Post("/generate_stream", tgi::generate_stream),
    Post("/chat_tokenize", tokens::chat_tokenize),
    Post("/api/chat", ollama::chat),
    Post("/api/generate", ollama::generate),
    Post("/api/embed", ollama::embed),
    Post("/api/embeddings", ollama::embeddings),
    Post("/api/show", ollama::show),
];

/// A route that only tells something.
pub type Get = fn(&Gateway, &Caller, &Settings) -> Result<Response, Error>;

const GETS: [(&str, Get); 5] = [
    ("/v1/models", openai::models),
    ("/info", tgi::info),
    ("/api/tags", ollama::tags),
    ("/api/ps", ollama::running),
    ("/api/version", ollama::version),
];

pub use self::openai::model;

pub fn get(path: &str) -> Option<Get> {
    GETS.into_iter().find(|(known, _)| *known == path).map(|(_, get)| get)
}

impl Post {
    pub fn at(path: &str) -> Option<Self> {
        POSTS.into_iter().find(|post| post.0 == path)
    }

    /// `origin` has what is known before the body is read: the id, the caller, and where to note its standing.
    pub async fn answer(
        self,
        gateway: &Gateway,
        settings: &Settings,
        origin: Request,
        body: Vec<u8>,
    ) -> Response {
        let mut reading = Reading::new(settings, Family::of(self.0));
        let response = self.serve(gateway, origin, body, &mut reading).await;
        let response = response.unwrap_or_else(|error| reading.family.refusal(&error));
        let Some(ignored) = reading.ignored_header() else { return response };
        gateway.shared.served.ignored_fields.inc();
        response.with("x-roundhouse-ignored", ignored)
    }

    async fn serve(
        self,
        gateway: &Gateway,
        origin: Request,
        body: Vec<u8>,
        reading: &mut Reading<'_>,
    ) -> Result<Response, Error> {
        // A workload is made of these two.
        let is_captured = [CHAT.0, COMPLETIONS.0].contains(&self.0);
        let sample =
            is_captured.then(|| gateway.shared.captures.sample(&origin.caller.tenant, &body)).flatten();
        let began = Instant::now();
        let decoded = body::read(body, |mut fields| {
            let decoded = self.1(&mut fields, reading)?;
            fields.finish(&mut reading.unknown);
            Ok(decoded)
        });
        let (request, encoder) = decoded.await.inspect_err(|_| {
            reading.unknown.clear();
            gateway.shared.tgi.count_invalid();
        })?;
        let Request { id, caller, rate_limit_status, trace, pinned_backend, .. } = origin;
        let mut request = Request { id, caller, rate_limit_status, trace, pinned_backend, ..request };
        let route = gateway.route(&mut request)?;
        reading.apply(&route, &mut request)?;

        let choices =
            if request.kind == RequestKind::Generate { request.prompts.len() * request.n } else { 0 };
        let mut head =
            Head::new(request.id.clone(), request.model.clone(), unix_time(), began, route, choices);
        let encoder = match encoder {
            Encoder::Alone(answer) => return Ok(answer(&head)),
            encoder => encoder,
        };
        let reply = gateway.serve(request).await?;
        sample
            .into_iter()
            .for_each(|sample| gateway.shared.captures.keep(sample, &head.id, self.0, &head.model));
        head.delays = reply.delays;
        let response =
            encoder.encode(head, reply.events).await.unwrap_or_else(|error| reading.family.refusal(&error));
        Ok(response.with("x-roundhouse-backend", header_text(&reply.backend)))
    }
}
