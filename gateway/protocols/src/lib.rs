//! The wire APIs. Each is a decoder into one [`Request`] and an encoder out of its events, with its clients'
//! quirks, so that nothing else knows which API a request came by. This crate does no I/O.

mod anthropic;
mod body;
mod catalog;
mod content;
mod decode_context;
mod errors;
mod fields;
mod grammar;
mod image_host;
mod json;
mod model_name;
mod ollama;
mod openai;
mod reply;
mod response;
mod responses;
mod routes;
mod settings;
mod signature;
mod stencil;
mod tgi;
mod tokens;
mod tools;
mod vectors;

use roundhouse_api::{Error, Request};

pub use self::catalog::{Catalog, ModelInfo, ServedModel};
pub use self::decode_context::DecodeContext;
pub use self::errors::{ApiFamily, error_code};
pub use self::image_host::ImageHost;
pub use self::json::parse_json;
pub use self::model_name::resolve_model_name;
pub use self::openai::get_model;
pub use self::reply::{Encoder, ReplyMetadata};
pub use self::response::{Body, Response, header_text};
pub use self::routes::{CHAT, COMPLETIONS, GetHandler, PostRoute, canonical_path, get_handler};
pub use self::settings::{ProtocolSettings, TgiLimits};

/// What every decoder returns: the request, and the encoder of its reply.
type Decoded = Result<(Request, Encoder), Error>;
