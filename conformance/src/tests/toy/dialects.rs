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
        let message = json!({"type": "message", "content": [{"type": "output_text", "text": output.text()}]});
        let mut events = vec![json!({"type": "response.created", "response": {"id": "resp_1"}})];
        events.extend(["output_item.added", "content_part.added"].map(bare));
        events.extend(
            output.steps.iter().map(|step| json!({"type": "response.output_text.delta", "delta": step.text})),
        );
        events.extend(["output_text.done", "content_part.done", "output_item.done"].map(bare));
        events.push(json!({"type": "response.completed", "response": {"id": "resp_1", "output": [message]}}));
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
        if !asked.streams() {
            return Ok(Answer::json(
                json!({"content": [{"type": "text", "text": output.text()}], "usage": {"input_tokens": read}}),
            ));
        }
        let mut events =
            vec![json!({"type": "message_start"}), json!({"type": "content_block_start", "index": 0})];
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
