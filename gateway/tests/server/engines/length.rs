//! What each engine refuses for its length. A reply that is let in and then runs out of room is cut short.

use super::Kind::*;
use super::errors::{Answer, Halt};
use super::exchange::Exchange;

pub fn check(x: &Exchange, prompt: usize, asked: usize) -> Answer {
    let context = x.model.context;
    let maximum = format!("This model's maximum context length is {context} tokens");
    Err(Halt::TooLong(match x.kind {
        Vllm | Nim if asked > context => {
            format!("max_tokens={asked} cannot be greater than max_model_len={context}.")
        }
        Vllm | Nim if prompt > context => {
            format!("{maximum}. However, your prompt contains {prompt} input tokens.")
        }
        Sglang if prompt + 6 > context => {
            format!(
                "Input length ({prompt} tokens) exceeds the maximum allowed length. {maximum} on this server."
            )
        }
        Sglang | OpenAi if prompt.saturating_add(asked.max(1)) > context => {
            format!("{maximum}. You requested {prompt} tokens in the input and {asked} for the completion.")
        }
        // Only its first round of generation is checked.
        Tgi if prompt + asked.min(1024) > context => format!(
            "`inputs` tokens + `max_new_tokens` must be <= {context}. Given: {prompt} `inputs` tokens and {} \
            `max_new_tokens`",
            asked.min(1024)
        ),
        _ if prompt < context => return Ok(()),
        Tgi => format!("`inputs` must have less than {} tokens. Given: {prompt}", context - 1),
        Vllm | Nim | Triton => format!(
            "The decoder prompt (length {prompt}) plus the number of requested output tokens (at least 1) is \
            longer than the maximum model length of {context}."
        ),
        Trtllm => format!(
            "`default_max_tokens` ({}) must be greater than 0: max_seq_len ({context}) - `splited_prompt_len` \
            ({prompt})",
            context as i64 - prompt as i64
        ),
        Lmdeploy => {
            format!("Input length ({prompt}) must be smaller than the model context length ({context}).")
        }
        LlamaCpp | Ollama => super::llamacpp::exceeded(prompt, context),
        Dynamo | Sglang | OpenAi => format!("{maximum}. However, your messages resulted in {prompt} tokens."),
    }))
}
