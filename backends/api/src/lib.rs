//! The [`Backend`] trait, and the types that cross the middle of the gateway.
//!
//! A wire API decodes into one [`Request`] and encodes from one stream of [`Event`]s. Below them, an
//! engine takes a [`Generation`] and yields [`Output`]s.

mod backend;
mod conversation;
mod error;
mod event;
mod request;
mod sampling;

pub use backend::{Backend, Features, Generation, Load, Output, Outputs, Scores, Status, Token};
pub use conversation::{Conversation, Message, Role, ToolCall};
pub use error::{Error, ErrorKind};
pub use event::{Event, Events, FinishReason, Logprob, Reply, TokenLogprobs, Usage};
pub use request::{Allowance, Caller, Headroom, Prompt, Rates, Request, Standing};
pub use sampling::{Sampling, SamplingOverrides};
