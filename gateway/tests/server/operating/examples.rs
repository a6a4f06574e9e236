//! The configs that the docs and `deploy` show, and the schema and completions that the binary prints.

use std::path::Path;

use roundhouse_testkit::*;
use serde_json::{Value, json};
use tempfile::TempDir;

/// What a piece of a config may take for granted.
const REST: &str = "backends = { old = { driver = 'vllm', url = 'http://127.0.0.1:1' }, new = { driver = 'vllm', url = 'http://127.0.0.1:1' } }
    models.chat = { backends = ['old'], price = { input = 1, output = 1 } }
    tenants.search = {}";

fn schema() -> Value {
    serde_json::from_slice(&roundhouse(&tempfile::tempdir().unwrap()).arg("schema").output().unwrap().stdout)
        .unwrap()
}

/// What is wrong with a config. Nothing is contacted.
pub(super) fn faults(folder: &TempDir, config: &str) -> String {
    std::fs::write(folder.path().join("roundhouse.toml"), config).unwrap();
    let mut command = roundhouse(folder);
    for (place, piece) in config.split("${").skip(1).enumerate() {
        let name = piece.split('}').next().unwrap();
        let host =
            if name.ends_with("_URL") || name.ends_with("_BASE") { "https://host.example/" } else { "" };
        command.env(name, format!("{host}a-long-enough-secret-{place}"));
    }
    let output = command.args(["check", "--config", "roundhouse.toml", "--offline"]).output().unwrap();
    String::from_utf8(output.stderr).unwrap()
}

#[test]
fn every_example_is_a_valid_config_and_fits_the_schema() {
    let (root, folder) = (Path::new(env!("CARGO_MANIFEST_DIR")).join(".."), tempfile::tempdir().unwrap());
    let pages = std::fs::read_dir(root.join("docs")).unwrap().map(|page| page.unwrap().path());
    let pages = pages
        .filter(|page| page.extension().is_some_and(|kind| kind == "md"))
        .chain([root.join("README.md")]);
    let (validator, mut checked) = (jsonschema::validator_for(&schema()).unwrap(), 0);
    for page in pages {
        for block in std::fs::read_to_string(&page).unwrap().split("```toml\n").skip(1) {
            let mut config: toml::Table = block.split("```").next().unwrap().parse().unwrap();
            for (kind, entries) in REST.parse::<toml::Table>().unwrap() {
                let own = config.entry(kind).or_insert(toml::Table::new().into()).as_table_mut().unwrap();
                for (name, entry) in entries.as_table().unwrap() {
                    own.entry(name).or_insert(entry.clone());
                }
            }
            assert_eq!(faults(&folder, &config.to_string()), "", "{}:\n{config}", page.display());
            validator.validate(&json!(config)).unwrap_or_else(|error| panic!("{}: {error}", page.display()));
            checked += 1;
        }
    }
    assert!(checked > 10 && !validator.is_valid(&json!({"backends": {}, "models": {"a": {"backend": []}}})));
}

#[test]
fn the_deployments_configs_are_valid_as_they_stand() {
    let (_, in_manifest) =
        include_str!("../../../../deploy/kubernetes.yaml").split_once("roundhouse.toml: |\n").unwrap();
    let in_manifest = in_manifest.split("\n---").next().unwrap();
    for config in [include_str!("../../../../deploy/roundhouse.toml"), in_manifest] {
        assert_eq!(faults(&tempfile::tempdir().unwrap(), config), "", "{config}");
    }
}

#[test]
fn the_schema_has_exactly_the_keys_that_are_read() {
    let (schema, folder) = (schema(), tempfile::tempdir().unwrap());
    let [backend, model, tenant] =
        ["backends", "models", "tenants"].map(|kind| format!("/properties/{kind}/additionalProperties"));
    let within = |parent: &str, key: &str| format!("{parent}/properties/{key}");
    for (pointer, start) in [
        (String::new(), ""),
        (within("", "tls"), "tls."),
        (within("", "traces"), "traces."),
        (within("", "tgi"), "tgi."),
        (within("", "oidc"), "oidc."),
        (within("", "alerts"), "alerts."),
        (format!("{backend}/anyOf/0"), "[backends.a]\ndriver = 'native'\n"),
        (format!("{backend}/anyOf/1"), "[backends.a]\ndriver = 'vllm'\n"),
        (format!("{backend}/anyOf/2"), "[backends.a]\ndriver = 'plugin'\n"),
        (within(&model, "shadow"), "models.a.shadow."),
        (within(&model, "canary"), "models.a.canary."),
        (within(&model, "price"), "models.a.price."),
        (within(&model, "defaults/anyOf/1"), "models.a.defaults."),
        (within(&tenant, "capture"), "tenants.a.capture."),
        (within(&tenant, "per_key"), "tenants.a.per_key."),
        (model, "models.a."),
        (tenant, "tenants.a."),
    ] {
        let said = faults(&folder, &format!("{start}zzzzzz = 1"));
        let listed = said.lines().find_map(|line| line.split_once("expected")).expect(&said).1;
        let mut read = Vec::from_iter(listed.split('`').skip(1).step_by(2));
        let described = schema.pointer(&pointer).unwrap()["properties"].as_object().unwrap();
        // A backend's driver reads all its keys but these.
        let is_the_drivers =
            |key: &&str| !start.starts_with("[backends") || !["driver", "price"].contains(key);
        let mut described = Vec::from_iter(described.keys().map(String::as_str).filter(is_the_drivers));
        read.sort_unstable();
        described.sort_unstable();
        assert_eq!(read, described, "{pointer}");
    }
}

#[test]
fn completions_know_the_commands_and_their_flags() {
    for shell in ["bash", "zsh", "fish"] {
        let output = roundhouse(&tempfile::tempdir().unwrap()).args(["completions", shell]).output().unwrap();
        assert!(String::from_utf8(output.stdout).unwrap().contains("kv-cache-tokens"), "{shell}");
    }
}
