//! The toy's Responses, Messages, Ollama and TGI routes.

use serde_json::{Value, json};

use super::model::{Output, tokenize};
use super::{Answer, Asked, Toy, request};
use crate::wire::{items, text};

impl Toy {
    /// The size of the prompt, and the greedy reply.
    fn reply_to(&self, messages: &Value, limit: &Value) -> Result<(usize, Output), Answer> {
        let body = json!({"messages": messages, "max_tokens": limit, "temperature": 0});
        let prompt = request::chat_prompt(&body)?;
        Ok((prompt.len(), self.output(&prompt, &body, 16, 0)?))
    }

    pub(super) fn responses(&self, body: &Value) -> Result<Answer, Answer> {
        let (_, output) = self.reply_to(&body["input"], &body["max_output_tokens"])?;
        let bare = |kind: &str| json!({"type": format!("response.{kind}")});
        let part = json!({"type": "output_text", "text": output.text(), "annotations": []});
        let message = json!({"type": "message", "id": "msg_1", "role": "assistant", "status": "completed", "content": [part]});
        let response = json!({
            "id": "resp_1", "object": "response", "created_at": 1, "completed_at": 2, "status": "completed",
            "incomplete_details": null, "model": "toy", "previous_response_id": null, "instructions": null,
            "output": [message], "error": null, "tools": [], "tool_choice": "auto", "truncation": "disabled",
            "parallel_tool_calls": true, "text": {"format": {"type": "text"}}, "temperature": 0, "top_p": 1,
            "presence_penalty": 0, "frequency_penalty": 0, "top_logprobs": 0, "reasoning": null, "usage": null,
            "max_output_tokens": null, "max_tool_calls": null, "store": false, "background": false,
            "service_tier": "default", "metadata": {}, "safety_identifier": null, "prompt_cache_key": null,
        });
        if body["stream"] != true {
            return Ok(Answer::json(response));
        }
        let mut events = vec![json!({"type": "response.created", "response": response})];
        events.extend(["output_item.added", "content_part.added"].map(bare));
        events.extend(
            output.steps.iter().map(|step| json!({"type": "response.output_text.delta", "delta": step.text})),
        );
        events.extend(["output_text.done", "content_part.done", "output_item.done"].map(bare));
        events.push(json!({"type": "response.completed", "response": response}));
        for (number, event) in events.iter_mut().enumerate() {
            event["sequence_number"] = number.into();
        }
        Ok(Answer::events(events))
    }

    pub(super) fn messages(&self, asked: &Asked) -> Result<Answer, Answer> {
        let body = &asked.json;
        let system = items(&body["system"])
            .iter()
            .filter(|block| !text(&block["text"]).starts_with("x-anthropic-billing"));
        let system = system.map(|block| json!({"role": "system", "content": block["text"]}));
        let (read, output) =
            self.reply_to(&system.chain(items(&body["messages"]).to_vec()).collect(), &body["max_tokens"])?;
        let usage = json!({
            "input_tokens": read, "output_tokens": output.tokens, "cache_creation": null, "inference_geo": null,
            "cache_creation_input_tokens": null, "cache_read_input_tokens": null, "output_tokens_details": null,
            "server_tool_use": null, "service_tier": null,
        });
        let message = json!({
            "id": "msg_1", "type": "message", "role": "assistant", "model": "toy", "usage": usage,
            "content": [{"type": "text", "text": output.text(), "citations": null}],
            "stop_reason": "end_turn", "stop_sequence": null, "stop_details": null, "container": null,
        });
        if !asked.streams() {
            return Ok(Answer::json(message));
        }
        let mut events = vec![
            json!({"type": "message_start", "message": message}),
            json!({"type": "content_block_start", "index": 0}),
        ];
        events.extend(
            output
                .steps
                .iter()
                .map(|step| json!({"type": "content_block_delta", "index": 0, "delta": {"text": step.text}})),
        );
        events.extend([json!({"type": "content_block_stop", "index": 0}), json!({"type": "message_stop"})]);
        Ok(Answer::events(events))
    }

    pub(super) fn ollama(&self, body: &Value) -> Result<Answer, Answer> {
        let (read, output) = self.reply_to(&body["messages"], &body["options"]["num_predict"])?;
        let lines = output.steps.iter().map(|step| json!({"message": {"content": step.text}, "done": false}));
        let last = json!({"done": true, "done_reason": output.finish, "prompt_eval_count": read, "eval_count": output.tokens});
        let headers = vec![("content-type", "application/x-ndjson".into())];
        Ok(Answer { headers, objects: lines.chain([last]).collect(), ..Answer::json(Value::Null) })
    }

    pub(super) fn tgi(&self, asked: &Asked) -> Result<Answer, Answer> {
        let (inputs, given) = (text(&asked.json["inputs"]), &asked.json["parameters"]);
        let temperature = given["temperature"].as_f64().unwrap_or(0.0);
        let body =
            json!({"max_tokens": given["max_new_tokens"], "temperature": temperature, "stop": given["stop"]});
        let prompt = tokenize(inputs);
        let output = self.output(&prompt, &body, 16, 0)?;
        let (stop, finish) =
            if output.finish == "stop" { (text(&given["stop"][0]), "stop_sequence") } else { ("", "length") };
        let prefill = prompt
            .iter()
            .enumerate()
            .map(|(place, token)| json!({"text": token, "logprob": (place > 0).then_some(-3)}));
        let details = json!({"finish_reason": finish, "generated_tokens": output.tokens, "prefill": Value::from_iter(prefill),
            "tokens": Value::from_iter(output.steps.iter().map(|step| json!({"text": step.text})))});
        let reply = |opening: &str| json!({"generated_text": format!("{opening}{}{stop}", output.text()), "details": details});
        let mut answer =
            Answer::json(if asked.path == "/generate" { reply("") } else { json!([reply(inputs)]) });
        answer.headers.extend([
            ("x-prompt-tokens", prompt.len().to_string()),
            ("x-generated-tokens", output.tokens.to_string()),
        ]);
        Ok(answer)
    }
}
