//! Greedy text is the yardstick: it says nothing of what a model knows, and a correct server repeats it.

use std::rc::Rc;

use serde_json::json;

use super::{NotPassed, Outcome, Probe, assure, need, skip, user};
use crate::wire::{CHAT, Reply, Request, lead_over, parting, whole};

/// The length of the yardstick.
pub(crate) const TOKENS: u64 = 12;
const MIN_CHARS: usize = 6;
const QUESTIONS: [&str; 4] = [
    "Tell a long story about a train.",
    "Describe a city at night.",
    "List many animals.",
    "Why is that so?",
];
const OPENINGS: [&str; 4] = ["Once upon a time, a train", "The old station was", "1, 2, 3, 4,", "In the"];

/// A greedy request and its reply, which checks vary and compare with.
pub(crate) struct Greedy {
    pub(crate) request: Request,
    pub(crate) reply: Rc<Reply>,
    pub(crate) text: String,
}

impl Probe {
    /// A request on `path` whose greedy reply runs to its limit of [`TOKENS`].
    pub(crate) async fn greedy(&self, path: &str) -> Outcome<Greedy> {
        for (question, opening) in QUESTIONS.into_iter().zip(OPENINGS) {
            let request = match path {
                CHAT => self.chat(json!({"messages": [user(question)], "max_tokens": TOKENS})),
                _ => self.completion(json!({"prompt": opening, "max_tokens": TOKENS})),
            };
            let greedy = self.yardstick(request).await?;
            let full = greedy.reply.first().finish == "length"
                || greedy.reply.count("completion_tokens") >= Some(TOKENS);
            if full && greedy.text.chars().count() >= MIN_CHARS {
                return Ok(greedy);
            }
        }
        skip(&format!("the model ended each of {} replies within {TOKENS} tokens", QUESTIONS.len()))
    }

    pub(crate) async fn yardstick(&self, request: Request) -> Outcome<Greedy> {
        let reply = self.once(&request).await?;
        Ok(Greedy { request, text: reply.said(), reply })
    }

    /// `request` must give the yardstick's text.
    pub(crate) async fn repeats(&self, greedy: &Greedy, request: &Request) -> Outcome<Rc<Reply>> {
        let reply = self.ok(request).await?;
        self.same(greedy, &greedy.text, &reply.said()).await?;
        Ok(reply)
    }

    /// `came` must be `expected`, which is the yardstick's text or its start, unless rounding parted them.
    pub(crate) async fn same(&self, greedy: &Greedy, expected: &str, came: &str) -> Outcome {
        if whole(expected) == whole(came) {
            return Ok(());
        }
        // Rounding picks another token; it does not stop sooner or later on the same ones.
        if !greedy.text.starts_with(whole(came)) && !came.starts_with(whole(&greedy.text)) {
            let trail = self.trail.borrow().clone();
            self.excuse(greedy, came).await?;
            self.trail.replace(trail);
        }
        Err(NotPassed::Failed(format!("{came:?} in place of {expected:?}")))
    }

    /// Skips the check if rounding can explain that `came` is not the yardstick's text.
    async fn excuse(&self, greedy: &Greedy, came: &str) -> Outcome {
        let again = match self.scored(greedy).await {
            Ok(scored) => scored,
            Err(_) => self.ok(&greedy.request).await?,
        };
        // The yardstick's prompt is cached by now, which may itself have tipped a tie.
        let other = if parting(&again.said(), &greedy.text) <= parting(came, &greedy.text) {
            &greedy.text
        } else {
            came
        };
        match lead_over(again.first(), other) {
            Some(lead) => {
                need!(lead > self.options.tolerance, "the texts part at a near tie: the lead is {lead:.3}")
            }
            None => need!(
                again.said() == greedy.text,
                "greedy text varies, and no logprobs tell if that is rounding"
            ),
        }
        Ok(())
    }

    /// What a token says when a bias leaves no other, four times over.
    pub(crate) async fn forced(&self, id: u32) -> Outcome<Greedy> {
        self.yardstick(self.chat(json!({"max_tokens": 4, "logit_bias": {id.to_string(): 100}}))).await
    }

    /// The yardstick's reply with logprobs and five alternatives.
    pub(crate) async fn scored(&self, greedy: &Greedy) -> Outcome<Rc<Reply>> {
        let reply = self.once(&greedy.request.scored(5)).await?;
        need!(reply.first().tokens.iter().any(|token| token.top.len() > 1), "the server gives no logprobs");
        Ok(reply)
    }

    /// A request that samples, on a model whose samples vary.
    pub(crate) async fn sampling(&self) -> Outcome<Greedy> {
        let greedy = self.greedy(CHAT).await?;
        for seed in 1..=3 {
            let request = greedy.request.with(json!({"temperature": 1.8, "seed": seed}));
            let reply = match self.once(&request).await {
                Err(NotPassed::Unsupported(_)) => self.ok(&request.without("seed")).await?,
                reply => reply?,
            };
            if reply.said() != greedy.text {
                return Ok(greedy);
            }
        }
        skip("samples do not vary, even at temperature 1.8")
    }

    /// Samples at temperature 1 or more were all alike: fails if the logprobs make that next to impossible.
    pub(crate) async fn must_vary(&self, greedy: &Greedy, samples: &[String]) -> Outcome {
        if samples.iter().any(|sample| *sample != samples[0]) {
            return Ok(());
        }
        let trail = self.trail.borrow().clone();
        let Ok(scored) = self.scored(greedy).await else {
            return skip("the samples are alike, and no logprobs tell whether they should be");
        };
        self.trail.replace(trail);
        // Among the alternatives alone, so that a server's own cut-off cannot make this too small.
        let share = |token: &crate::wire::Token| {
            1.0 / token.top.iter().map(|other| (other.logprob - token.logprob).exp()).sum::<f64>().max(1.0)
        };
        let chance = scored.first().tokens.iter().map(share).product::<f64>().powi(samples.len() as i32 - 1);
        assure!(chance > 1e-5, "{} times {:?}", samples.len(), samples[0]);
        skip("the model is too sure of its reply for samples to differ")
    }
}
