//! What the stand-ins stream, and what they refuse.

use roundhouse_testkit::{ENDS, merged};
use serde_json::{Value, json};

use super::{REPLY, chat, each, lowest, post};
use crate::engines::Fault;
use crate::engines::Kind::{self, *};
use crate::engines::fields::items;

#[test]
fn stand_ins_stream_text_in_their_own_forms() {
    each(&Kind::ALL, |kind, engine| {
        for fault in [None, Some(Fault::Bytewise)] {
            engine.fail(fault);
            let heard = post(engine, lowest(kind, "\n", json!({})));
            match kind {
                Sglang => assert_eq!(heard.events.last().unwrap()["text"], "an🚂 gate"),
                Tgi => assert_eq!(heard.text, "an🚂 gate<|im_end|>"),
                _ => assert_eq!(heard.text, "an🚂 gate", "{}: {}", kind.driver(), heard.body),
            }
            let terminated = !matches!(kind, LlamaCpp | Ollama | Tgi | Triton);
            assert_eq!((heard.whole, heard.body.ends_with("[DONE]\n\n")), (true, terminated), "{kind:?}");
        }
        let (seen, (path, body, _)) = (&engine.requests()[0], lowest(kind, "\n", json!({})));
        assert_eq!((&*seen.path, &seen.body), (path, &body));
        if kind != Triton {
            assert_eq!(post(engine, chat("Hi", json!({}))).text, "an🚂 gate", "{kind:?}");
        }
    });
}

#[test]
fn stand_ins_lose_the_ids_that_their_originals_lose() {
    each(&[Vllm, Trtllm, Dynamo, Lmdeploy, LlamaCpp, Tgi], |kind, engine| {
        let (path, expected): (_, &[u32]) = match kind {
            Vllm | Trtllm => ("/choices/0/token_ids", &REPLY),
            Dynamo => ("/nvext/completion_token_ids", &REPLY),
            Lmdeploy => ("/output_ids", &REPLY[..6]),
            LlamaCpp => ("/tokens", &[256, 0x82, 258, ENDS[0]]),
            _ => ("/token/id", &REPLY),
        };
        for fault in [None, Some(Fault::Bytewise)] {
            engine.fail(fault);
            let events = post(engine, lowest(kind, "\n", json!({"detokenize": false}))).events;
            let ids = events.iter().filter_map(|event| event.pointer(path)).flat_map(items);
            assert_eq!(json!(Vec::from_iter(ids)), json!(expected), "{kind:?}");
        }
    });
}

#[test]
fn stand_ins_report_a_limit_and_logprobs_in_their_own_forms() {
    each(&Kind::ALL, |kind, engine| {
        let (values, path) = match kind {
            Vllm | Nim => (json!({"logprobs": 2, "echo": true}), "/choices/0/logprobs/top_logprobs/1/an"),
            Trtllm => (json!({"logprobs": 2}), "/choices/0/logprobs/top_logprobs/0/an"),
            Dynamo => (json!({"logprobs": 2}), "/choices/0/logprobs/top_logprobs/0/1/logprob"),
            OpenAi => (
                json!({"logprobs": true, "top_logprobs": 2}),
                "/choices/0/logprobs/content/0/top_logprobs/1/logprob",
            ),
            Sglang | Lmdeploy => (json!({}), "/meta_info/output_top_logprobs/0/1/0"),
            LlamaCpp => (json!({"n_probs": 2}), "/completion_probabilities/0/top_logprobs/1/logprob"),
            Ollama => (json!({}), "/logprobs/0/top_logprobs/1/logprob"),
            Tgi => (json!({"top_n_tokens": 2, "details": true}), "/top_tokens/1/logprob"),
            Triton => (json!({"logprobs": 2}), "/cumulative_logprob"),
        };
        let (limit, switches) = match kind {
            Sglang => ("max_new_tokens", json!({"return_logprob": true, "top_logprobs_num": 2})),
            Lmdeploy => ("max_tokens", json!({"return_logprob": true, "top_logprobs_num": 2})),
            Ollama => ("num_predict", json!({"logprobs": true, "top_logprobs": 2})),
            Triton => {
                ("max_tokens", json!({"return_cumulative_logprob": true, "return_finish_reason": true}))
            }
            Tgi => ("max_new_tokens", json!({})),
            _ => ("max_tokens", json!({})),
        };
        let (route, body, text) = lowest(kind, "\n", merged(values, json!({limit: 1})));
        let heard = post(engine, (route, merged(body, switches), text));
        let scored = heard.events.iter().any(|event| event.pointer(path).is_some_and(Value::is_number));
        let reason = if kind == LlamaCpp { ":\"limit\"" } else { ":\"length\"" };
        assert!(
            scored && heard.body.contains(reason) && heard.text.ends_with("an"),
            "{kind:?}: {}",
            heard.body
        );
    });
}

#[test]
fn stand_ins_refuse_where_and_how_their_originals_do() {
    each(&Kind::ALL, |kind, engine| {
        let (wrong, status, words, long_status, long_words) = match kind {
            Vllm => {
                (json!({"stop": ["a", "b", "c", "d", "e"]}), 400, "Too many", 400, "maximum context length")
            }
            Nim => (json!({"cache_salt": "a/b"}), 400, "cache_salt", 400, "maximum context length"),
            Sglang => (json!({"top_k": 0}), 200, "top_k must be -1", 200, "maximum context length"),
            Trtllm => (json!({"cache_salt": "a"}), 400, "extra_forbidden", 200, "max_seq_len"),
            LlamaCpp => (json!({"n_predict": "1"}), 400, "n_predict", 400, "exceed_context_size_error"),
            Ollama => (json!({"stop": "a"}), 400, "type array", 400, "longer than the context length"),
            Tgi => (json!({"top_p": 1}), 200, "`top_p` must be", 200, "Input validation error"),
            Lmdeploy => (json!({"top_k": -1}), 400, "top_k", 400, "model context length"),
            Triton => (json!({"max_new_tokens": 1}), 500, "NoneType", 500, "maximum model length"),
            Dynamo => (json!({"return_token_ids": true}), 400, "Unsupported", 400, "maximum context length"),
            OpenAi => (json!({"top_k": 1}), 400, "Unrecognized", 400, "context_length_exceeded"),
        };
        let long = ("a".repeat(5000), json!({}), long_status, long_words);
        for (prompt, values, status, words) in [("\n".into(), wrong, status, words), long] {
            let heard = post(engine, lowest(kind, &prompt, values));
            assert!(heard.status == status && heard.body.contains(words), "{kind:?}: {}", heard.body);
        }
    });
}
