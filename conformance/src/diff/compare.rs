//! One request on both servers: what differs, and whether that is more than rounding.

use anyhow::anyhow;
use serde_json::json;

use super::Pair;
use super::cause::Cause;
use super::report::{Answer, Comparison, Similarity};
use crate::wire::{
    Choice, Client, EMBEDDINGS, MODELS, Reply, Request, cosine, excerpt, items, lead_over, parting, vector,
    whole,
};
use crate::workload::Item;

/// Half-precision rounding stays well above this; other weights or another pooling fall below.
const SAME_COSINE: f64 = 0.999;
const MAX_CURL_BYTES: usize = 4096;

/// A request, and one server's reply to it.
pub(super) struct Exchange {
    pub(super) request: Request,
    pub(super) reply: Reply,
}

/// A request that breaks off or times out has the status 0, as long as the server itself still answers.
pub(super) async fn send(client: &Client, request: &Request) -> anyhow::Result<Reply> {
    let sent = tokio::time::Instant::now();
    let cause = match client.patiently(request).await {
        Ok(reply) if reply.status == 429 => {
            return Err(anyhow!("{} stays rate limited: {}", client.server.root, reply.summary()));
        }
        Ok(reply) => return Ok(reply),
        Err(cause) => cause,
    };
    let broken = Reply::broken(cause, sent);
    let alive = client.send(&Request::get(MODELS)).await;
    alive.map(|_| broken).map_err(|cause| anyhow!("{} stopped answering: {cause}", client.server.root))
}

impl Pair {
    /// `item` made greedy, whole and short, with logprobs if the server gives them.
    pub(super) async fn ask(&self, side: usize, item: &Item) -> anyhow::Result<Exchange> {
        let client = &self.sides[side].client;
        let mut request = client.request(item.path, item.body.clone());
        if item.path != EMBEDDINGS {
            let name = if request.json["max_completion_tokens"].is_null() {
                "max_tokens"
            } else {
                "max_completion_tokens"
            };
            let own = &request.json[name];
            let too_long = own.is_null() || own.as_f64() > Some(self.max_tokens as f64);
            let limit = if too_long { json!(self.max_tokens) } else { own.clone() };
            request = request.without("stream").without("stream_options").without("n");
            request = request.with(json!({"temperature": 0, name: limit}));
            let scored = request.scored(5);
            let reply = send(client, &scored).await?;
            if reply.is_ok() || reply.status == 0 {
                return Ok(Exchange { request: scored, reply });
            }
        }
        Ok(Exchange { reply: send(client, &request).await?, request })
    }

    pub(super) async fn compare(&self, item: &Item) -> anyhow::Result<Comparison> {
        let both = [self.ask(0, item).await?, self.ask(1, item).await?];
        let [old, new] = both.each_ref().map(|exchange| &exchange.reply);
        let mut differences = Vec::new();
        let (result, cause) = self.judge(item, &both, &mut differences).await?;
        let curl = self.sides.iter().zip(&both).map(|(side, exchange)| side.client.curl(&exchange.request));
        Ok(Comparison {
            name: excerpt(&item.name),
            result,
            cause,
            differences,
            curl: curl
                .filter(|line| result == Similarity::Different && line.len() <= MAX_CURL_BYTES)
                .collect(),
            old: Answer::of(old),
            new: Answer::of(new),
        })
    }

    async fn judge(
        &self,
        item: &Item,
        both: &[Exchange; 2],
        found: &mut Vec<String>,
    ) -> anyhow::Result<(Similarity, Option<Cause>)> {
        let [old, new] = both.each_ref().map(|exchange| &exchange.reply);
        let different = |cause| Ok((Similarity::Different, Some(cause)));
        if old.status != new.status {
            let words = |reply: &Reply| {
                if reply.is_ok() { String::new() } else { format!(" ({})", excerpt(&reply.message())) }
            };
            found.push(format!("status: {}{} → {}{}", old.status, words(old), new.status, words(new)));
            return different(self.why_status(item, both).await?);
        }
        if !old.is_ok() {
            return Ok((Similarity::Same, None));
        }
        let sizes = [old, new].map(|reply| reply.count("prompt_tokens"));
        if sizes[0] != sizes[1] {
            let [a, b] = sizes.map(|size| size.map_or("not given".to_owned(), |size| size.to_string()));
            found.push(format!("prompt tokens: {a} → {b}"));
        }
        let outputs_differ = describe(old, new, found);
        match sizes {
            [Some(a), Some(b)] if a != b => return different(self.why_size(item, both).await?),
            _ if sizes[0] != sizes[1] => return different(Cause::Reporting),
            _ if !outputs_differ => return Ok((Similarity::Same, None)),
            _ if item.path == EMBEDDINGS => return different(Cause::Weights),
            _ if old.choices.len() != new.choices.len() => return different(Cause::Reporting),
            _ => {}
        }

        let lead = lead(old, new);
        found.extend(lead.map(|lead| format!("where they part, the lead in logprob is {lead:.3}")));
        if lead.is_some_and(|lead| lead <= self.tolerance) {
            return Ok(if self.drifts(old, new) {
                (Similarity::Different, Some(self.why_text(item, both).await?))
            } else {
                (Similarity::Rounding, None)
            });
        }
        let again = send(&self.sides[0].client, &both[0].request).await?;
        let first = output(old);
        let second = output(&again);
        let other = output(new);
        if again.is_ok() && first != second && parting(&first, &second) <= parting(&first, &other) {
            found.push("the old server differs as much from itself".to_owned());
            return Ok((Similarity::Unstable, None));
        }
        different(self.why_text(item, both).await?)
    }
}

/// All that an application would act on.
pub(super) fn output(reply: &Reply) -> String {
    let of = |choice: &Choice| {
        format!("{}\n{}\n{}\n", whole(&choice.said()), json!(choice.called()), choice.finish)
    };
    reply.choices.values().map(of).collect()
}

/// Notes how the outputs differ, and tells whether they do.
fn describe(old: &Reply, new: &Reply, found: &mut Vec<String>) -> bool {
    let before = found.len();
    let [a, b] = [old, new].map(|reply| items(&reply.json["data"]));
    if (old.choices.len(), a.len()) != (new.choices.len(), b.len()) {
        found.push(format!("outputs: {} → {}", old.choices.len() + a.len(), new.choices.len() + b.len()));
    }
    let cosines = a.iter().zip(b).map(|(a, b)| cosine(&vector(&a["embedding"]), &vector(&b["embedding"])));
    let lowest = cosines.reduce(f64::min).filter(|cosine| *cosine < SAME_COSINE);
    found.extend(lowest.map(|cosine| format!("embeddings: a cosine of {cosine:.4}")));
    for (a, b) in old.choices.values().zip(new.choices.values()) {
        if a.finish != b.finish {
            found.push(format!("finish reason: {:?} → {:?}", a.finish, b.finish));
        }
        if a.called() != b.called() {
            let [a, b] = [a, b].map(|choice| excerpt(&json!(choice.called()).to_string()));
            found.push(format!("tool calls: {a} → {b}"));
        }
        let a = a.said();
        let b = b.said();
        if whole(&a) != whole(&b) {
            let shared = a.chars().zip(b.chars()).take_while(|(a, b)| a == b).count();
            let [a, b] =
                [a, b].map(|text| String::from_iter(text.chars().skip(shared.saturating_sub(15)).take(50)));
            found.push(format!("text, after {shared} characters: {a:?} → {b:?}"));
        }
    }
    found.len() > before
}

/// The largest lead that either server gives its own token over the other's.
fn lead(old: &Reply, new: &Reply) -> Option<f64> {
    let leads = old.choices.values().zip(new.choices.values()).flat_map(|(a, b)| {
        if a.said() != b.said() {
            return [lead_over(a, &b.said()), lead_over(b, &a.said())];
        }
        // Calls have no text, so only their tokens show where they part.
        let parted = a.tokens.iter().zip(&b.tokens).find(|(a, b)| a.bytes != b.bytes);
        match parted {
            Some((one, other)) if a.called() != b.called() => [one.ahead_of(other), other.ahead_of(one)],
            _ => [None; 2],
        }
    });
    leads.flatten().reduce(f64::max)
}
