//! Finds the value that a server uses for a setting that a request leaves out.
//!
//! With one seed, leaving a setting out gives the same text as sending its default.

use serde_json::{Value, json};

use super::{Outcome, Probe, need, skip, user};
use crate::wire::{Choice, Reply, Request};

/// A sampling setting, and the values to try for it.
pub(crate) struct Setting {
    pub(crate) name: &'static str,
    /// The value that does nothing, which is OpenAI's default where it has one.
    pub(crate) neutral: f64,
    /// A value that must change a sampled reply.
    drastic: f64,
    /// The values that servers and models are known to use as defaults, the mildest first.
    pub(crate) usual: &'static [f64],
}

const PENALTIES: &[f64] = &[0.1, 0.2, 0.3, 0.5, 1.0, 1.5, 2.0];
pub(crate) const SETTINGS: [Setting; 7] = [
    Setting::new("temperature", 1.0, 0.0, &[0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.15, 0.1, 0.0]),
    Setting::new("top_p", 1.0, 0.01, &[0.95, 0.9, 0.8, 0.7, 0.5]),
    Setting::new("top_k", 0.0, 1.0, &[64.0, 50.0, 40.0, 20.0, 10.0, 1.0]),
    Setting::new("min_p", 0.0, 0.99, &[0.01, 0.05, 0.1, 0.2]),
    Setting::new("frequency_penalty", 0.0, -2.0, PENALTIES),
    Setting::new("presence_penalty", 0.0, -2.0, PENALTIES),
    Setting::new("repetition_penalty", 1.0, 0.3, &[1.05, 1.1, 1.15, 1.2, 1.3, 1.5]),
];

impl Setting {
    const fn new(name: &'static str, neutral: f64, drastic: f64, usual: &'static [f64]) -> Self {
        Self { name, neutral, drastic, usual }
    }

    pub(crate) fn is_penalty(&self) -> bool {
        self.name.ends_with("penalty")
    }

    fn field(&self, value: f64) -> Value {
        json!({self.name: if self.name == "top_k" { json!(value as i64) } else { json!(value) }})
    }
}

impl Probe {
    /// A greedy request that invites the model to repeat itself, so that penalties show.
    pub(crate) fn repetitive(&self) -> Request {
        self.chat(
            json!({"messages": [user("Say this again: go, go, go, go, go, go, go, go")], "max_tokens": 16}),
        )
    }

    async fn leaving_out(&self, setting: &Setting) -> Outcome<Vec<Request>> {
        // A mild setting alters only some samples, so there are several.
        let samples = self.untruncated().await.map(|request| {
            let request = request.with(json!({"temperature": 1.3, "max_tokens": 24})).without(setting.name);
            Vec::from_iter((1..=3).map(|seed| request.with(json!({"seed": seed}))))
        });
        if !setting.is_penalty() {
            return samples;
        }
        let repetitive = self.repetitive().without(setting.name);
        let sampled = samples.is_ok().then(|| repetitive.with(json!({"temperature": 1, "seed": 1})));
        Ok([repetitive].into_iter().chain(sampled).chain(samples.unwrap_or_default().pop()).collect())
    }

    /// A seeded request that turns off each way of cutting off unlikely tokens, as far as the server lets it. The
    /// strictest of their defaults would hide the others.
    async fn untruncated(&self) -> Outcome<Request> {
        let mut request = self.seeded().await?;
        // Servers disagree on whether 0 or -1 turns `top_k` off.
        for (name, off) in [("top_p", 1), ("top_k", 0), ("top_k", -1), ("min_p", 0)] {
            let with = request.with(json!({name: off}));
            if request.json[name].is_null()
                && self.send_once(&with.with(json!({"max_tokens": 1}))).await?.is_ok()
            {
                request = with;
            }
        }
        Ok(request)
    }

    /// A request that samples, on a server whose seeds work.
    pub(crate) async fn seeded(&self) -> Outcome<Request> {
        let request = self.sampling().await?.request.with(json!({"temperature": 1.8, "seed": 1}));
        if self.seeds_work.get().is_none() {
            self.seeds_work.set(Some(self.steady(&request).await?));
        }
        need!(self.seeds_work.get() == Some(true), "a seed does not repeat a sample here");
        Ok(request)
    }

    /// Whether a reply comes twice in a row. The first may round otherwise, as its prompt was not cached.
    pub(crate) async fn steady(&self, request: &Request) -> Outcome<bool> {
        let texts = |reply: &Reply| Vec::from_iter(reply.choices.values().map(Choice::said));
        let mut last = texts(&*self.ok(request).await?);
        for _ in 0..3 {
            let next = texts(&*self.ok(request).await?);
            if std::mem::replace(&mut last, next) == last {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Whether leaving `setting` out gives the same replies as sending `value`.
    pub(crate) async fn defaults_to(&self, setting: &Setting, value: f64) -> Outcome<bool> {
        for request in self.leaving_out(setting).await? {
            let mut explicit = request.with(setting.field(value));
            // Servers disagree on whether 0 or -1 turns it off.
            if explicit.json["top_k"] == 0 && !self.send_once(&explicit).await?.is_ok() {
                explicit = request.with(json!({"top_k": -1}));
            }
            if !self.alike(&request, &explicit).await? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Whether the default is the neutral value. A server that ignores the setting cannot be asked this way.
    pub(crate) async fn is_neutral(&self, setting: &Setting) -> Outcome<bool> {
        if !self.defaults_to(setting, setting.neutral).await? {
            return Ok(false);
        }
        let ignored = self.defaults_to(setting, setting.drastic).await?;
        need!(!ignored, "`{}` changes nothing here, so its default cannot be told", setting.name);
        Ok(true)
    }

    /// A cached prompt rounds otherwise than a new one, so a difference counts only if it comes again.
    pub(crate) async fn alike(&self, a: &Request, b: &Request) -> Outcome<bool> {
        let mut last = (self.once(a).await?.said(), self.once(b).await?.said());
        for _ in 0..2 {
            if last.0 == last.1 {
                return Ok(true);
            }
            let next = (self.ok(a).await?.said(), self.ok(b).await?.said());
            if std::mem::replace(&mut last, next) == last {
                return Ok(false);
            }
        }
        if last.0 == last.1 { Ok(true) } else { skip("the same request does not give the same reply twice") }
    }
}
