//! The whole engine, on tiny models that the tests generate.

mod batching;
mod caches;
mod disk;
mod drafts;
mod encoders;
mod families;
mod formula;
mod gguf;
mod heads;
mod images;
mod llamacpp;
mod loading;
mod lora;
mod sampling;

use roundhouse_engine::{EndReason, Engine, Job, Options, Output, Outputs, SampledToken, Sampler};
use roundhouse_testkit::tiny::{Tiny, VOCABULARY};

fn start(model: &Tiny, options: Options) -> anyhow::Result<Engine> {
    let folder = tempfile::tempdir()?;
    model.write(folder.path());
    let threads = options.threads.or(2.try_into().ok());
    Engine::load(folder.path(), Options { threads, untimed_drafts: true, ..options })
}

#[track_caller]
fn assert_fails<T>(outcome: anyhow::Result<T>, cause: &str) {
    let Err(error) = outcome else { panic!("nothing failed, where `{cause}` should have") };
    assert!(format!("{error:#}").contains(cause), "`{error:#}` does not name `{cause}`");
}

fn engine() -> Engine {
    start(&Tiny::new(), Options::default()).unwrap()
}

/// A greedy job with logprobs, on a random prompt.
fn job(seed: u64, prompt_len: usize, max_tokens: usize) -> Job {
    let mut rng = fastrand::Rng::with_seed(seed);
    Job {
        prompt: (0..prompt_len).map(|_| rng.u32(0..VOCABULARY as u32)).collect(),
        images: vec![],
        max_tokens,
        min_tokens: 0,
        stop_tokens: vec![],
        banned_tokens: vec![],
        sampler: Sampler::GREEDY,
        seed,
        logprobs: Some(3),
        score_prompt: false,
        cache_salt: String::new(),
        adapter: None,
    }
}

#[derive(Debug, PartialEq)]
struct Reply {
    cached: usize,
    scores: Vec<SampledToken>,
    tokens: Vec<SampledToken>,
    ending: EndReason,
}

impl Reply {
    fn ids(&self) -> Vec<u32> {
        self.tokens.iter().map(|drawn| drawn.token).collect()
    }
}

async fn read(mut outputs: Outputs) -> Reply {
    let (mut cached, mut scores, mut tokens) = (0, vec![], vec![]);
    loop {
        match outputs.next().await {
            Output::Prefilled { cached_tokens, scores: all } => (cached, scores) = (cached_tokens, all),
            Output::Token(drawn) => tokens.push(drawn),
            Output::Ended(ending) => return Reply { cached, scores, tokens, ending },
        }
    }
}

async fn run(engine: &Engine, job: &Job) -> Reply {
    read(engine.submit(job.clone()).unwrap()).await
}
