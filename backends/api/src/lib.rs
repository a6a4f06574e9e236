//! The [`Backend`] trait, and the types that cross the middle of the gateway.
//!
//! A wire API decodes into one [`Request`] and encodes from one stream of [`Event`]s. Below them, an
//! engine takes a [`Generation`] and yields [`Output`]s.

mod backend;
mod context;
mod conversation;
mod cost;
mod encoding;
mod error;
mod event;
mod generation;
mod grammar;
mod images;
mod quota;
mod request;
mod request_id;
mod sampling;
pub mod schema;
mod shared_limit;
pub mod surrogates;
mod trace;
pub mod work;

pub use backend::{Backend, Capabilities, EngineDefaults, KvLoad, Level, Load, RenderedPrompt, Status};
pub use context::{
    AttemptEnd, Headroom, PromptCount, RateLimitStatus, RequestContext, RequestSize, StoryLog,
};
pub use conversation::{Conversation, Image, Message, PromptEnd, Role, Signature, ToolCall, ToolChoice};
pub use encoding::{Encoding, Passage, Task, Vectors};
pub use error::{Cause, Error, ErrorKind};
pub use event::{
    Delays, Event, Events, FinishReason, Logprob, MeteredEvent, MeteredEvents, Reply, TokenLogprobs,
    Tokenized, Usage,
};
pub use generation::{Alternative, Counts, Generation, Input, Output, Outputs, Scores, Token, ToolCallDelta};
pub use grammar::{Constraint, Grammar, Vocabulary};
pub use images::{ImageLayout, ImageReader, PromptImage};
pub use quota::{KeyProfile, Money, Quota};
pub use request::{Caller, Prompt, Rates, Request, RequestKind};
pub use request_id::{JobId, RequestId};
pub use sampling::{Sampling, SamplingOverrides};
pub use shared_limit::{SharedLimit, SharedPermit};
pub use trace::Trace;
