//! The fields that each engine knows on its OpenAI routes, and their types.

use serde_json::Value;

use crate::engines::Kind::{self, *};
use crate::engines::errors::{Answer, Halt};
use crate::engines::fields::{shaped, unknown};

pub const SAMPLING: &str = "temperature top_p presence_penalty frequency_penalty seed stop max_tokens";
pub const EXTRAS: &str = "top_k min_p repetition_penalty min_tokens ignore_eos stop_token_ids skip_special_tokens \
    include_stop_str_in_output";
const BOTH: &str = "model stream stream_options n logit_bias logprobs user";
const TEXT: &str = "prompt best_of echo suffix";
const CHAT: &str =
    "messages max_completion_tokens top_logprobs tools tool_choice response_format reasoning_effort";
const HOSTED_CHAT: &str = "parallel_tool_calls store metadata service_tier modalities audio prediction functions \
    function_call web_search_options prompt_cache_key safety_identifier verbosity";
const TRTLLM: &str = "best_of echo lora_request prompt_ignore_length use_beam_search top_p_min length_penalty \
    early_stopping spaces_between_special_tokens truncate_prompt_tokens add_special_tokens response_format \
    disaggregated_params thinking_token_budget priority conversation_params";
const TRTLLM_CHAT: &str =
    "prompt_token_ids add_generation_prompt documents chat_template chat_template_kwargs cache_salt";
const DYNAMO: &str = "nvext cache_salt detokenize allowed_token_ids guided_json guided_regex guided_grammar \
    guided_choice guided_decoding_backend return_tokens_as_token_ids prompt_logprobs metadata";
const DYNAMO_CHAT: &str = "chat_template_kwargs chat_template_args parallel_tool_calls store service_tier";

/// For an engine that refuses unknown fields, those that it knows beyond OpenAI's.
fn known(kind: Kind, chat: bool) -> Option<[&'static str; 3]> {
    Some(match kind {
        OpenAi => [if chat { HOSTED_CHAT } else { "" }, "", ""],
        Trtllm => [EXTRAS, TRTLLM, if chat { TRTLLM_CHAT } else { "detokenize return_context_logits" }],
        Dynamo => [EXTRAS, DYNAMO, if chat { DYNAMO_CHAT } else { "" }],
        _ => return None,
    })
}

pub fn check(kind: Kind, body: &Value, chat: bool) -> Answer {
    if let Some(own) = known(kind, chat) {
        let known = [&own[..], &[SAMPLING, BOTH, if chat { CHAT } else { TEXT }]].concat();
        let options = if kind == OpenAi {
            "include_usage include_obfuscation"
        } else {
            "include_usage continuous_usage_stats"
        };
        if let Some(name) = unknown(body, &known).or(unknown(&body["stream_options"], &[options])) {
            return Err(Halt::Malformed(match kind {
                Trtllm => format!("[{{'type': 'extra_forbidden', 'loc': ('body', '{name}')}}]"),
                Dynamo => format!("Validation: Unsupported parameter(s): `{name}`"),
                _ => format!("Unrecognized request argument supplied: {name}"),
            }));
        }
        shaped(body["model"].is_string(), "model: field required")?;
    }
    let both = !body["max_tokens"].is_null() && !body["max_completion_tokens"].is_null();
    let exclusive = matches!(kind, OpenAi | Trtllm);
    shaped(!(both && exclusive), "'max_tokens' and 'max_completion_tokens' cannot both be set")?;
    let null = |name: &&str| body.get(name) == Some(&Value::Null);
    let nulls = ["n", "top_k", "min_p", "repetition_penalty", "min_tokens", "ignore_eos"].iter().any(null);
    shaped(kind != Trtllm || !nulls, "Input should be a valid number")?;
    let logprobs = &body["logprobs"];
    shaped(
        logprobs.is_null() || if chat { logprobs.is_boolean() } else { logprobs.is_i64() },
        "logprobs: invalid type",
    )?;
    let bias = &body["logit_bias"];
    shaped(
        bias.is_null() || kind == LlamaCpp || bias.is_object() != (kind == Tgi),
        "logit_bias: invalid type",
    )?;
    shaped(
        kind == Tgi || body["seed"].is_null() || body["seed"].is_i64(),
        "seed must fit in 64 bits, signed",
    )?;
    shaped(body["stream"] == true, "this stand-in only streams")
}
