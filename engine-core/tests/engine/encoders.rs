//! Tiny encoders, against what `encoders.py` had transformers and sentence-transformers compute.

use std::collections::BTreeMap;

use roundhouse_engine::{Encoder, EncoderInput, Options, Placement, SubmitError};
use roundhouse_testkit::reference;
use roundhouse_testkit::tiny::Tiny;
use serde::Deserialize;
use serde_json::{Value, json};

#[derive(Deserialize)]
struct Case {
    config: Value,
    shapes: BTreeMap<String, Vec<usize>>,
    expected: Vec<f32>,
}

fn cases() -> Vec<(Tiny, Vec<f32>)> {
    let tensor = |(name, shape): (String, Vec<usize>)| {
        let modern = name.replace(".gamma", ".weight").replace(".beta", ".bias");
        let start: usize = (1..).zip(modern.bytes()).map(|(place, byte)| place * usize::from(byte)).sum();
        let centre = f32::from(modern.to_lowercase().ends_with("norm.weight"));
        let value = |i: usize| centre + (((start + i).pow(2) % 8191 % 129) as f32 - 64.0) / 128.0;
        let values = (0..shape.iter().product()).map(value).collect();
        (name, (shape, values))
    };
    let case = |line| {
        let Case { config, shapes, expected } = serde_json::from_str(line).unwrap();
        (Tiny { config, tensors: shapes.into_iter().map(tensor).collect(), ..Tiny::new() }, expected)
    };
    include_str!("encoders.jsonl").lines().map(case).collect()
}

fn load(model: &Tiny, files: &[(&str, Value)], options: Options) -> anyhow::Result<Encoder> {
    let folder = tempfile::tempdir()?;
    Tiny { dtype: safetensors::Dtype::F32, ..model.clone() }.write(folder.path());
    std::fs::create_dir(folder.path().join("1_Pooling"))?;
    files.iter().try_for_each(|(name, json)| std::fs::write(folder.path().join(name), json.to_string()))?;
    assert!(Encoder::is_at(folder.path()));
    Encoder::load(folder.path(), options)
}

fn modules(kinds: &[&str], pooling: Value) -> [(&'static str, Value); 2] {
    let module = |kind: &&str| json!({"type": format!("sentence_transformers.models.{kind}"), "path": format!("1_{kind}")});
    [("modules.json", kinds.iter().map(module).collect()), ("1_Pooling/config.json", pooling)]
}

fn text() -> EncoderInput {
    EncoderInput { ids: [5, 9, 1, 200].into_iter().chain(30..45).collect(), second_part: 7, prompt_len: 3 }
}

fn assert_close(got: &[f32], expected: &[f32]) {
    let is_close = got.len() == expected.len() && got.iter().zip(expected).all(|(a, b)| (a - b).abs() < 2e-5);
    assert!(is_close, "{got:?} is not {expected:?}");
}

#[tokio::test]
async fn each_family_matches_transformers_with_the_same_bits_in_any_batch() {
    let modes =
        json!({"pooling_mode": ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]});
    let files = modules(&["Transformer", "Pooling", "Normalize"], modes);
    for (model, expected) in cases() {
        let encoder =
            load(&model, if expected.len() > 1 { &files } else { &[] }, Options::default()).unwrap();
        assert_eq!(encoder.limits().scores, expected.len() == 1);
        let alone = encoder.encode(vec![text()]).await.unwrap();
        assert_close(&alone[0], &expected);
        let other = |len: usize| EncoderInput { ids: vec![7; len], second_part: 1, prompt_len: 0 };
        let many = (1..=encoder.limits().context).flat_map(|len| [other(len), text()]);
        let vectors = encoder.encode(many.collect()).await.unwrap();
        assert!(vectors.chunks(2).all(|pair| pair[0] != alone[0] && pair[1] == alone[0]));
    }
}

#[tokio::test]
async fn the_prompt_is_left_out_of_the_pooling_and_the_vector_is_cut_where_the_files_say_so() {
    let first: Value = serde_json::from_str(include_str!("encoders.jsonl").lines().next().unwrap()).unwrap();
    let expected = Vec::<f32>::deserialize(&first["without_prompt"]).unwrap();
    let modes = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"];
    let pooling = json!({"pooling_mode": modes, "include_prompt": false});
    let mut files = modules(&["Transformer", "Pooling", "Normalize"], pooling).to_vec();
    files.push(("config_sentence_transformers.json", json!({"truncate_dim": 70})));
    let encoder = load(&cases().remove(0).0, &files, Options::default()).unwrap();
    assert_close(&encoder.encode(vec![text()]).await.unwrap()[0], &expected[..70]);
}

#[tokio::test]
async fn older_files_give_the_same_pooling_and_their_own_limit() {
    let (mut model, expected) = cases().remove(0);
    let aged = |name: String| name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta");
    model.tensors =
        model.tensors.into_iter().map(|(name, tensor)| (format!("bert.{}", aged(name)), tensor)).collect();
    let flags = json!({"pooling_mode_mean_tokens": true, "pooling_mode_max_tokens": false, "pooling_mode_cls_token": true});
    let mut files = modules(&["Transformer", "Pooling"], flags).to_vec();
    files.push(("sentence_bert_config.json", json!({"max_seq_length": 19})));
    let encoder = load(&model, &files, Options::default()).unwrap();
    let pooled = encoder.encode(vec![text()]).await.unwrap().remove(0);
    let scale = expected[0] / pooled[0];
    assert!(scale < 0.5, "it was normalised");
    assert_close(
        &Vec::from_iter(pooled.iter().map(|x| x * scale)),
        &[&expected[..12], &expected[24..36]].concat(),
    );
    let bare = load(&model, &[], Options::default()).unwrap();
    assert_eq!(bare.encode(vec![text()]).await.unwrap(), [&pooled[12..]]);

    for (ids, refusal) in [
        (vec![], SubmitError::EmptyPrompt),
        (vec![270], SubmitError::UnknownToken(270)),
        (vec![1; 20], SubmitError::TooLong),
    ] {
        assert_eq!(
            encoder.encode(vec![text(), EncoderInput { ids, second_part: 0, prompt_len: 0 }]).await,
            Err(refusal)
        );
    }
}

#[test]
fn what_would_give_other_numbers_is_refused_by_name() {
    let refusal =
        |model: &Tiny, files: &[_], options| format!("{:#}", load(model, files, options).err().unwrap());
    let (model, usual) = (cases().remove(1).0, Options::default());
    for (field, value, cause) in [
        ("hidden_act", json!("relu"), "`hidden_act`"),
        ("position_embedding_type", json!("relative_key"), "`position_embedding_type`"),
        ("is_decoder", json!(true), "`is_decoder`"),
        ("id2label", json!({"0": "no", "1": "yes"}), "2 labels"),
        ("num_attention_heads", json!(5), "5 heads"),
        ("num_hidden_layers", json!(1), "layer.1."),
        ("max_position_embeddings", json!(0), "`max_position_embeddings`"),
    ] {
        let mut model = model.clone();
        model.config[field] = value;
        assert!(refusal(&model, &[], usual).contains(cause), "{field}");
    }
    assert!(refusal(&model, &modules(&["Pooling", "Dense"], json!({})), usual).contains("models.Dense"));
    assert!(
        refusal(&model, &modules(&["Pooling"], json!({"pooling_mode": "median"})), usual).contains("median")
    );
    assert!(
        refusal(&model, &[], Options { device: Some("cuda".parse::<Placement>().unwrap()), ..usual })
            .contains("only on the CPU")
    );
}

/// Times the output head, a text's last state gives the logits that transformers computed for its next token.
#[tokio::test]
async fn a_decoder_embeds_a_text_as_its_last_state_however_the_texts_are_cut_into_steps() {
    let files = modules(&["Transformer", "Pooling"], json!({"pooling_mode_lasttoken": true}));
    let prompt = reference::prompt();
    for (name, class, head) in
        [("qwen3", "Qwen3ForCausalLM", "model.embed_tokens"), ("mistral", "MistralModel", "lm_head")]
    {
        let mut model = reference::model(name);
        let head = model.tensors[&format!("{head}.weight")].1.clone();
        model.config["architectures"] = json!([class]);
        let bare = |(name, tensor): (String, _)| Some((name.strip_prefix("model.")?.to_owned(), tensor));
        model.tensors = model.tensors.into_iter().filter_map(bare).collect();
        let encoder =
            load(&model, &files, Options { step_tokens: 50.try_into().ok(), ..Options::default() }).unwrap();

        let start =
            |len: usize| EncoderInput { ids: prompt[..len].to_vec(), second_part: len, prompt_len: 0 };
        let states = encoder.encode((1..prompt.len()).map(start).collect()).await.unwrap();
        assert_eq!(encoder.encode(vec![start(3)]).await.unwrap()[0], states[2]);
        let logprob = |(state, next): (&Vec<f32>, &u32)| {
            let logits = Vec::from_iter(
                head.chunks(state.len()).map(|row| row.iter().zip(state).map(|(a, b)| a * b).sum::<f32>()),
            );
            f64::from(logits[*next as usize] - logits.iter().map(|logit| logit.exp()).sum::<f32>().ln())
        };
        crate::families::assert_agrees(&Vec::from_iter(states.iter().zip(&prompt[1..]).map(logprob)), name);

        model.config["is_causal"] = json!(false);
        crate::assert_fails(load(&model, &files, Options::default()), "is_causal");
    }
}

#[test]
fn a_decoder_whose_modules_do_not_pool_is_no_encoder() {
    let folder = tempfile::tempdir().unwrap();
    reference::model("qwen3").write(folder.path());
    let [(name, list), _] = modules(&["Transformer", "LogitScore"], Value::Null);
    std::fs::write(folder.path().join(name), list.to_string()).unwrap();
    assert!(!Encoder::is_at(folder.path()));
}
