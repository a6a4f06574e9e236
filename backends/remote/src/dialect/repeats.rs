//! Reads the events of a stream that differ from an earlier one only in their token, as nearly all do. Comparing
//! bytes takes a tenth of the time that parsing the whole event would.

use memchr::memmem;
use roundhouse_api::{Counts, Output, Token, ToolCallDelta};
use serde::de::DeserializeOwned;
use serde_json::{Deserializer, Value};

use crate::dialect::stream::Chunk;

/// A field that differs from one token's event to the next, as it is written before its value.
#[derive(Clone, Copy)]
pub(crate) enum Varying {
    /// A string: the output's text, its reasoning or its piece of a call's arguments.
    Text(&'static str),
    /// A string that adds nothing, since the event has ids.
    Spelling(&'static str),
    /// A list of one id, which is the output.
    Id(&'static str),
}

/// The line of an event that had one token and no other news, with its varying values cut out.
pub(super) struct Repeat {
    /// Each with the bytes before its value.
    fields: Vec<(Box<[u8]>, Varying)>,
    tail: Box<[u8]>,
    output: Output,
}

impl Repeat {
    /// Returns `None` unless `chunk`, which the full reader made of `line`, is all in its `varying` fields.
    pub(super) fn learn(line: &[u8], chunk: &Chunk) -> Option<Self> {
        if chunk.counts != Counts::default() || chunk.finish.is_some() || !chunk.prompt_scores.is_empty() {
            return None;
        }
        let [output] = &chunk.outputs[..] else { return None };
        let mut places = Vec::new();
        for field in chunk.varying {
            let (Varying::Text(key) | Varying::Spelling(key) | Varying::Id(key)) = field;
            let [at] = Vec::from_iter(memmem::find_iter(line, key))[..] else { return None };
            places.push((at + key.len(), *field));
        }
        places.sort_by_key(|(start, _)| *start);
        let mut fields = Vec::new();
        let mut copied = 0;
        for (start, field) in places {
            fields.push((line.get(copied..start)?.into(), field));
            copied = line.len() - value::<Value>(&line[start..])?.1.len();
        }
        let repeat = Self { fields, tail: line[copied..].into(), output: output.clone() };
        (repeat.read(line)? == *output).then_some(repeat)
    }

    /// The output of a line, if it is like the one that was learnt.
    pub(super) fn read(&self, mut line: &[u8]) -> Option<Output> {
        let mut output = None;
        for (before, field) in &self.fields {
            line = line.strip_prefix(&**before)?;
            match field {
                Varying::Text(_) => {
                    let text: String;
                    (text, line) = value(line)?;
                    output = Some(match &self.output {
                        _ if text.is_empty() => return None,
                        Output::Reasoning(_) => Output::Reasoning(text),
                        Output::Call(piece) => {
                            Output::Call(ToolCallDelta { arguments: text, ..piece.clone() })
                        }
                        _ => Output::Text { text, scores: vec![] },
                    });
                }
                Varying::Spelling(_) => (_, line) = value::<String>(line)?,
                Varying::Id(_) => {
                    let id;
                    ([id], line) = value(line)?;
                    output = Some(Output::Token(Token::of_id(id, None)));
                }
            }
        }
        if *line == *self.tail { output } else { None }
    }
}

/// The JSON value that `bytes` begin with, and the bytes after it.
fn value<T: DeserializeOwned>(bytes: &[u8]) -> Option<(T, &[u8])> {
    let mut values = Deserializer::from_slice(bytes).into_iter();
    let value = values.next()?.ok()?;
    Some((value, &bytes[values.byte_offset()..]))
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use roundhouse_api::{Conversation, Generation, Input};
    use serde_json::json;

    use super::*;
    use crate::DIALECTS;
    use crate::dialect::stream::StreamState;

    fn event(rng: &mut fastrand::Rng) -> String {
        let text = ["", "a", "\"content\":", "\",\"text\":\"", "🚂\n", "\u{fffd}"][rng.usize(..6)];
        let ids = Vec::from_iter((0..rng.usize(..3)).map(|_| rng.u32(..)));
        let mut choice = json!({"delta": {"content": text}, "text": text, "token_ids": ids});
        match rng.u8(..14) {
            0 => choice["finish_reason"] = "length".into(),
            1 => choice["delta"]["reasoning"] = "hm".into(),
            2 => choice["delta"]["refusal"] = "no".into(),
            3 => choice["delta"]["content"] = Value::Null,
            4 => choice["other"] = json!({"content": text, "text": "b", "token_ids": [1]}),
            5 | 6 => choice["delta"] = json!({"reasoning_content": text}),
            7 | 8 => {
                choice["delta"] =
                    json!({"tool_calls": [{"index": rng.u8(..2), "function": {"arguments": text}}]})
            }
            _ => {}
        }
        let usage = (rng.u8(..8) == 0).then(|| json!({"completion_tokens": 1}));
        json!({"id": "a", "choices": [choice], "usage": usage}).to_string()
    }

    #[test]
    fn a_repeated_event_gives_what_the_full_reader_makes_of_it() {
        let vllm = DIALECTS.iter().find(|dialect| dialect.name == "vllm").unwrap();
        let inputs =
            [Input::Tokens([1].into()), Input::Text("a".into()), Input::Chat(Conversation::default().into())];
        let mut rng = fastrand::Rng::with_seed(1);
        for (route, input) in vllm.routes.iter().zip(inputs) {
            let job = Generation::new(Arc::default(), input);
            let in_full =
                |line: &str| (route.read)(line.as_bytes(), &job, &mut StreamState::default()).unwrap();
            let mut repeated = 0;
            for _ in 0..5000 {
                let first = event(&mut rng);
                let second = if rng.bool() {
                    event(&mut rng)
                } else {
                    first.replace("\"a\"}", "\"b\"}").replace('7', "8")
                };
                let repeat = Repeat::learn(first.as_bytes(), &in_full(&first));
                if let Some(output) = repeat.and_then(|repeat| repeat.read(second.as_bytes())) {
                    let chunk = in_full(&second);
                    assert_eq!(
                        (chunk.outputs, chunk.finish, chunk.counts),
                        (vec![output], None, Counts::default())
                    );
                    repeated += 1;
                }
            }
            assert!(repeated > 10, "only {repeated} events were repeats");
        }
    }
}
