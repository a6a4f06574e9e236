//! Writes a sample of a tenant's requests to a file in OpenAI's batch format, for `conformance diff` and `bench`.

use std::collections::HashMap;
use std::fs::{File, OpenOptions};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, PoisonError, RwLock, mpsc};

use anyhow::{Context, Result, ensure};
use roundhouse_protocols::{CHAT, COMPLETIONS, PostRoute, parse_json};
use serde_json::{Value, json};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// The bytes of the bodies that are not written yet. Beyond it, samples are left out.
const MAX_PENDING_BYTES: usize = 32 << 20;

/// Whether a request is an application's. A capture is replayed, so it must not take in its own replay.
#[derive(Clone, Copy, PartialEq)]
pub enum Traffic {
    Application,
    Test,
}

impl Traffic {
    pub fn of(user_agent: Option<&str>) -> Self {
        if user_agent.is_some_and(|agent| agent.starts_with("conformance/")) {
            Self::Test
        } else {
            Self::Application
        }
    }
}

/// Where one tenant's requests are captured, what share of them, and how large the file may grow.
pub struct CaptureSettings {
    pub file: PathBuf,
    pub share: f64,
    pub max_bytes: u64,
}

/// The captures of all tenants, and the thread that writes them.
pub struct Captures {
    tenants: RwLock<HashMap<String, Arc<Capture>>>,
    room: Arc<Semaphore>,
    writer: mpsc::Sender<(Sample, Value)>,
}

/// One tenant's capture file, and how much of its traffic is written there.
struct Capture {
    file: PathBuf,
    share: f64,
    max_bytes: u64,
    /// So that a full file or disk is logged once.
    is_failing: AtomicBool,
}

/// A request's body, kept until it is known whether a backend takes it.
pub struct Sample {
    capture: Arc<Capture>,
    body: Vec<u8>,
    _room: OwnedSemaphorePermit,
}

impl Captures {
    pub fn new() -> Self {
        let (writer, samples) = mpsc::channel::<(Sample, Value)>();
        std::thread::spawn(move || {
            for (Sample { capture, body, _room }, line) in samples {
                let failure = capture.append(line, &body).err();
                let was_failing = capture.is_failing.swap(failure.is_some(), Relaxed);
                if !was_failing && let Some(error) = failure {
                    tracing::warn!(
                        "requests are not being captured in {}: {error:#}",
                        capture.file.display()
                    );
                }
            }
        });
        Self { tenants: RwLock::default(), room: Arc::new(Semaphore::new(MAX_PENDING_BYTES)), writer }
    }

    /// Changes nothing if a file cannot be written.
    pub fn configure(&self, settings: HashMap<String, CaptureSettings>) -> Result<()> {
        let mut tenants = HashMap::new();
        for (name, CaptureSettings { file, share, max_bytes }) in settings {
            open(&file)
                .with_context(|| format!("cannot capture the requests of `{name}` in {}", file.display()))?;
            tenants.insert(name, Arc::new(Capture { file, share, max_bytes, is_failing: false.into() }));
        }
        *self.tenants.write().unwrap_or_else(PoisonError::into_inner) = tenants;
        Ok(())
    }

    pub fn sample(&self, route: PostRoute, traffic: Traffic, tenant: &str, body: &[u8]) -> Option<Sample> {
        // A workload is made of applications' requests to these two routes.
        if traffic == Traffic::Test || ![CHAT.path(), COMPLETIONS.path()].contains(&route.path()) {
            return None;
        }
        let tenants = self.tenants.read().unwrap_or_else(PoisonError::into_inner);
        let capture = tenants.get(tenant).filter(|capture| fastrand::f64() < capture.share)?.clone();
        let room = self.room.clone().try_acquire_many_owned(body.len().try_into().ok()?).ok()?;
        Some(Sample { capture, body: body.to_vec(), _room: room })
    }

    /// `model` stands in where the body names none.
    pub fn keep(&self, sample: Sample, id: &str, path: &str, model: &str) {
        let _ = self.writer.send((
            sample,
            json!({"custom_id": id, "method": "POST", "url": path, "body": {"model": model}}),
        ));
    }
}

impl Capture {
    /// The file is opened each time, so that it can be moved away.
    fn append(&self, mut line: Value, body: &[u8]) -> Result<()> {
        let model = line["body"]["model"].take();
        line["body"] = parse_json(body)?;
        line["body"]["model"] = model;
        let line = format!("{line}\n");
        let mut file = open(&self.file)?;
        let length = file.metadata()?.len();
        ensure!(length + line.len() as u64 <= self.max_bytes, "it has reached `max_bytes`");
        // Half a line would spoil the whole file for its readers.
        Ok(file.write_all(line.as_bytes()).inspect_err(|_| drop(file.set_len(length)))?)
    }
}

fn open(path: &Path) -> std::io::Result<File> {
    OpenOptions::new().create(true).append(true).mode(0o600).open(path)
}
