//! Everything that happens before an engine sees a request: the chat template, tokenizing, defaults, and
//! compiling the constraints on the output. Engines each do these differently, so they are done here.

mod chat;
pub(crate) mod constraints;
pub(crate) mod detokenize;
mod differences;
mod encoder_input;
mod escaper;
pub(crate) mod files;
mod images;
pub(crate) mod inspect;
pub(crate) mod model;
pub(crate) mod pooling;
pub(crate) mod prompts;
mod ranked;
mod reply_format;
mod template;
mod tenant_cache;
mod token_bytes;
pub(crate) mod tokenizer;
pub(crate) mod validator;
