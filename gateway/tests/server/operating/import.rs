//! `roundhouse import litellm`.

use roundhouse_testkit::*;
use serde_json::{Value, json};

use super::examples::faults;

const COMPANY: &str = r#"
shared: &azure
  api_key: os.environ/AZURE_KEY
  api_version: 2024-10-21
model_list:
  - model_name: chat
    litellm_params: { <<: *azure, model: azure/eu, api_base: "https://openai-eu.openai.azure.com/openai/", rpm: 300 }
    model_info: { input_cost_per_token: 2.5e-06, output_cost_per_token: 0.00001, base_model: azure/gpt-4o }
  - model_name: chat
    litellm_params: { model: gpt-4o, rpm: 100, timeout: 30.5, seed: 1 }
  - model_name: local
    litellm_params: { model: hosted_vllm/org/small, api_base: os.environ/VLLM_URL, temperature: 0.2, max_parallel_requests: 8 }
  - model_name: claude
    litellm_params: { model: bedrock/anthropic.claude-v2, aws_secret_access_key: canary }
  - model_name: "*"
    litellm_params: { model: openai/* }
router_settings:
  routing_strategy: least-busy
  num_retries: 2
  model_group_alias: { gpt-4: chat, old: { model: claude, hidden: true } }
  redis_host: cache
  redis_password: os.environ/REDIS_PASSWORD
litellm_settings:
  fallbacks: [{ chat: [local, claude] }]
  max_budget: 100
  budget_duration: 30d
  callbacks: [langfuse]
general_settings:
  master_key: os.environ/MASTER_KEY
  alerting: [slack]
environment_variables:
  LANGFUSE_SECRET_KEY: canary
"#;

/// The config and the remarks, or the error.
fn import(yaml: impl AsRef<[u8]>) -> Result<(String, String), String> {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("config.yaml"), yaml).unwrap();
    let output = roundhouse(&folder).args(["import", "litellm", "config.yaml"]).output().unwrap();
    let [config, remarks] = [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
    assert!(output.status.code().is_some_and(|code| code <= 1), "{remarks}");
    if output.status.success() { Ok((config, remarks)) } else { Err(remarks) }
}

#[test]
fn a_config_is_carried_over_and_each_setting_that_is_not_is_named() {
    let (text, remarks) = import(COMPANY).unwrap();
    assert_eq!(faults(&tempfile::tempdir().unwrap(), &text), "", "{text}");
    let config = json!(text.parse::<toml::Table>().unwrap());
    let price = json!({"input": 2.5, "output": 10.0});
    let expected = json!({
        "listen": "127.0.0.1:4000", "admin_key": "${MASTER_KEY}", "limits": "redis://:${REDIS_PASSWORD}@cache:6379",
        "alerts": {"webhook": "${SLACK_WEBHOOK_URL}"},
        "backends": {
            "chat-1": {
                "driver": "openai", "url": "https://openai-eu.openai.azure.com", "api_prefix": "/openai/v1", "model": "eu",
                "headers": {"api-key": "${AZURE_KEY}"}, "price": price,
            },
            "chat-2": {
                "driver": "openai", "url": "https://api.openai.com", "model": "gpt-4o", "api_key": "${OPENAI_API_KEY}",
                "timeout_seconds": 31,
            },
            "local": {"driver": "vllm", "url": "${VLLM_URL}", "model": "org/small", "max_concurrent": 8},
        },
        "models": {
            "chat": {
                "backends": ["chat-1", "chat-2"], "weights": {"chat-1": 300, "chat-2": 100}, "continuations": 0,
                "price": price, "aliases": ["gpt-4"], "fallbacks": ["local"], "balance": "least-load", "retries": 3,
            },
            "local": {"backends": ["local"], "defaults": {"temperature": 0.2}, "retries": 2},
        },
        "tenants": {"default": {"per_model": {"chat": {"requests_per_minute": 400}}}},
    });
    assert_eq!(config, expected);
    let not_carried = remarks.split("To check:").next().unwrap();
    for setting in [
        "model_list[0].model_info.base_model",
        "model_list[1].litellm_params.seed",
        "model_list[3] (claude): there is no driver for the provider bedrock",
        "model_list[4] (*)",
        "router_settings.model_group_alias.old",
        "litellm_settings.fallbacks[0].chat: chat and claude",
        "litellm_settings.max_budget: a budget of money needs a `price`",
        "litellm_settings.callbacks",
        "set LANGFUSE_SECRET_KEY",
    ] {
        assert!(not_carried.contains(setting) && text.contains(setting), "{setting}:\n{remarks}");
    }
    assert!(!text.contains("canary") && !remarks.contains("canary"));
    assert_eq!(import(format!("\u{feff}{}", COMPANY.replace('\n', "\r\n"))).unwrap().0, text);
}

#[test]
fn an_imported_config_serves_by_alias_and_falls_back() {
    let answer = json!({"choices": [{"delta": {"content": "ok"}, "finish_reason": "stop"}]});
    let down = Fake::llama_server(Script::Status(503, "{}".into()));
    let up = Fake::llama_server(Script::Status(200, format!("data: {answer}\n\ndata: [DONE]\n\n")));
    let entry = |name, fake: &Fake| {
        let params = json!({"model": format!("openai/{name}"), "api_base": format!("{}/v1", fake.url)});
        json!({"model_name": name, "litellm_params": params, "model_info": {"input_cost_per_token": 1, "output_cost_per_token": 1}})
    };
    let yaml = json!({
        "model_list": [entry("first", &down), entry("second", &up)],
        "router_settings": {"default_fallbacks": ["second"], "model_group_alias": {"m": "first"}},
        "litellm_settings": {"max_budget": 5000, "budget_duration": "1d"},
    });
    let (config, _) = import(yaml.to_string()).unwrap();
    assert!(config.contains("cost_per_day = 5000.0"), "{config}");
    let server = Server::with_config(&Model::random(), &config);
    assert_eq!(server.chat(json!({})).ok().backend(), "second");
    assert_eq!(up.last_job()["model"], "second");
}

#[test]
fn a_file_that_cannot_be_imported_says_why() {
    let laughs =
        String::from_iter((1..40).map(|level| format!("l{level}: &l{level} [*l{0}, *l{0}]\n", level - 1)));
    for (yaml, cause) in [
        ("", "not a LiteLLM config"),
        ("model_list: [\n  api_key: 'canary", "not valid YAML"),
        ("router_settings: {}", "no `model_list`"),
        (
            "model_list: [{model_name: a, litellm_params: {model: vertex_ai/x}}]",
            "no driver for the provider vertex_ai",
        ),
        ("include: [other.yaml]", "cannot read other.yaml"),
        (&format!("l0: &l0 [a]\n{laughs}"), "not valid YAML"),
        (&"[".repeat(100_000), "not valid YAML"),
    ] {
        let error = import(yaml).unwrap_err();
        assert!(error.contains(cause) && !error.contains("canary"), "{error}");
    }
}

#[test]
fn whatever_values_a_file_has_the_result_is_a_valid_config_or_an_error() {
    fn mutate(value: &mut Value, rng: &mut fastrand::Rng) {
        let odd = [
            json!(null),
            json!(-1),
            json!(1e30),
            json!(0.5),
            json!(""),
            json!("a\"\n]\u{7f}"),
            json!([1]),
            json!({"chat": "chat"}),
        ];
        match value {
            _ if rng.u8(..25) == 0 => *value = rng.choice(odd).unwrap(),
            Value::Array(items) => items.iter_mut().for_each(|item| mutate(item, rng)),
            Value::Object(fields) => fields.values_mut().for_each(|field| mutate(field, rng)),
            _ => {}
        }
    }
    let mut valid = 0;
    for seed in 0..60 {
        let mut yaml: Value = serde_saphyr::from_str(COMPANY).unwrap();
        mutate(&mut yaml, &mut fastrand::Rng::with_seed(seed));
        // A key's own form is the config's to judge.
        if let (Ok((config, _)), true) =
            (import(yaml.to_string()), yaml["general_settings"]["master_key"] == "os.environ/MASTER_KEY")
        {
            assert_eq!(faults(&tempfile::tempdir().unwrap(), &config), "", "seed {seed}:\n{config}");
            valid += 1;
        }
    }
    assert!(valid > 30, "{valid}");
}
