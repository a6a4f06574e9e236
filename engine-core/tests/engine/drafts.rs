//! Guesses from a small model, and from earlier replies.

use std::num::NonZeroUsize;

use roundhouse_engine::{Companions, Engine, Job, Options, Sampler};
use roundhouse_testkit::tiny::Tiny;
use roundhouse_testkit::{Model, reference};

use crate::families::assert_independent;
use crate::{assert_fails, job, run, start};

fn with_draft(model: &Tiny, draft: Model, options: Options) -> anyhow::Result<Engine> {
    let folder = tempfile::tempdir()?;
    let [path, draft_path] = ["model", "draft"].map(|name| folder.path().join(name));
    Model { weights: model.clone(), sentencepiece: false }.write(&path);
    draft.write(&draft_path);
    let options = Options { untimed_drafts: true, ..options };
    Engine::load_with(&path, options, Companions { draft: Some(&draft_path), ..Companions::default() })
}

/// The same model with its weights a little off, so that it is often right and often wrong.
fn similar(model: &Tiny, error: f32) -> Model {
    let mut weights = model.clone();
    let mut rng = fastrand::Rng::with_seed(1);
    weights
        .tensors
        .values_mut()
        .flat_map(|(_, values)| values)
        .for_each(|x| *x *= 1.0 + error * (rng.f32() - 0.5));
    Model { weights, sentencepiece: false }
}

fn plain(model: &Tiny) -> Engine {
    start(model, Options { speculate: Some(0), ..Options::default() }).unwrap()
}

fn jobs() -> Vec<Job> {
    let sampler = |i: u64| Sampler { temperature: [0.0, 0.3, 1.0][i as usize % 3], ..Sampler::GREEDY };
    // Some share their start.
    let of = |i| Job { seed: i, sampler: sampler(i), ..job(i % 2, 30 + 17 * i as usize, 70) };
    (0..6).map(of).collect()
}

#[tokio::test]
async fn a_draft_model_changes_no_bit_whatever_its_caches_batched_chunked_or_preempted() {
    for name in ["qwen3", "mistral", "gemma4_small", "qwen3_5_text"] {
        let model = reference::model(name);
        let options = Options {
            step_tokens: NonZeroUsize::new(23),
            kv_cache_tokens: NonZeroUsize::new(320),
            ..Options::default()
        };
        let drafting = with_draft(&model, similar(&model, 0.03), options).unwrap();
        assert_independent(&drafting, &plain(&model), &jobs()).await;
        assert_independent(&plain(&model), &drafting, &jobs()).await;
        let load = drafting.current_load().unwrap();
        assert!(
            load.confirmed > 20 && load.drafted > load.confirmed + 20 && load.preemptions > 0,
            "{name}: {load:?}"
        );
    }
}

/// If the draft model's own caches held anything wrong, some of its guesses would be.
#[tokio::test]
async fn a_model_that_drafts_for_itself_is_never_wrong() {
    for name in ["qwen3", "mistral", "gemma4_small", "qwen3_5_text"] {
        let model = reference::model(name);
        let options = Options { kv_cache_tokens: NonZeroUsize::new(320), ..Options::default() };
        let engine = with_draft(&model, similar(&model, 0.0), options).unwrap();
        // So hot that an n-gram seldom comes again, and misleads.
        let hot = |job| Job { sampler: Sampler { temperature: 1.5, ..Sampler::GREEDY }, ..job };
        assert_independent(&engine, &plain(&model), &Vec::from_iter(jobs().into_iter().map(hot))).await;
        for job in jobs() {
            run(&engine, &hot(job)).await;
        }
        let load = engine.current_load().unwrap();
        assert!(load.confirmed > 200 && load.drafted <= load.confirmed + 8, "{name}: {load:?}");
    }
}

#[tokio::test]
async fn a_draft_model_that_misses_is_soon_left_out() {
    let model = reference::model("qwen3");
    let unrelated = Model { weights: reference::model("llama3"), sentencepiece: false };
    let engine = with_draft(&model, unrelated, Options::default()).unwrap();
    let job = Job { sampler: Sampler { temperature: 1.0, ..Sampler::GREEDY }, ..job(1, 20, 600) };
    assert_eq!(run(&engine, &job).await, run(&plain(&model), &job).await);
    let load = engine.current_load().unwrap();
    assert!((1..200).contains(&(load.drafted - load.confirmed)), "{load:?}");
}

#[test]
fn a_draft_with_another_vocabulary_is_refused() {
    let model = Tiny::new();
    let other = Model { weights: model.clone(), sentencepiece: true };
    assert_fails(with_draft(&model, other, Options::default()), "it has another vocabulary than the model");
    let off = Options { speculate: Some(0), ..Options::default() };
    assert_fails(with_draft(&model, similar(&model, 0.0), off), "`speculate` is 0");
}

#[tokio::test]
async fn an_earlier_reply_is_guessed_from_only_under_its_own_salt() {
    let engine = crate::engine();
    let job = Job { sampler: Sampler { temperature: 5.0, ..Sampler::GREEDY }, ..job(1, 20, 100) };
    let mut replies = Vec::new();
    let mut confirmed = Vec::new();
    for salt in ["one", "another", "one"] {
        replies.push(run(&engine, &Job { cache_salt: salt.into(), ..job.clone() }).await.tokens);
        confirmed.push(engine.current_load().unwrap().confirmed);
    }
    assert!(confirmed[1] == 0 && confirmed[2] > 75, "{confirmed:?}");
    assert_eq!(replies[2], replies[0]);
}
