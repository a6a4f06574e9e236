//! Stand-ins for engines, and a gateway in front of them, all on one model.

use std::path::Path;
use std::process::Command;

use roundhouse_testkit::{ENDS, Model, Server, merged};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::engines::{Engine, Kind};

/// What the model of a [`Fleet`] says after a line feed, a byte a token. Each token follows from the one before,
/// so one that is lost or repeated shows.
pub const SAYING: &str = "bcd🚂 efgh";
/// With the end token.
pub const SAYING_TOKENS: u64 = SAYING.len() as u64 + 1;
pub const NATIVE: &str =
    "backends.local = { driver = 'native', model = 'tiny', device = 'cpu', threads = 1 }";

pub struct Fleet {
    pub model: Model,
    pub folder: TempDir,
}

impl Fleet {
    pub fn new() -> Self {
        Self::of(Model::saying(&Vec::from_iter(
            format!("\n{SAYING}").bytes().map(u32::from).chain([ENDS[0]]),
        )))
    }

    pub fn of(model: Model) -> Self {
        let folder = tempfile::tempdir().unwrap();
        model.write(folder.path());
        Self { model, folder }
    }

    pub fn engine(&self, kind: Kind) -> Engine {
        Engine::start(kind, self.folder.path())
    }

    pub fn serve(&self, lines: &[&str]) -> Server {
        Server::with_config(&self.model, &lines.join("\n"))
    }

    /// One engine of each kind. Its driver's name is that of its backend, and of a model with a tokenizer, which
    /// has `entry` too; `bare-` before it is a model with none. "m" is on the native engine.
    pub fn of_every_kind(&self, settings: &str, entry: &str) -> (Server, Vec<(Kind, Engine)>) {
        let engines = Vec::from(Kind::ALL.map(|kind| (kind, self.engine(kind))));
        let lines = engines.iter().map(|(kind, engine)| {
            let (name, level) = (kind.driver(), if *kind == Kind::OpenAi { ", level = 'text'" } else { "" });
            format!(
                "{}\nmodels.{name} = {{ backends = ['{name}'], tokenizer = 'tiny'{level}, {entry} }}\nmodels.bare-{name}.backends = ['{name}']",
                backend(name, *kind, engine, settings)
            )
        });
        (self.serve(&[NATIVE, "models.m.backends = ['local']", &Vec::from_iter(lines).join("\n")]), engines)
    }
}

pub fn backend(name: &str, kind: Kind, engine: &Engine, settings: &str) -> String {
    // Dynamo lists its adapter as one more model.
    let model = if kind == Kind::Dynamo { format!("model = '{}', ", Engine::MODEL) } else { String::new() };
    format!("backends.{name} = {{ driver = '{}', url = '{}', {model}{settings} }}", kind.driver(), engine.url)
}

/// A streamed request to `model`, with room for all of the saying.
pub fn streamed(model: &str, fields: Value) -> Value {
    merged(
        json!({"model": model, "max_tokens": 30, "stream": true, "stream_options": {"include_usage": true}}),
        fields,
    )
}

/// Compiles a C file, given from the repository's root, into a shared library.
pub fn compile(source: &str, flags: &[&str], library: &Path) {
    let mut cc = Command::new("cc");
    cc.current_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join(".."));
    let output = cc
        .args(["-shared", "-fPIC", "-Wall", "-Werror", source])
        .args(flags)
        .arg("-o")
        .arg(library)
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}
