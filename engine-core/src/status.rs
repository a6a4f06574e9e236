//! What an engine reports about itself, so that a router can decide how much to send it.

/// The sizes that an engine was loaded with.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub vocabulary: usize,
    /// The longest sequence: the model's window, or the KV pool if that is smaller.
    pub context: usize,
    pub kv_tokens: usize,
    /// Sequences in one step.
    pub running: usize,
    /// Running and waiting together.
    pub sequences: usize,
}

/// How busy an engine is now, and its counters since it started.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Load {
    pub running: usize,
    pub waiting: usize,
    /// Room held by sequences; prefixes that are only cached do not count.
    pub kv_tokens: usize,
    pub preemptions: u64,
    /// Tokens that were computed on a guess, and those of them that were right.
    pub drafted: u64,
    pub confirmed: u64,
}
