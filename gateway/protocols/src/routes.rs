//! The table of the wire APIs' paths. A new API adds its routes here.

use std::borrow::Cow;

use roundhouse_api::{Error, Request};

use crate::fields::Fields;
use crate::{
    ApiFamily, Catalog, DecodeContext, Decoded, Encoder, ProtocolSettings, Response, anthropic, body, ollama,
    openai, responses, tgi, tokens, vectors,
};

/// A path that takes a JSON body, with the decoder of that body.
#[derive(Clone, Copy)]
pub struct PostRoute(&'static str, fn(&mut Fields, &mut DecodeContext) -> Decoded);

pub const CHAT: PostRoute = PostRoute("/v1/chat/completions", openai::chat);
pub const COMPLETIONS: PostRoute = PostRoute("/v1/completions", openai::completion);

/// Paths have no trailing slash, so the root's is empty.
const POSTS: [PostRoute; 20] = [
    CHAT,
    COMPLETIONS,
    PostRoute("/v1/responses", responses::decode),
    PostRoute("/v1/embeddings", vectors::embeddings),
    PostRoute("/v1/rerank", vectors::rerank),
    PostRoute("/v2/rerank", vectors::rerank),
    PostRoute("/v1/messages", anthropic::messages),
    PostRoute("/v1/messages/count_tokens", anthropic::count_tokens),
    PostRoute("/tokenize", tokens::tokenize),
    PostRoute("/detokenize", tokens::detokenize),
    PostRoute("", tgi::root),
    PostRoute("/invocations", tgi::invocations),
    PostRoute("/generate", tgi::generate),
    PostRoute("/generate_stream", tgi::generate_stream),
    PostRoute("/chat_tokenize", tokens::chat_tokenize),
    PostRoute("/api/chat", ollama::chat),
    PostRoute("/api/generate", ollama::generate),
    PostRoute("/api/embed", ollama::embed),
    PostRoute("/api/embeddings", ollama::embeddings),
    PostRoute("/api/show", ollama::show),
];

/// Answers a path that only describes the models or the server.
pub type GetHandler = fn(&dyn Catalog, &ProtocolSettings) -> Result<Response, Error>;

const GETS: [(&str, GetHandler); 5] = [
    ("/v1/models", openai::models),
    ("/info", tgi::info),
    ("/api/tags", ollama::tags),
    ("/api/ps", ollama::running),
    ("/api/version", ollama::version),
];

/// The path by which a route is listed here. Clients disagree on whether a base URL ends in `/v1`, so that may
/// be missing or come twice.
pub fn canonical_path(path: &str) -> Cow<'_, str> {
    let path = path.trim_end_matches('/');
    if path.starts_with("/v1/v1/") {
        return path["/v1".len()..].into();
    }
    let mut listed = POSTS.iter().map(|route| route.path()).chain(GETS.iter().map(|(path, _)| *path));
    let lacks_version = listed.any(|listed| listed.strip_prefix("/v1") == Some(path));
    if lacks_version || path.starts_with("/models/") { format!("/v1{path}").into() } else { path.into() }
}

pub fn get_handler(path: &str) -> Option<GetHandler> {
    GETS.into_iter().find(|(known, _)| *known == path).map(|(_, handler)| handler)
}

impl PostRoute {
    pub fn at(path: &str) -> Option<Self> {
        POSTS.into_iter().find(|route| route.path() == path)
    }

    pub fn path(self) -> &'static str {
        self.0
    }

    pub fn family(self) -> ApiFamily {
        ApiFamily::of(self.path())
    }

    /// Returns the request that a body stands for, and the encoder of its reply.
    pub fn decode(self, body: Vec<u8>, context: &mut DecodeContext<'_>) -> Result<(Request, Encoder), Error> {
        let Self(_, decode) = self;
        let decoded = body::parse(&body).and_then(|mut fields| {
            let decoded = decode(&mut fields, context)?;
            fields.finish(&mut context.unknown);
            Ok(decoded)
        });
        if decoded.is_err() {
            // A decoder that stopped early cannot tell which fields are unknown.
            context.unknown.clear();
        }
        decoded
    }
}
