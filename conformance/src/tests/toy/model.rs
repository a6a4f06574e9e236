//! A model that knows nothing: a hash of its context ranks a few words. The sampling over it is real.

use std::hash::{DefaultHasher, Hash, Hasher};

use serde_json::Value;

use crate::wire::{items, text, whole};

pub const VOCABULARY: u64 = 1000;
/// 23 is prime, so any stride visits them all.
pub const WORDS: [&str; 23] = [
    " track", " steam", " night", " gate", " signal", " bridge", " coal", " wheel", " north", " lamp",
    " river", " plain", " dusk", " yard", " brake", " smoke", " tunnel", " whistle", " cargo", " frost",
    " hill", " mail", " quay",
];
const END: usize = 23;
/// An emoji in three tokens, and a letter.
const WIDE: [&[u8]; 4] = [b"\xf0\x9f", b"\x9a", b"\x82", "é".as_bytes()];

pub fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// A word with the space before it is a token, and so is any other character.
pub fn tokenize(text: &str) -> Vec<String> {
    let mut tokens: Vec<String> = Vec::new();
    for character in text.chars() {
        let in_word =
            |token: &&mut String| token.ends_with(|last: char| last == ' ' || last.is_ascii_alphanumeric());
        match tokens.last_mut().filter(in_word) {
            Some(token) if character.is_ascii_alphanumeric() => token.push(character),
            _ => tokens.push(character.into()),
        }
    }
    tokens
}

fn token_bytes(id: usize) -> Vec<u8> {
    match id {
        ..END => WORDS[id].into(),
        END => b"</s>".into(),
        24..28 => WIDE[id - 24].into(),
        _ => format!("t{id}").into(),
    }
}

pub struct Step {
    /// What the token adds to the text, once stop strings and split characters are settled.
    pub text: String,
    /// The token and its logprob, and then its alternatives.
    pub scores: Vec<(Vec<u8>, f64)>,
}

pub struct Output {
    pub steps: Vec<Step>,
    pub tokens: usize,
    pub finish: &'static str,
}

impl Output {
    pub fn text(&self) -> String {
        self.steps.iter().map(|step| &*step.text).collect()
    }
}

/// A constrained reply, in tokens of four characters that have no rival.
pub fn recite(script: &str, limit: usize) -> Output {
    let characters = Vec::from_iter(script.chars());
    let step = |text: String| {
        let scores = vec![(text.clone().into(), 0.0), (text.clone().into(), 0.0), (b"?".into(), -9999.0)];
        Step { text, scores }
    };
    let steps = Vec::from_iter(characters.chunks(4).map(String::from_iter).map(step).take(limit));
    Output { tokens: steps.len(), finish: if steps.len() == limit { "length" } else { "stop" }, steps }
}

pub fn generate(weights: u64, prompt: &[String], body: &Value, limit: usize, seed: u64) -> Output {
    let (mut context, mut random) = (hash((weights, prompt)), fastrand::Rng::with_seed(seed));
    let has = |token: &str| prompt.iter().any(|other| other == token);
    let (is_brief, is_wide) = (has(" yes"), has("🚂"));
    let stops = Vec::from_iter(items(&body["stop"]).iter().chain([&body["stop"]]).filter_map(Value::as_str));
    let alternatives = body["top_logprobs"].as_u64().or(body["logprobs"].as_u64()).unwrap_or(0) as usize;
    let (mut ids, mut bytes, mut sent) = (Vec::new(), Vec::new(), 0);
    let mut output = Output { steps: Vec::new(), tokens: 0, finish: "length" };
    while output.tokens < limit {
        let may_end =
            body["ignore_eos"] != true && ids.len() as u64 >= body["min_tokens"].as_u64().unwrap_or(0).max(3);
        let favourite = if is_brief && may_end { Some(END) } else { is_wide.then_some(24 + ids.len() % 4) };
        let (start, stride) = (context as usize % END, 1 + (context >> 32) as usize % (END - 1));
        let ranked = favourite.into_iter().chain((0..END).map(|rank| (start + rank * stride) % END));
        // Each is 0.6 behind the one before, so none is a near tie; 0.796 makes them sum to 1.
        let ranked = Vec::from_iter(ranked.zip(0..).map(|(id, rank)| (id, -0.796 - 0.6 * f64::from(rank))));
        let id = draw(&ranked, &ids, body, &mut random);
        output.tokens += 1;
        if id == END || items(&body["stop_token_ids"]).contains(&id.into()) {
            output.finish = "stop";
            break;
        }
        let own = ranked.iter().find(|entry| entry.0 == id).map_or(-30.0, |entry| entry.1);
        let scores = [(id, own)].into_iter().chain(ranked.into_iter().take(alternatives));
        context = hash((context, id));
        ids.push(id);
        bytes.extend(token_bytes(id));

        let all = String::from_utf8_lossy(&bytes);
        let all = whole(&all);
        let matched = stops.iter().filter_map(|stop| all.find(stop)).min();
        let begins_a_stop =
            |at: &usize| all.get(*at..).is_some_and(|end| stops.iter().any(|stop| stop.starts_with(end)));
        let held = (sent..all.len()).find(begins_a_stop).filter(|_| output.tokens < limit);
        let end = matched.or(held).unwrap_or(all.len());
        output.steps.push(Step {
            text: all[sent..end].into(),
            scores: scores.map(|(id, score)| (token_bytes(id), score)).collect(),
        });
        sent = end;
        if matched.is_some() {
            output.finish = "stop";
            break;
        }
    }
    output
}

fn draw(ranked: &[(usize, f64)], used: &[usize], body: &Value, random: &mut fastrand::Rng) -> usize {
    let setting = |name: &str, default: f64| body[name].as_f64().unwrap_or(default);
    let mut scores = ranked.to_vec();
    for (id, bias) in body["logit_bias"].as_object().into_iter().flatten() {
        scores.push((id.parse().unwrap(), bias.as_f64().unwrap() - 30.0));
    }
    let penalties = [
        setting("frequency_penalty", 0.0),
        setting("presence_penalty", 0.0),
        setting("repetition_penalty", 1.0),
    ];
    if penalties != [0.0, 0.0, 1.0] {
        for (id, score) in scores.iter_mut().filter(|(id, _)| used.contains(id)) {
            let uses = used.iter().filter(|other| *other == id).count() as f64;
            *score = *score * penalties[2] - uses * penalties[0] - penalties[1];
        }
    }
    scores.sort_by(|a, b| b.1.total_cmp(&a.1));
    let temperature = setting("temperature", 1.0);
    if temperature < 1e-5 {
        return scores[0].0;
    }
    let mut odds =
        Vec::from_iter(scores.iter().map(|(_, score)| ((score - scores[0].1) / temperature).exp()));
    odds.truncate(body["top_k"].as_u64().filter(|k| *k > 0).unwrap_or(VOCABULARY) as usize);
    let (mut room, floor) = (odds.iter().sum::<f64>() * setting("top_p", 1.0), setting("min_p", 0.0));
    odds.retain(|odds| {
        room -= odds;
        room + odds > 0.0 && *odds >= floor
    });
    let mut point = random.f64() * odds.iter().sum::<f64>();
    let drawn = odds.iter().position(|odds| {
        point -= odds;
        point < 0.0
    });
    scores[drawn.unwrap_or(0)].0
}

/// Some value that fits `schema`.
pub fn instance(schema: &Value, root: &Value) -> Option<Value> {
    if let Some(path) = schema["$ref"].as_str() {
        return instance(root.pointer(&path[1..])?, root);
    }
    if let Some(first) = schema["oneOf"].get(0) {
        return instance(first, root);
    }
    if let Some(value) = schema.get("const").or(schema["enum"].get(0)).or(schema.get("minimum")) {
        return Some(value.clone());
    }
    Some(match text(&schema["type"]) {
        "object" => {
            let properties = schema["properties"].as_object()?.iter();
            properties.map(|(name, schema)| Some((name, instance(schema, root)?))).collect::<Option<_>>()?
        }
        "array" => vec![instance(&schema["items"], root)?; schema["minItems"].as_u64()? as usize].into(),
        "string" => "q42z".into(),
        _ => true.into(),
    })
}
