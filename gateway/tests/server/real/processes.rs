//! Real engines, for the length of a test. `gguf` is the variable that names their model.

use std::net::{TcpListener, TcpStream};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use roundhouse_testkit::eventually;
use tempfile::TempDir;

use super::given;

pub struct Process {
    child: Child,
    /// For a backend of the config.
    pub settings: String,
    _home: TempDir,
}

impl Process {
    pub fn llama_server(gguf: &str, slots: usize) -> Self {
        Self::llama_server_with(gguf, slots, &[])
    }

    pub fn llama_server_with(gguf: &str, slots: usize, flags: &[&str]) -> Self {
        let (port, mut command) = (free_port(), Command::new(given("LLAMA_SERVER")));
        command.arg("-m").arg(given(gguf)).args([
            "--host",
            "127.0.0.1",
            "--port",
            &port,
            "--api-key",
            "k",
            "--metrics",
        ]);
        command.args(["-np", &slots.to_string(), "-c", &(2048 * slots).to_string(), "-t", "1"]).args(flags);
        Self::spawn(
            command,
            tempfile::tempdir().unwrap(),
            format!("driver = 'llamacpp', url = 'http://127.0.0.1:{port}', api_key = 'k'"),
        )
    }

    pub fn ollama(gguf: &str) -> Self {
        let (address, home) = (format!("127.0.0.1:{}", free_port()), tempfile::tempdir().unwrap());
        let ollama = |arguments: &[&str]| {
            let mut command = Command::new(given("OLLAMA"));
            command.args(arguments).current_dir(&home).env("HOME", home.path()).env_remove("OLLAMA_MODELS");
            command.env("OLLAMA_HOST", &address).env("OLLAMA_NO_CLOUD", "1");
            command
        };
        std::fs::write(
            home.path().join("Modelfile"),
            format!("FROM {}\nPARAMETER num_thread 1", given(gguf).display()),
        )
        .unwrap();
        let (serve, mut create) = (ollama(&["serve"]), ollama(&["create", "smol"]));
        let process =
            Self::spawn(serve, home, format!("driver = 'ollama', url = 'http://{address}', context = 2048"));
        eventually("Ollama listens", || TcpStream::connect(&address).is_ok());
        let created = create.output().unwrap();
        assert!(created.status.success(), "{created:?}");
        process
    }

    fn spawn(mut command: Command, home: TempDir, settings: String) -> Self {
        let child = command.process_group(0).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        Self { child, settings, _home: home }
    }
}

/// This is `kill -9`, for Ollama's runner too.
impl Drop for Process {
    fn drop(&mut self) {
        roundhouse_testkit::kill("-9", format!("-{}", self.child.id()));
        let _ = self.child.wait();
    }
}

pub fn free_port() -> String {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port().to_string()
}
