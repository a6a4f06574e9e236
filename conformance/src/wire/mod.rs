//! Requests and replies. Everything is plain JSON, so that a malformed reply can still be described.

mod choice;
mod client;
mod events;
mod parting;
mod reply;
mod request;
mod transport;

pub(crate) use choice::{Choice, Token, items, text};
pub(crate) use client::{Client, Server};
pub(crate) use parting::{distance, lead_over, parting, whole};
pub(crate) use reply::{Reply, cosine, excerpt, vector};
pub(crate) use request::{CHAT, COMPLETIONS, EMBEDDINGS, FILL, Key, MODELS, Request};
#[cfg(test)]
pub(crate) use transport::Response;
pub(crate) use transport::{Call, Http, Root, Transport};
