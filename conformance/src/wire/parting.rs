//! Where two greedy replies part, and how sure the model was there.

use super::{Choice, Token};

/// The first byte at which two texts differ; past the end of any text, if they are equal.
pub(crate) fn parting(a: &str, b: &str) -> usize {
    if a == b { usize::MAX } else { a.bytes().zip(b.bytes()).take_while(|(a, b)| a == b).count() }
}

/// Without a last character that a length limit cut short, which a server may leave out or replace.
pub(crate) fn whole(text: &str) -> &str {
    text.trim_end_matches('\u{fffd}')
}

/// How far the token of `choice` was ahead of one that would have led to `other`, where the texts part.
pub(crate) fn lead_over(choice: &Choice, other: &str) -> Option<f64> {
    let own = choice.said();
    let shared = parting(&own, other);
    let mut spelled = Vec::new();
    let mut leads = Vec::new();
    for token in &choice.tokens {
        let with = |token: &Token| {
            whole(&String::from_utf8_lossy(&[&spelled[..], &token.bytes].concat())).to_owned()
        };
        let so_far = with(token);
        let shown = own.starts_with(&so_far) && !token.bytes.is_empty();
        // The replies may have parted unseen, at a control token or in a part of a character.
        if !shown || std::str::from_utf8(&token.bytes).is_err() {
            leads.extend(token.lead());
        }
        if !shown {
            continue;
        }
        let parts = so_far.len() > shared;
        let rivals = token.top.iter().filter(|rival| {
            let text = with(rival);
            rival.bytes != token.bytes && other.starts_with(&text) && (parts || text.len() > shared)
        });
        leads.extend(rivals.map(|rival| token.logprob - rival.logprob));
        if parts {
            // If `other` ends here, its token was an end token, which servers spell as they like.
            let floor = token.top.last().map(|last| token.logprob - last.logprob);
            leads.extend(if other.len() == shared { token.lead() } else { token.lead().and(floor) });
            break;
        }
        spelled.extend(&token.bytes);
    }
    leads.into_iter().filter(|lead| lead.is_finite()).map(f64::abs).reduce(f64::min)
}

/// How unlike two lists of alternatives are: the mean gap in logprob, or infinity if they share under half.
pub(crate) fn distance(a: &Token, b: &Token) -> Option<f64> {
    a.lead().and(b.lead())?;
    let gaps =
        Vec::from_iter(a.top.iter().filter_map(|token| Some((b.score_of(token)? - token.logprob).abs())));
    let alike = 2 * gaps.len() >= a.top.len().min(b.top.len());
    Some(if alike { gaps.iter().sum::<f64>() / gaps.len() as f64 } else { f64::INFINITY })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_lead_is_over_the_token_that_the_other_text_took() {
        let step = |top: [(&str, f64); 3]| {
            let top = top.map(|(token, logprob)| json!({"token": token, "logprob": logprob}));
            json!({"token": top[0]["token"], "logprob": top[0]["logprob"], "top_logprobs": top})
        };
        let steps = [
            step([("<think>", 0.0), ("a", -20.0), ("b", -30.0)]),
            step([("Go", -1.0), ("Run", -1.25), ("Walk", -4.0)]),
            step([(" in", -1.0), (" into", -1.5), (" up", -6.0)]),
            step([(" now", 0.0), ("<end>", -7.0), ("!", -9.0)]),
        ];
        let mut choice = Choice::default();
        choice.add(&json!({"message": {"content": "Go in now"}, "logprobs": {"content": steps}}));
        for (other, lead) in
            [("Run", 0.25), ("Walk", 3.0), ("Fly", 3.0), ("Go into it", 0.5), ("Go up", 5.0), ("Go in", 7.0)]
        {
            assert_eq!(lead_over(&choice, other), Some(lead), "{other}");
        }
    }
}
