//! The draft heads that models ship, against transformers.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use roundhouse_engine::{Companions, Engine, GrammarState, Guide, Job, Options, Sampler};
use roundhouse_testkit::{heads, reference};

use crate::families::{assert_independent, exact};
use crate::{Tiny, assert_fails, job, read, run, start};

/// A grammar that allows only one text.
#[derive(Clone)]
struct Dictation(Vec<u32>);

impl Guide for Dictation {
    fn allow(&mut self, mask: &mut [u32]) -> GrammarState {
        mask.fill(0);
        mask[self.0[0] as usize / 32] = 1 << (self.0[0] % 32);
        GrammarState::Open
    }

    fn advance(&mut self, _: u32) -> GrammarState {
        self.0.remove(0);
        if self.0.is_empty() { GrammarState::Complete } else { GrammarState::Open }
    }

    fn fork(&self) -> Box<dyn Guide> {
        Box::new(self.clone())
    }
}

fn load(model: &Path, companions: Companions, options: Options) -> anyhow::Result<Engine> {
    Engine::load_with(model, Options { untimed_drafts: true, image_tokens: Some(0), ..options }, companions)
}

/// `head` is for one that is a model of its own.
fn start_with(
    model: &Tiny,
    head: Option<&Tiny>,
    was_asked_for: bool,
    options: Options,
) -> anyhow::Result<Engine> {
    let [folder, head_folder] = [tempfile::tempdir()?, tempfile::tempdir()?];
    model.write(folder.path());
    head.inspect(|head| head.write(head_folder.path()));
    let head = head.map(|_| head_folder.path());
    let (draft, found_head) = if was_asked_for { (head, None) } else { (None, head) };
    load(folder.path(), Companions { draft, found_head, ..Companions::default() }, options)
}

fn with_head(name: &str, options: Options) -> Engine {
    let (model, head) = heads::model(name);
    start_with(&model, head.as_ref(), false, options).unwrap()
}

fn two_guesses() -> Options {
    Options { speculate: Some(2), step_tokens: NonZeroUsize::new(20), ..exact() }
}

/// Dictates the reference's text and checks that just the reference's guesses were right.
async fn assert_guesses_agree(engine: &Engine, name: &str) {
    let (prompt, reply) = heads::text(name);
    let job = Job { prompt, ..job(1, 0, reply.len()) };
    let before = engine.current_load().unwrap();
    let outputs = engine.submit_guided(job, Some(Box::new(Dictation(reply.clone())))).unwrap();
    assert_eq!(read(outputs).await.ids(), reply);
    let confirmed = engine.current_load().unwrap().confirmed - before.confirmed;
    assert_eq!(confirmed, heads::right_guesses().iter().sum::<u64>(), "{name}");
}

#[tokio::test]
async fn each_head_guesses_what_it_does_in_transformers() {
    for name in heads::MODELS {
        let engine = with_head(name, two_guesses());
        // The second sequence takes over the first one's lane and blocks.
        run(&engine, &Job { sampler: Sampler { temperature: 500.0, ..Sampler::GREEDY }, ..job(1, 70, 20) })
            .await;
        assert_guesses_agree(&engine, name).await;
    }
}

#[tokio::test]
async fn a_head_guesses_for_two_sequences_at_once() {
    for name in ["qwen3_5", "gemma4_small"] {
        let engine = with_head(name, two_guesses());
        let (prompt, reply) = heads::text(name);
        let both = ["one", "another"].map(|salt| {
            let job = Job { prompt: prompt.clone(), cache_salt: salt.into(), ..job(1, 0, reply.len()) };
            engine.submit_guided(job, Some(Box::new(Dictation(reply.clone())))).unwrap()
        });
        for outputs in both {
            read(outputs).await;
        }
        // Beside another sequence a row costs more, so some rounds are shorter than the reference's.
        let load = engine.current_load().unwrap();
        assert!(load.confirmed > heads::right_guesses().iter().sum::<u64>(), "{name}: {load:?}");
    }
}

#[tokio::test]
#[ignore = "needs SAVED_MODELS, the folder that heads.py and conversions.py fill"]
async fn each_head_that_the_gguf_converter_saved_agrees_too() {
    let saved = PathBuf::from(std::env::var_os("SAVED_MODELS").expect("SAVED_MODELS is not set"));
    let own = heads::MODELS.map(|name| (name, "assistant"));
    for (name, suffix) in own.into_iter().chain([("qwen3_5", "alone")]) {
        let draft = Some(saved.join(format!("head_{name}-{suffix}.gguf"))).filter(|file| file.exists());
        assert!(draft.is_some() || suffix != "alone");
        let companions = Companions { draft: draft.as_deref(), ..Companions::default() };
        let engine = load(&saved.join(format!("head_{name}.gguf")), companions, two_guesses());
        assert_guesses_agree(&engine.unwrap(), name).await;
    }
}

#[tokio::test]
async fn a_head_changes_no_bit_batched_chunked_cached_or_preempted() {
    // So hot that the random number decides, and many guesses are right.
    let sampler = |i: u64| Sampler { temperature: [150.0, 0.0, 500.0][i as usize % 3], ..Sampler::GREEDY };
    let jobs = Vec::from_iter((0..6).map(|i| Job {
        seed: i,
        sampler: sampler(i),
        ..job(i % 2, 30 + 17 * i as usize, 70)
    }));
    for name in ["qwen3_5", "qwen3_next", "gemma4_small"] {
        let options = Options {
            step_tokens: NonZeroUsize::new(23),
            kv_cache_tokens: NonZeroUsize::new(320),
            ..Options::default()
        };
        let drafting = with_head(name, options);
        let plain = with_head(name, Options { speculate: Some(0), ..Options::default() });
        assert_independent(&drafting, &plain, &jobs).await;
        let load = drafting.current_load().unwrap();
        assert!(
            load.confirmed > 20 && load.drafted > load.confirmed && load.preemptions > 0,
            "{name}: {load:?}"
        );
    }
}

#[tokio::test]
async fn a_head_goes_on_guessing_past_its_window() {
    let drafting = with_head("qwen3_5", Options::default());
    let job = Job { sampler: Sampler { temperature: 500.0, ..Sampler::GREEDY }, ..job(1, 2290, 200) };
    assert_eq!(run(&drafting, &job).await.tokens.len(), 200);
    assert!(drafting.current_load().unwrap().confirmed > 100);
}

#[tokio::test]
async fn a_head_that_misses_is_left_out_of_later_requests_too() {
    let engine = with_head("qwen3_5", Options::default());
    for seed in 0..60 {
        run(&engine, &Job { sampler: Sampler { temperature: 0.7, ..Sampler::GREEDY }, ..job(seed, 20, 20) })
            .await;
    }
    let load = engine.current_load().unwrap();
    assert!((1..220).contains(&(load.drafted - load.confirmed)), "{load:?}");
}

#[tokio::test]
async fn a_head_that_does_not_fit_is_an_error_only_if_it_was_asked_for() {
    let (model, head) = heads::model("gemma4_small");
    let head = head.unwrap();
    let mut wider = head.clone();
    wider.config["backbone_hidden_size"] = 128.into();
    let mut lacking = head.clone();
    lacking.tensors.remove("post_projection.weight");
    for (model, head, cause) in [
        (&model, &wider, "it is for a model whose width is 128, and not 64"),
        (&model, &lacking, "the weights lack `head.output.weight`"),
        (&reference::model("qwen3"), &head, "it is a head for gemma4_text, and the model is qwen3"),
    ] {
        assert_fails(start_with(model, Some(head), true, Options::default()), cause);
        let engine = start_with(model, Some(head), false, Options::default()).unwrap();
        assert_eq!(run(&engine, &job(1, 20, 4)).await.tokens.len(), 4);
    }
    assert_fails(start(&head, Options::default()), "is a draft head, and no model");
}
