//! The toy's chat, completions and embeddings.

use base64::prelude::*;
use serde_json::{Value, json};

use super::model::{self, Output, Step, hash};
use super::{Answer, Asked, MODEL, Toy, request};
use crate::wire::{CHAT, text};

impl Toy {
    pub(super) fn room(&self, prompt: &[String]) -> Result<usize, Answer> {
        self.window.checked_sub(prompt.len()).filter(|room| *room > 0).ok_or_else(|| {
            let mut refusal = Answer::error(
                400,
                &format!("prompt is too long: {} tokens > {} maximum", prompt.len(), self.window),
            );
            refusal.objects[0]["error"]["code"] = json!("context_length_exceeded");
            refusal
        })
    }

    pub(super) fn output(
        &self,
        prompt: &[String],
        body: &Value,
        default: u64,
        choice: u64,
    ) -> Result<Output, Answer> {
        let limit = body["max_tokens"].as_u64().or(body["max_completion_tokens"].as_u64()).unwrap_or(default);
        let limit = self.room(prompt)?.min(limit as usize);
        let seed = body["seed"].as_i64().map_or_else(|| hash(self.next_id()), |seed| hash((seed, choice)));
        Ok(match request::script(body)? {
            Some(script) => model::recite(&script, limit),
            None => model::generate(self.weights, prompt, body, limit, seed),
        })
    }

    pub(super) fn generation(&self, asked: &Asked) -> Result<Answer, Answer> {
        let (body, is_chat) = (&asked.json, asked.path == CHAT);
        let prompts =
            if is_chat { vec![request::chat_prompt(body)?] } else { request::raw_prompts(body, "prompt")? };
        let (mut pieces, mut choices, mut tokens) = (Vec::new(), Vec::new(), 0);
        for prompt in &prompts {
            for choice in 0..body["n"].as_u64().unwrap_or(1) {
                let output = self.output(prompt, body, if is_chat { u64::MAX } else { 16 }, choice)?;
                tokens += output.tokens;
                let mut own = if is_chat {
                    self.chat(body, prompt, &output)?
                } else {
                    completion(body, prompt, &output)
                };
                own.iter_mut().for_each(|piece| piece["index"] = json!(choices.len()));
                choices.push(if asked.streams() { Value::Null } else { joined(&own) });
                pieces.extend(own);
            }
        }
        let (read, cached) = (prompts.concat().len(), self.cached(asked, &prompts[0]));
        let usage = json!({"prompt_tokens": read, "completion_tokens": tokens, "total_tokens": read + tokens,
            "prompt_tokens_details": {"cached_tokens": cached}});
        let kind = match (is_chat, asked.streams()) {
            (true, true) => "chat.completion.chunk",
            (true, false) => "chat.completion",
            _ => "text_completion",
        };
        let (id, now) = (self.next_id(), std::time::UNIX_EPOCH.elapsed().unwrap().as_secs());
        let object = |choices: Vec<Value>| {
            let mut object = json!({"id": id, "object": kind, "created": now, "model": MODEL});
            object["choices"] = choices.into();
            object
        };
        let mut last = object(if asked.streams() { Vec::new() } else { choices });
        last["usage"] = usage;
        if !asked.streams() {
            return Ok(Answer { tokens, ..Answer::json(last) });
        }
        let last = Some(last).filter(|_| body["stream_options"]["include_usage"] == true);
        let chunks = pieces.into_iter().map(|piece| object(vec![piece])).chain(last).chain([json!("[DONE]")]);
        Ok(Answer { tokens, ..Answer::events(chunks.collect()) })
    }

    fn chat(&self, body: &Value, prompt: &[String], output: &Output) -> Result<Vec<Value>, Answer> {
        let piece = |delta: Value| json!({"delta": delta, "finish_reason": null, "logprobs": null});
        let (mut pieces, calls) = (vec![piece(json!({"role": "assistant"}))], request::calls(body)?);
        for (index, (name, arguments)) in calls.iter().enumerate() {
            let function = json!({"name": name, "arguments": &arguments[..3]});
            let opening =
                json!({"index": index, "id": self.next_id(), "type": "function", "function": function});
            let rest = json!({"index": index, "function": {"arguments": &arguments[3..]}});
            pieces.extend([opening, rest].map(|call| piece(json!({"tool_calls": [call]}))));
        }
        for (place, step) in output.steps.iter().enumerate().filter(|_| calls.is_empty()) {
            let thinks = place < 6 && prompt.iter().any(|token| token == "Think");
            let mut piece = piece(json!({if thinks { "reasoning" } else { "content" }: step.text}));
            if body["logprobs"] == true {
                let entry = |(bytes, score): &(Vec<u8>, f64)| json!({"token": String::from_utf8_lossy(bytes), "logprob": score, "bytes": bytes});
                let mut own = entry(&step.scores[0]);
                own["top_logprobs"] = step.scores[1..].iter().map(entry).collect();
                piece["logprobs"] = json!({"content": [own], "refusal": null});
            }
            pieces.push(piece);
        }
        let finish = if calls.is_empty() { output.finish } else { "tool_calls" };
        pieces.push(json!({"delta": {}, "finish_reason": finish, "logprobs": null}));
        if body["audio"].is_object() {
            pieces[0]["delta"]["audio"] = json!({"id": "a", "data": "", "expires_at": 0, "transcript": ""});
        }
        Ok(pieces)
    }

    pub(super) fn embeddings(&self, body: &Value) -> Result<Answer, Answer> {
        let (inputs, mut data) = (request::raw_prompts(body, "input")?, Vec::new());
        for (index, input) in inputs.iter().enumerate() {
            self.room(input)?;
            let mut random = fastrand::Rng::with_seed(hash((self.weights, input)));
            let numbers =
                Vec::from_iter((0..body["dimensions"].as_u64().unwrap_or(16)).map(|_| random.f32() - 0.5));
            let length = numbers.iter().map(|number| number * number).sum::<f32>().sqrt();
            let numbers = numbers.into_iter().map(|number| number / length);
            let embedding = match text(&body["encoding_format"]) {
                "base64" => BASE64_STANDARD.encode(Vec::from_iter(numbers.flat_map(f32::to_le_bytes))).into(),
                _ => Value::from_iter(numbers),
            };
            data.push(json!({"object": "embedding", "index": index, "embedding": embedding}));
        }
        let usage = json!({"prompt_tokens": inputs.concat().len(), "total_tokens": inputs.concat().len()});
        Ok(Answer::json(json!({"object": "list", "model": MODEL, "data": data, "usage": usage})))
    }
}

fn completion(body: &Value, prompt: &[String], output: &Output) -> Vec<Value> {
    let echo = |token: &String| Step { text: token.clone(), scores: vec![(token.clone().into(), -3.0); 2] };
    let echoed = Vec::from_iter(prompt.iter().filter(|_| body["echo"] == true).map(echo));
    let (mut pieces, mut offset) = (Vec::new(), 0);
    for step in echoed.iter().chain(&output.steps) {
        let mut piece = json!({"text": step.text, "finish_reason": null, "logprobs": null});
        if body["logprobs"].is_u64() {
            let top = Value::from_iter(
                step.scores[1..].iter().map(|(bytes, score)| (String::from_utf8_lossy(bytes), *score)),
            );
            let score = (echoed.is_empty() || offset > 0).then_some(step.scores[0].1);
            piece["logprobs"] = json!({"tokens": [step.text], "token_logprobs": [score], "top_logprobs": [top], "text_offset": [offset]});
        }
        offset += step.text.len();
        pieces.push(piece);
    }
    pieces.push(json!({"text": "", "finish_reason": output.finish, "logprobs": null}));
    pieces
}

/// The whole choice that its streamed pieces make.
fn joined(pieces: &[Value]) -> Value {
    fn add(sum: &mut Value, piece: &Value) {
        match (sum, piece) {
            (Value::String(sum), Value::String(piece)) => *sum += piece,
            (Value::Array(sum), Value::Array(piece)) => sum.extend_from_slice(piece),
            (sum @ Value::Object(_), Value::Object(piece)) => {
                piece.iter().for_each(|(name, piece)| add(&mut sum[name], piece))
            }
            (_, Value::Null) => {}
            (sum, piece) => *sum = piece.clone(),
        }
    }
    let mut choice = json!({});
    pieces.iter().for_each(|piece| add(&mut choice, piece));
    if let Some(delta) = choice.as_object_mut().unwrap().shift_remove("delta") {
        let mut message = json!({"content": "", "refusal": null});
        add(&mut message, &delta);
        if let Some(Value::Array(calls)) = message.get_mut("tool_calls") {
            *calls = calls.chunks(2).map(joined).collect();
        }
        choice["message"] = message;
    }
    choice
}
