//! What the wire APIs need to know about models. The server provides it, so that no API depends on routing.

use std::sync::Arc;

use roundhouse_api::{Error, Prompt, SamplingOverrides, Task};

/// The gateway's models, as one caller sees them.
pub trait Catalog {
    /// The names that the caller may use.
    fn allowed_models(&self) -> Vec<String>;

    /// Finds a model, whether or not the caller may use it.
    fn find(&self, name: &str) -> Option<Arc<dyn ServedModel>>;

    /// Finds a model, and fails unless the caller may use it.
    fn authorize(&self, name: &str) -> Result<Arc<dyn ServedModel>, Error>;

    /// The `default_model` of the caller's tenant, or the error for a request that names no model.
    fn default_model(&self) -> Result<String, Error>;

    /// When the server started, in seconds since 1970.
    fn started(&self) -> u64;
}

/// A model that clients can ask for by name.
pub trait ServedModel: Send + Sync {
    /// A prompt with images may be sent to the engine at another level than one without.
    fn info_for(&self, prompt: &Prompt) -> ModelInfo;

    fn info(&self) -> ModelInfo {
        self.info_for(&Prompt::Chat(Default::default()))
    }

    /// The sampling values that hold where a request gives none.
    fn sampling_defaults(&self) -> SamplingOverrides;

    fn can_chat(&self) -> bool;

    fn template(&self) -> Option<&str>;

    /// The unknown fields that the operator has the gateway pass on to the engine.
    fn forward_fields(&self) -> &[String];
}

/// A model's limits and abilities. `None` is what only its engine knows.
pub struct ModelInfo {
    pub task: Option<Task>,
    /// The most tokens in a prompt and its reply together.
    pub context: Option<usize>,
    pub max_prompt: Option<usize>,
    /// How many sequences its engine runs at once.
    pub slots: Option<usize>,
    pub images: bool,
    pub is_adapter: bool,
    pub thinks: Option<bool>,
    /// Whether its template can switch reasoning on and off.
    pub has_thinking_switch: bool,
    /// Whether its template takes a reasoning effort.
    pub has_reasoning_effort: bool,
}
