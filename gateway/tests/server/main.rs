//! The `roundhouse` binary, from outside.
//!
//! Most tests serve tiny models that they generate, or a scripted stand-in for llama-server. Those in
//! `real` need more, and are ignored unless asked for; `.ci/run` provides for them.

mod access;
mod chat;
mod completions;
mod connections;
mod hub;
mod llamacpp;
mod real;
mod startup;
mod support;
mod teams;
mod validation;
