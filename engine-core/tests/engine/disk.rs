//! The prefix cache on disk.

use std::fs;
use std::num::NonZeroUsize;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use roundhouse_engine::{Companions, Engine, Job, KvCacheType, Options, Quantize};
use roundhouse_testkit::{eventually, reference};
use tempfile::TempDir;

use crate::{Tiny, assert_fails, job, run, start};

/// A model's files, and a cache beside them.
struct Site {
    folder: TempDir,
    adapters: Vec<(String, PathBuf)>,
}

impl Site {
    fn of(model: &Tiny) -> Self {
        let folder = tempfile::tempdir().unwrap();
        model.write(folder.path());
        Self { folder, adapters: Vec::new() }
    }

    fn start(&self, options: Options) -> anyhow::Result<Engine> {
        let cache = self.folder.path().join("cache");
        let companions =
            Companions { kv_cache_dir: Some(&cache), adapters: &self.adapters, ..Companions::default() };
        Engine::load_with(
            self.folder.path(),
            Options { threads: NonZeroUsize::new(1), ..options },
            companions,
        )
    }

    /// The tokens of a job that a new engine finds cached.
    async fn cached(&self, options: Options, job: &Job) -> usize {
        run(&self.start(options).unwrap(), job).await.cached
    }

    fn files(&self) -> Vec<(PathBuf, fs::Metadata)> {
        let files = fs::read_dir(self.folder.path().join("cache/roundhouse-kv")).unwrap();
        files.flatten().filter_map(|file| Some((file.path(), file.metadata().ok()?))).collect()
    }

    /// The files of blocks and states, from the head of a sequence to its tail.
    fn entries(&self) -> Vec<PathBuf> {
        let mut files = self.files();
        files.retain(|(path, metadata)| metadata.len() > 100 && !path.ends_with("partial"));
        files.sort_by_key(|(_, metadata)| metadata.modified().unwrap());
        files.into_iter().rev().map(|(path, _)| path).collect()
    }
}

#[tokio::test]
async fn after_a_restart_a_prompt_and_its_next_turn_resume_with_the_same_bits() {
    let eight_bit = Options { kv_cache_type: Some(KvCacheType::Q8), ..Options::default() };
    let names = ["qwen3", "glm", "mistral", "gemma4_small", "qwen3_5_text", "granite_hybrid", "lfm2"];
    for (name, options) in
        names.map(|name| (name, Options::default())).into_iter().chain([("qwen3", eight_bit)])
    {
        let model = reference::model(name);
        let site = Site::of(&model);
        let first = job(1, 190, 40);
        let cold = run(&site.start(options).unwrap(), &first).await;
        let again = run(&site.start(options).unwrap(), &first).await;
        assert_eq!((cold.cached, again.cached, &again.tokens), (0, 176, &cold.tokens), "{name}");

        let next = Job { prompt: [first.prompt, cold.ids(), job(2, 20, 0).prompt].concat(), ..job(1, 0, 4) };
        let resumed = run(&site.start(options).unwrap(), &next).await;
        let expected = run(&start(&model, options).unwrap(), &next).await;
        assert_eq!((resumed.cached, resumed.tokens), (224, expected.tokens), "{name}");
    }
}

#[tokio::test]
async fn what_has_been_evicted_comes_back() {
    // The hybrid has a state beside its six blocks.
    for (name, entries) in [("qwen3", 6), ("qwen3_5_text", 7)] {
        let site = Site::of(&reference::model(name));
        let one = NonZeroUsize::new(1);
        let options =
            Options { kv_cache_tokens: NonZeroUsize::new(112), max_running: one, ..Options::default() };
        let engine = site.start(options).unwrap();
        let first = run(&engine, &job(1, 108, 2)).await;
        eventually("the prompt is saved", || site.entries().len() == entries);
        for seed in 2..7 {
            run(&engine, &job(seed, 108, 2)).await;
        }
        let again = run(&engine, &job(1, 108, 2)).await;
        assert_eq!((again.cached, again.tokens), (96, first.tokens), "{name}");
    }
}

#[tokio::test]
async fn entries_are_kept_apart_by_tenant_settings_adapter_and_weights() {
    let mut model = reference::model("qwen2");
    let mut site = Site::of(&model);
    for name in ["every_matrix", "patterned"] {
        let path = site.folder.path().join(name);
        reference::write_adapter(&reference::saved(name), &path);
        site.adapters.push((name.to_owned(), path));
    }
    let usual = Options::default();
    let plain = job(1, 40, 1);
    let adapted = |adapter| Job { adapter: Some(adapter), ..plain.clone() };
    assert_eq!(site.cached(usual, &plain).await, 0);
    assert_eq!(site.cached(Options { step_tokens: NonZeroUsize::new(7), ..usual }, &plain).await, 32);
    assert_eq!(site.cached(usual, &Job { cache_salt: "another".into(), ..plain.clone() }).await, 0);
    assert_eq!(site.cached(Options { quantize: Some(Quantize::Q8_0), ..usual }, &plain).await, 0);

    assert_eq!(site.cached(usual, &adapted(0)).await, 0);
    site.adapters.reverse();
    assert_eq!([site.cached(usual, &adapted(0)).await, site.cached(usual, &adapted(1)).await], [0, 32]);

    model.write(site.folder.path());
    assert_eq!(site.cached(usual, &plain).await, 32, "a copy of the files is the same model");
    model.config["rope_theta"] = 5e5.into();
    model.write(site.folder.path());
    assert_eq!(site.cached(usual, &plain).await, 0);
    model.tensors.get_mut("model.layers.0.mlp.up_proj.weight").unwrap().1[5000] += 1.0;
    model.write(site.folder.path());
    assert_eq!(site.cached(usual, &plain).await, 0);
}

#[tokio::test]
async fn a_damaged_entry_is_a_miss_and_is_replaced() {
    let damages: [fn(&[PathBuf]); 3] = [
        |entries| fs::File::options().write(true).open(&entries[0]).unwrap().set_len(1000).unwrap(),
        |entries| fs::write(&entries[0], fs::read(&entries[1]).unwrap()).unwrap(),
        |entries| {
            for entry in entries {
                let mut bytes = fs::read(entry).unwrap();
                bytes[500] ^= 1;
                fs::write(entry, bytes).unwrap();
            }
        },
    ];
    // A hybrid cannot resume after three blocks, where it has no state.
    for (name, left) in [("qwen3", 48), ("qwen3_5_text", 0)] {
        for damage in damages {
            let site = Site::of(&reference::model(name));
            let job = job(1, 108, 2);
            let cold = run(&site.start(Options::default()).unwrap(), &job).await;
            damage(&site.entries()[3..]);
            for cached in [left, 96] {
                let again = run(&site.start(Options::default()).unwrap(), &job).await;
                assert_eq!((again.cached, &again.tokens), (cached, &cold.tokens), "{name}");
            }
        }
    }
}

#[tokio::test]
async fn the_folder_is_its_owners_alone_and_keeps_the_head_of_a_prompt_that_is_too_large() {
    let site = Site::of(&reference::model("qwen3"));
    let options = Options { kv_cache_dir_mib: NonZeroUsize::new(1), ..Options::default() };
    let job = job(1, 1000, 1);
    site.cached(options, &job).await;
    assert!(site.files().iter().map(|(_, metadata)| metadata.len()).sum::<u64>() <= 1 << 20);
    assert!(site.files().iter().all(|(_, metadata)| metadata.permissions().mode() & 0o777 == 0o600));
    let folder = fs::metadata(site.folder.path().join("cache/roundhouse-kv")).unwrap();
    assert_eq!(folder.permissions().mode() & 0o777, 0o700);
    assert!((640..900).contains(&site.cached(options, &job).await));
}

#[tokio::test]
async fn a_folder_that_cannot_be_made_is_an_error_and_one_that_fails_later_is_left_out() {
    let site = Site::of(&Tiny::new());
    let cache = site.folder.path().join("cache");
    fs::write(&cache, "").unwrap();
    assert_fails(site.start(Options::default()), "as the `kv_cache_dir`: Not a directory");
    let sized = Options { kv_cache_dir_mib: NonZeroUsize::new(1), ..Options::default() };
    assert_fails(start(&Tiny::new(), sized), "`kv_cache_dir_mib` needs a `kv_cache_dir`");

    fs::remove_file(&cache).unwrap();
    fs::create_dir_all(cache.join("roundhouse-kv/partial")).unwrap();
    let engine = site.start(Options::default()).unwrap();
    let job = job(1, 40, 2);
    assert_eq!([run(&engine, &job).await.cached, run(&engine, &job).await.cached], [0, 32]);
    drop(engine);
    assert_eq!(site.cached(Options::default(), &job).await, 0);
}
