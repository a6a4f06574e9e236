//! Stop strings. Each is taken from the model's own greedy text, so the right reply is known.

use super::prelude::*;

pub(super) const CHECKS: &[Check] = &[
    check!(Required, string, "A reply ends just before a stop string.", |p| plain(p, CHAT)),
    check!(Required, completions, "A completion ends just before a stop string.", |p| plain(p, COMPLETIONS)),
    check!(Required, finish_reason, "A stop string finishes a reply with `stop`."),
    check!(Required, earliest, "Of several stop strings, the first to appear ends the reply."),
    check!(Required, across_tokens, "A stop string may span tokens.", |p| across_tokens(p, false)),
    check!(Required, streamed, "No part of a stop string that spans tokens is streamed.", |p| across_tokens(
        p, true
    )),
    check!(Required, inside_token, "A stop string may lie inside one token."),
    check!(Required, at_start, "A stop string at the very start leaves an empty reply."),
    check!(Required, released, "Text that only begins a stop string is streamed after all."),
    check!(Required, prompt, "A stop string in the prompt does not end the reply."),
    check!(Required, literal, "A stop string is not a pattern."),
    check!(Required, case, "A stop string's letter case counts."),
    check!(Advice, many, "The last of 14 stop strings works."),
    check!(Advice, usage, "Tokens past a stop string are not counted."),
    check!(Advice, token_ids, "`stop_token_ids` ends a reply at that token."),
];

/// A greedy text, and the places in it where a streamed piece ends.
pub(super) struct Sample {
    pub(super) greedy: Greedy,
    joints: Vec<usize>,
}

/// A string of the text, and the place where it first appears.
pub(super) struct Stop {
    pub(super) text: String,
    at: usize,
}

impl Stop {
    fn end(&self) -> usize {
        self.at + self.text.len()
    }
}

impl Sample {
    pub(super) async fn of(p: &Probe, path: &str) -> Outcome<Self> {
        Self::new(p, p.greedy(path).await?).await
    }

    pub(super) async fn new(p: &Probe, greedy: Greedy) -> Outcome<Self> {
        need!(
            greedy.reply.first().reasoning.is_empty(),
            "the model reasons first; turn that off with --extra"
        );
        let streamed =
            p.once(&greedy.request.streamed()).await.ok().filter(|reply| reply.said() == greedy.text);
        let joints = streamed.iter().flat_map(|reply| &reply.pieces).map(|(_, length)| *length).collect();
        p.blame(&greedy.request);
        Ok(Self { greedy, joints })
    }

    /// The earliest fitting string of up to three characters, the longer first.
    pub(super) fn find(&self, fits: impl Fn(&Stop) -> bool) -> Outcome<Stop> {
        let all = &self.greedy.text;
        let strings =
            |length| all.char_indices().map(move |(at, _)| (at, all[at..].chars().take(length).collect()));
        let mut stops = [3, 2, 1].into_iter().flat_map(strings).map(|(at, text)| Stop { text, at });
        let found = stops.find(|stop| {
            // Servers that trim white space are not this group's concern.
            let trimmed = all[..stop.at].ends_with(char::is_whitespace) || stop.text.trim().is_empty();
            !trimmed
                && !stop.text.contains(['\u{fffd}', '\0'])
                && all.find(&stop.text) == Some(stop.at)
                && fits(stop)
        });
        found.map_or_else(|| skip("the model's text has no string that suits this check"), Ok)
    }

    pub(super) fn any(&self) -> Outcome<Stop> {
        self.find(|stop| stop.at > 0)
    }

    fn spans_tokens(&self, stop: &Stop) -> bool {
        self.joints.iter().any(|joint| stop.at < *joint && *joint < stop.end())
    }

    pub(super) fn before(&self, stop: &Stop) -> &str {
        &self.greedy.text[..stop.at]
    }

    pub(super) async fn ends_at(&self, p: &Probe, stop: &Stop, fields: Value) -> Outcome {
        let reply = p.ok(&self.greedy.request.with(fields)).await?;
        p.same(&self.greedy, self.before(stop), &reply.said()).await
    }

    /// The reply to a stop string that has worked.
    async fn stopped(&self, p: &Probe, stop: &Stop) -> Outcome<Rc<Reply>> {
        let reply = p.once(&self.greedy.request.with(json!({"stop": [stop.text]}))).await?;
        let said = reply.said();
        need!(
            said.len() <= stop.end() && self.greedy.text.starts_with(&said),
            "the stop string did not end the reply"
        );
        Ok(reply)
    }

    async fn unmoved_by(&self, p: &Probe, stop: &str, stream: bool) -> Outcome {
        need!(!self.greedy.text.contains(stop), "the model's text holds the stop string");
        let request = self.greedy.request.with(json!({"stop": [stop], "stream": stream}));
        p.repeats(&self.greedy, &request).await.map(drop)
    }
}

async fn plain(p: &Probe, path: &str) -> Outcome {
    let sample = Sample::of(p, path).await?;
    let stop = sample.any()?;
    sample.ends_at(p, &stop, json!({"stop": stop.text})).await
}

async fn finish_reason(p: &Probe) -> Outcome {
    let sample = Sample::of(p, CHAT).await?;
    let reply = sample.stopped(p, &sample.any()?).await?;
    assure!(reply.first().finish == "stop", "{:?}", reply.first().finish);
    Ok(())
}

async fn earliest(p: &Probe) -> Outcome {
    let sample = Sample::of(p, CHAT).await?;
    let first = sample.find(|stop| stop.at > 0 && stop.end() < sample.greedy.text.len() / 2)?;
    let later = sample.find(|stop| stop.at > first.end())?;
    sample.ends_at(p, &first, json!({"stop": [later.text, first.text]})).await
}

async fn across_tokens(p: &Probe, stream: bool) -> Outcome {
    let sample = Sample::of(p, CHAT).await?;
    let stop = sample.find(|stop| stop.at > 0 && sample.spans_tokens(stop))?;
    sample.ends_at(p, &stop, json!({"stop": [stop.text], "stream": stream})).await
}

async fn inside_token(p: &Probe) -> Outcome {
    let sample = Sample::of(p, CHAT).await?;
    need!(!sample.joints.is_empty(), "no stream shows where the tokens end");
    let inside = |stop: &Stop| ![stop.at, stop.end()].iter().any(|edge| sample.joints.contains(edge));
    let stop = sample.find(|stop| stop.at > 0 && inside(stop) && !sample.spans_tokens(stop))?;
    sample.ends_at(p, &stop, json!({"stop": [stop.text]})).await
}

async fn at_start(p: &Probe) -> Outcome {
    let sample = Sample::of(p, CHAT).await?;
    let stop = sample.find(|stop| stop.at == 0)?;
    sample.ends_at(p, &stop, json!({"stop": [stop.text]})).await
}

async fn released(p: &Probe) -> Outcome {
    let sample = Sample::of(p, CHAT).await?;
    let last = sample.greedy.text.chars().next_back().filter(|last| *last != '\u{fffd}');
    let start = last.map_or_else(|| sample.any().map(|stop| stop.text), |last| Ok(last.into()))?;
    sample.unmoved_by(p, &format!("{start}@never@"), true).await
}

async fn prompt(p: &Probe) -> Outcome {
    let sample = Sample::of(p, COMPLETIONS).await?;
    sample.unmoved_by(p, text(&sample.greedy.request.json["prompt"]), false).await
}

async fn literal(p: &Probe) -> Outcome {
    Sample::of(p, CHAT).await?.unmoved_by(p, ".+", false).await
}

async fn case(p: &Probe) -> Outcome {
    let sample = Sample::of(p, CHAT).await?;
    let stop = sample.find(|stop| !sample.greedy.text.contains(&stop.text.to_ascii_uppercase()))?;
    sample.unmoved_by(p, &stop.text.to_ascii_uppercase(), false).await
}

async fn many(p: &Probe) -> Outcome {
    let sample = Sample::of(p, CHAT).await?;
    let stop = sample.any()?;
    let stops = (1..14).map(|number| format!("@never {number}@")).chain([stop.text.clone()]);
    sample.ends_at(p, &stop, json!({"stop": Vec::from_iter(stops)})).await
}

async fn usage(p: &Probe) -> Outcome {
    let sample = Sample::of(p, CHAT).await?;
    let stop = sample.find(|stop| sample.joints.iter().filter(|joint| **joint > stop.end()).count() >= 5)?;
    let tokens = count(&*sample.stopped(p, &stop).await?, "completion_tokens")?;
    assure!(tokens < TOKENS, "{tokens} tokens for {:?}", sample.before(&stop));
    Ok(())
}

async fn token_ids(p: &Probe) -> Outcome {
    let forced = super::sampling::steered(p, 70).await?;
    let reply = p.ok(&forced.request.with(json!({"stop_token_ids": [70]}))).await?;
    let said = reply.said();
    let finish = &reply.first().finish;
    assure!(finish == "stop" && said.len() <= forced.text.len() / 4, "{said:?}, with {finish:?}");
    Ok(())
}
