//! One token as a choice of a completion or chat chunk.

use roundhouse_engine::SampledToken;
use serde_json::{Value, json};

use crate::engines::Kind::*;
use crate::engines::exchange::Exchange;
use crate::engines::llamacpp;
use crate::engines::run::{End, Run, Step};

pub struct Choice<'a> {
    body: &'a Value,
    scored: bool,
    /// Tokens whose logprobs go out with the next text.
    waiting: Vec<SampledToken>,
    offset: usize,
}

impl<'a> Choice<'a> {
    pub fn new(body: &'a Value, scored: bool) -> Self {
        Self { body, scored, waiting: vec![], offset: 0 }
    }

    fn name(&self, x: &Exchange, id: u32) -> String {
        let as_id = matches!(x.kind, Vllm | Nim | Dynamo) && self.body["return_tokens_as_token_ids"] == true;
        if as_id { format!("token_id:{id}") } else { x.model.detokenize(&[id]) }
    }

    fn entry(&self, x: &Exchange, id: u32, logprob: Option<f32>) -> Value {
        let bytes = match x.kind {
            Tgi => return json!({"token": self.name(x, id), "logprob": logprob}),
            OpenAi => x.model.bytes(id),
            _ => x.model.detokenize(&[id]).into(),
        };
        json!({"token": self.name(x, id), "logprob": logprob, "bytes": bytes})
    }

    /// What ended it, in the field that vLLM has for that. The tokenizer's end token is not named.
    fn stop_reason(x: &Exchange, step: &Step) -> Value {
        match &step.end {
            Some(End::Word(word)) => json!(word),
            Some(End::Token) if x.model.ends.first() != Some(&step.drawn.token) => json!(step.drawn.token),
            _ => Value::Null,
        }
    }

    pub fn text(&mut self, x: &Exchange, run: &Run, step: &Step, ids: &[u32]) -> Vec<Value> {
        let (body, vllm, first) = (self.body, matches!(x.kind, Vllm | Nim), run.ids.len() == 1);
        let with_ids = body["return_token_ids"] == true && (vllm || x.kind == Sglang);
        let (mut text, mut drawn) =
            (step.text.clone(), Vec::from_iter(ids.iter().map(|_| step.drawn.clone())));
        if first && body["echo"] == true {
            if body["max_tokens"] == 0 {
                (text, drawn) = Default::default();
            }
            if !with_ids {
                text.insert_str(
                    0,
                    &body["prompt"].as_str().map_or_else(|| x.model.detokenize(&run.prompt), str::to_owned),
                );
            }
            if !run.scores.is_empty() || vllm {
                drawn = [
                    &[SampledToken { token: run.prompt[0], ..SampledToken::default() }],
                    &run.scores[..],
                    &drawn,
                ]
                .concat();
            }
        }
        let mut choice = json!({"text": text, "logprobs": null, "finish_reason": step.reason()});
        if self.scored {
            choice["logprobs"] = self.columns(x, &drawn);
        }
        if vllm || x.kind == Trtllm {
            choice["stop_reason"] = Self::stop_reason(x, step);
            choice["token_ids"] = Value::Null;
        }
        if with_ids {
            choice["prompt_token_ids"] = json!(first.then_some(&run.prompt));
            choice["token_ids"] = json!(ids);
        }
        if x.kind == Trtllm && body["detokenize"] == false {
            (choice["text"], choice["token_ids"]) = (json!(""), json!(ids));
        }
        if x.kind != Dynamo {
            return vec![choice];
        }
        // Dynamo leaves out what is null, and gives `length` a chunk of its own.
        let full = step.end == Some(End::Length);
        choice
            .as_object_mut()
            .unwrap()
            .retain(|name, value| !(value.is_null() || full && name == "finish_reason"));
        [choice].into_iter().chain(full.then(|| json!({"text": "", "finish_reason": "length"}))).collect()
    }

    /// The older form of logprobs, whose alternatives include the chosen token.
    fn columns(&mut self, x: &Exchange, drawn: &[SampledToken]) -> Value {
        let names: Vec<String> = drawn.iter().map(|one| self.name(x, one.token)).collect();
        let top = drawn.iter().map(|one| {
            let chosen = (one.token, one.logprob?);
            Some(if x.kind == Dynamo {
                let missing = Some(&chosen).filter(|chosen| !one.top.contains(chosen));
                Value::from_iter(one.top.iter().chain(missing).map(|(id, p)| self.entry(x, *id, Some(*p))))
            } else {
                [&chosen].into_iter().chain(&one.top).map(|(id, p)| (self.name(x, *id), *p)).collect()
            })
        });
        let top = Value::from_iter(top);
        let offsets = names.iter().filter(|_| x.kind != Dynamo).map(|name| {
            self.offset += name.chars().count();
            self.offset - name.chars().count()
        });
        json!({
            "text_offset": Value::from_iter(offsets), "tokens": names, "top_logprobs": top,
            "token_logprobs": Value::from_iter(drawn.iter().map(|one| one.logprob)),
        })
    }

    pub fn chat(&mut self, x: &Exchange, step: &Step, withheld: bool) -> Vec<Value> {
        // These send a chunk only for text, and then one that has nothing but the finish reason.
        let sparse = matches!(x.kind, OpenAi | LlamaCpp | Ollama | Sglang | Dynamo);
        if x.kind == Ollama {
            self.waiting.clear();
        }
        if !(withheld || sparse && step.end == Some(End::Token)) {
            self.waiting.push(step.drawn.clone());
        }
        let text = if x.kind == Tgi && x.model.is_special(step.drawn.token) { "" } else { &step.text };
        let mut choice = json!({"delta": {"content": text}, "logprobs": null, "finish_reason": null});
        if matches!(x.kind, Tgi | Ollama | Dynamo | Lmdeploy) {
            choice["delta"]["role"] = "assistant".into();
        }
        let silent = sparse && text.is_empty();
        if !silent {
            let waiting = std::mem::take(&mut self.waiting);
            let entries = waiting.iter().map(|one| {
                let mut entry = self.entry(x, one.token, one.logprob);
                entry["top_logprobs"] = one.top.iter().map(|(id, p)| self.entry(x, *id, Some(*p))).collect();
                entry
            });
            let content =
                if x.kind == LlamaCpp { llamacpp::probabilities(x.model, step) } else { entries.collect() };
            choice["logprobs"] = json!((self.body["logprobs"] == true).then(|| json!({"content": content})));
        }
        if sparse {
            let finish =
                step.reason().map(|reason| json!({"delta": {}, "logprobs": null, "finish_reason": reason}));
            return (!silent).then_some(choice).into_iter().chain(finish).collect();
        }
        let leaked = x.kind == Tgi && matches!(step.end, Some(End::Word(_)));
        choice["finish_reason"] = json!(if leaked { Some("stop_sequence") } else { step.reason() });
        if matches!(x.kind, Vllm | Nim | Trtllm) && step.end.is_some() {
            choice["stop_reason"] = Self::stop_reason(x, step);
        }
        if matches!(x.kind, Vllm | Nim) && self.body["return_token_ids"] == true {
            choice["token_ids"] = json!([step.drawn.token]);
        }
        vec![choice]
    }
}
