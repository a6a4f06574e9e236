//! What holds for every route of every dialect, under seeded random input.

use std::sync::Arc;

use roundhouse_api::{Capabilities, Constraint, Conversation, Generation, Grammar, Input, Level, Message};
use serde_json::{Value, json};

use crate::DIALECTS;
use crate::dialect::FieldNames;
use crate::dialect::RouteSpec;
use crate::dialect::body::BodyWriter;
use crate::dialect::stream::StreamState;

fn routes() -> impl Iterator<Item = (&'static str, &'static RouteSpec)> {
    DIALECTS.into_iter().flat_map(|dialect| dialect.routes.iter().map(|route| (dialect.name, route)))
}

fn job(level: Level) -> Generation {
    let capabilities = Arc::new(Capabilities { context: Some(64), ..Capabilities::default() });
    let input = match level {
        Level::Tokens => Input::Tokens([1, 2].into()),
        Level::Text => Input::Text("a".into()),
        Level::Chat => {
            Input::Chat(Conversation { messages: vec![Message::default()], ..Conversation::default() }.into())
        }
    };
    Generation { max_tokens: Some(9), end_tokens: [3].into(), ..Generation::new(capabilities, input) }
}

#[test]
fn a_setting_changes_the_request_or_is_refused_whatever_else_is_set() {
    let changes: [fn(&mut Generation); _] = [
        |job| job.max_tokens = Some(8),
        |job| job.min_tokens = 2,
        |job| job.sampling.temperature = 0.5,
        |job| job.sampling.top_p = 0.5,
        |job| job.sampling.top_k = 5,
        |job| job.sampling.min_p = 0.5,
        |job| job.sampling.presence_penalty = 0.5,
        |job| job.sampling.frequency_penalty = 0.5,
        |job| job.sampling.repetition_penalty = 1.5,
        |job| job.typical_p = Some(0.5),
        |job| job.constraint = Some(Constraint::new(Grammar::Choice(vec!["a".into()]), "format")),
        |job| job.constraint = Some(Constraint::new(Grammar::Schema(json!({"properties": {}})), "format")),
        |job| job.seed = Some(5),
        |job| job.logit_bias = [(5, 1.0)].into(),
        |job| job.logprobs = Some(2),
    ];
    let mut rng = fastrand::Rng::with_seed(1);
    for (name, route) in routes() {
        let body =
            |job: &Generation| BodyWriter { names: &FieldNames::new(route, None, &[]), job }.body().ok();
        for (number, change) in changes.iter().enumerate().cycle().take(200) {
            let mut job = job(route.level);
            changes
                .iter()
                .enumerate()
                .filter(|(other, _)| *other != number && rng.u8(..4) == 0)
                .for_each(|(_, other)| other(&mut job));
            let before = body(&job);
            change(&mut job);
            assert!(
                body(&job).is_none_or(|after| Some(after) != before),
                "{name} {:?} drops setting {number}",
                route.level
            );
        }
    }
}

fn mutate(value: &mut Value, rng: &mut fastrand::Rng) {
    match value {
        _ if rng.u8(..25) == 0 => {
            *value = rng
                .choice([json!(null), json!(u64::MAX), json!(-1), json!(0), json!([]), json!({}), json!("é")])
                .unwrap()
        }
        Value::Array(items) => items.iter_mut().for_each(|item| mutate(item, rng)),
        Value::Object(fields) => fields.values_mut().for_each(|field| mutate(field, rng)),
        _ => {}
    }
}

#[test]
fn no_event_makes_a_reader_panic() {
    let (entry, score) =
        (json!({"id": 1, "token": "a", "text": "a", "special": false, "logprob": -1}), json!([[-1, 1]]));
    // It has the fields of every engine.
    let event = json!({
        "choices": [{"text": "a", "token_ids": [1], "delta": {"content": "a"}, "finish_reason": "stop",
            "logprobs": {"content": [entry], "tokens": ["a"], "token_logprobs": [-1], "top_logprobs": [{"token_id:1": -1}]}}],
        "usage": {"prompt_tokens": 1}, "output_ids": [1], "content": "a", "tokens": [1], "tokens_predicted": 1,
        "meta_info": {"input_token_logprobs": score, "output_token_logprobs": score, "output_top_logprobs": [score]},
        "completion_probabilities": [entry], "response": "a", "done": false, "token": entry, "top_tokens": [entry],
        "text_output": "a", "num_output_tokens": 1,
    });
    let mut rng = fastrand::Rng::with_seed(2);
    for (name, route) in routes() {
        let (job, mut state) =
            (Generation { prompt_logprobs: true, ..job(route.level) }, StreamState::default());
        let read = (0..300).filter(|round| {
            let mut event = event.clone();
            event["meta_info"]["completion_tokens"] = json!(round % 3);
            mutate(&mut event, &mut rng);
            (route.read)(event.to_string().as_bytes(), &job, &mut state).is_ok()
        });
        assert!((30..300).contains(&read.count()), "{name} {:?}", route.level);
    }
}
