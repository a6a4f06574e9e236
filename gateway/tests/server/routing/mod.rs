//! Which engine gets a request, and what happens when it fails.

mod balance;
mod continuation;
mod pools;
mod queue;
mod trials;
