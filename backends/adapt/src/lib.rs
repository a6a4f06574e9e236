//! Makes unlike backends alike.
//!
//! Engines differ most in what they do around the model, so that work is done here, once:
//!
//! - `format` describes how a model writes reasoning and tool calls, and parses and writes any such format.
//! - `preprocess` applies the chat template and the defaults, tokenizes, and compiles output constraints.
//! - `postprocess` turns an engine's output into text, reasoning and tool calls, and finds stop strings.
//! - `response` joins the two. A [`ResponseState`] holds a reply while it is generated. It makes a
//!   [`PreparedRequest`] for any backend that can write the reply, or the rest of it after a failure, and
//!   runs that as an [`Attempt`].

mod census;
mod deadlines;
mod estimate;
mod format;
mod postprocess;
mod preprocess;
mod response;

pub use deadlines::Deadlines;
pub use estimate::TokenEstimator;
pub use format::named::CallFormat;
pub use preprocess::files::{SETTINGS_FILES, VOCABULARY_FILES};
pub use preprocess::inspect::ModelFeatures;
pub use preprocess::model::{Defaults, Model, Settings};
pub use response::{Attempt, AttemptProgress, PreparedRequest, ResponseState};
