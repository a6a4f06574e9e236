//! Where replies end: by themselves, at a limit that nobody asked for, or at the end of the context.

use serde_json::json;

use super::{Greedy, Outcome, Probe, count, skip, user};
use crate::wire::CHAT;

/// A limit that a short answer stays under.
pub(crate) const ROOMY: u64 = 40;
/// Past the default limits that engines are known to have: 16, 100 and 128.
const UNLIMITED: usize = 140;

impl Probe {
    /// The model's context window in tokens, if the user or the list of models tells it.
    pub(crate) fn window(&self) -> Option<usize> {
        let names = ["/max_model_len", "/context_length", "/context_window", "/meta/n_ctx"];
        let listed = names.into_iter().find_map(|name| self.client.listing.pointer(name)?.as_u64());
        self.options.context.or(listed.map(|tokens| tokens as usize)).filter(|tokens| *tokens > 0)
    }

    /// A greedy request that the model ends by itself, well within [`ROOMY`] tokens.
    pub(crate) async fn ending(&self) -> Outcome<Greedy> {
        for question in ["Say yes, and nothing else.", "Hi", "What is 1 + 1?"] {
            let request = self.chat(json!({"messages": [user(question)], "max_tokens": ROOMY}));
            let greedy = self.yardstick(request).await?;
            if count(&greedy.reply, "completion_tokens")? + 8 < ROOMY {
                return Ok(greedy);
            }
        }
        skip("the model did not end a short reply by itself")
    }

    /// The number of tokens at which a chat reply is cut when the request sets no limit, if that is soon.
    pub(crate) async fn default_limit(&self) -> Outcome<Option<u64>> {
        let request = self.greedy(CHAT).await?.request.without("max_tokens");
        let reply = self.once(&request.metered().cut_after(UNLIMITED)).await?;
        if reply.first().finish != "length" || reply.pieces.len() >= UNLIMITED {
            return Ok(None);
        }
        let prompt = count(&reply, "prompt_tokens")?;
        let output = count(&reply, "completion_tokens")?;
        // If a limit that is asked for gets no further, it was the context that ended the reply.
        let longer = self.once(&request.with(json!({"max_tokens": output.saturating_add(4)}))).await;
        let full = self.window().is_some_and(|window| prompt.saturating_add(output) >= window as u64);
        let further = longer.is_ok_and(|reply| reply.count("completion_tokens") > Some(output));
        Ok((further && !full).then_some(output))
    }
}
