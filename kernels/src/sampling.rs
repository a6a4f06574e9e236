//! What a device needs to sample a token from a row of logits, and what it reports back.

/// The most alternatives that one draw reports.
pub const MAX_TOP_LOGPROBS: usize = 20;

/// How logits become a token. The steps apply in the order of the fields.
#[derive(Clone, Debug)]
pub struct Sampler {
    pub logit_bias: Vec<(u32, f32)>,
    /// Applies to tokens of the prompt and of the output.
    pub repetition_penalty: f32,
    /// Applies to tokens of the output, as does the frequency penalty.
    pub presence_penalty: f32,
    pub frequency_penalty: f32,
    pub temperature: f32,
    /// Zero keeps every token.
    pub top_k: u32,
    pub top_p: f32,
    pub min_p: f32,
    /// Keeps this much of the mass, in the tokens whose surprise is nearest to the entropy.
    pub typical_p: f32,
}

impl Sampler {
    pub const GREEDY: Self = Self {
        repetition_penalty: 1.0,
        presence_penalty: 0.0,
        frequency_penalty: 0.0,
        logit_bias: Vec::new(),
        temperature: 0.0,
        top_k: 0,
        top_p: 1.0,
        min_p: 0.0,
        typical_p: 1.0,
    };
}

/// How to sample one token from one row of logits.
#[derive(Clone, Copy)]
pub struct SampleRequest<'a> {
    pub sampler: &'a Sampler,
    /// Each token that penalties apply to, and how often it was generated: zero if it is only in
    /// the prompt.
    pub seen: &'a [(u32, u32)],
    pub banned: &'a [u32],
    /// A bit for each token, lowest first: only those whose bit is set can be drawn.
    pub allowed: Option<&'a [u32]>,
    /// A uniform number in `[0, 1)`.
    pub random: f64,
    /// Takes this token instead of choosing one, to score a prompt.
    pub forced: Option<u32>,
    /// Reports logprobs, with this many alternatives.
    pub logprobs: Option<u8>,
}

impl<'a> SampleRequest<'a> {
    /// A draw that nothing but `sampler` restricts.
    pub fn plain(sampler: &'a Sampler, random: f64) -> Self {
        Self { sampler, seen: &[], banned: &[], allowed: None, random, forced: None, logprobs: None }
    }
}

/// A token, with the model's own logprobs, from before any step of the [`Sampler`], if they were
/// asked for.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SampledToken {
    pub token: u32,
    pub logprob: Option<f32>,
    /// The likeliest tokens, best first.
    pub top: Vec<(u32, f32)>,
}
