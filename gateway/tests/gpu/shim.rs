//! Machines with some of the vendors' libraries installed.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use roundhouse_testkit::{Server, eventually, roundhouse};
use tempfile::TempDir;

use crate::checkpoint;

/// The first names that are looked for, so that they hide any real ones.
pub const CUDA: &[&str] = &["libcuda.so", "libnvrtc.so", "libcublasLt.so"];
pub const HIP: &[&str] = &["libamdhip64.so.7", "libhiprtc.so.7", "libhipblas.so.3"];

/// A folder with the built shim. It is the cache of compiled kernels too, so its name follows the source.
static BUILT: LazyLock<PathBuf> = LazyLock::new(|| {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("../kernels/tests/shim");
    let mut files: Vec<_> =
        source.read_dir().unwrap().map(|entry| std::fs::read(entry.unwrap().path()).unwrap()).collect();
    let mut hasher = DefaultHasher::new();
    files.sort();
    files.hash(&mut hasher);
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("shim-{:x}", hasher.finish()));
    std::fs::create_dir_all(&folder).unwrap();
    let library = tempfile::NamedTempFile::new_in(&folder).unwrap().into_temp_path();
    let mut compiler = Command::new("c++");
    compiler.args(["-std=c++17", "-O2", "-march=native", "-shared", "-fPIC", "-Wl,-z,nodelete"]);
    compiler
        .arg(format!("-DSHIM_FOLDER={source:?}"))
        .arg(source.join("libraries.cpp"))
        .arg("-o")
        .arg(&library);
    assert!(compiler.status().unwrap().success());
    library.persist(folder.join("shim.so")).unwrap();
    folder
});

/// A folder that holds the model `m`, and the command that runs there.
pub struct Machine {
    pub folder: TempDir,
    pub command: Command,
}

impl Machine {
    pub fn with(libraries: &[&str]) -> Self {
        let folder = tempfile::tempdir().unwrap();
        checkpoint::model().write(&folder.path().join("m"));
        let mut command = roundhouse(&folder);
        // Real devices stay out of it.
        command
            .env("CUDA_VISIBLE_DEVICES", "-1")
            .env("HIP_VISIBLE_DEVICES", "-1")
            .env("ROCM_PATH", folder.path());
        for name in libraries {
            std::os::unix::fs::symlink(BUILT.join("shim.so"), folder.path().join(name)).unwrap();
            command.env("LD_LIBRARY_PATH", folder.path()).env("XDG_CACHE_HOME", &*BUILT);
        }
        Self { folder, command }
    }

    pub fn set(mut self, name: &str, value: &str) -> Self {
        self.command.env(name, value);
        self
    }

    pub fn serve(mut self, arguments: &[&str]) -> Server {
        self.command.args(["serve", "m"]).args(arguments);
        Server::spawn(self.command, self.folder)
    }

    pub fn serve_config(mut self, config: &str) -> Server {
        std::fs::write(self.folder.path().join("roundhouse.toml"), config).unwrap();
        self.command.args(["serve", "--config", "roundhouse.toml", "--no-watch"]);
        Server::spawn(self.command, self.folder)
    }

    /// Whether it succeeded, and all that it wrote.
    pub fn run(mut self, arguments: &[&str]) -> (bool, String) {
        let output = self.command.args(arguments).output().unwrap();
        (output.status.success(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
    }

    #[track_caller]
    pub fn assert_refuses(self, arguments: &[&str], cause: &str) {
        let (succeeded, said) = self.run(&[&["serve", "m", "--listen", "127.0.0.1:0"], arguments].concat());
        assert!(
            !succeeded && said.lines().any(|line| line.starts_with("error: ") && line.contains(cause)),
            "{said}"
        );
    }
}

/// Stops the server, and returns its log, to which the shim has added its counts by then.
#[track_caller]
pub fn stop(mut server: Server) -> String {
    server.signal("-TERM");
    assert!(server.process.wait().unwrap().success(), "{}", server.log());
    server.log()
}

/// One of the counts that the shim prints when the process ends.
#[track_caller]
pub fn count(log: &str, name: &str) -> usize {
    let (_, rest) = log.rsplit_once(&format!("{name}: ")).expect(log);
    rest.split([',', '\n']).next().unwrap().parse().expect(log)
}

/// A config in which the model "m" has these native backends, each a name and its further keys.
pub fn config(backends: &[(&str, &str)]) -> String {
    let entry =
        |(name, keys): &(&str, &str)| format!("[backends.{name}]\ndriver = 'native'\nmodel = 'm'\n{keys}\n");
    let names = Vec::from_iter(backends.iter().map(|(name, _)| name));
    format!("{}[models.m]\nbackends = {names:?}\n", String::from_iter(backends.iter().map(entry)))
}

/// Has the server read `config`, and returns what it logs until it has taken or refused it.
pub fn reload(server: &Server, config: &str) -> String {
    std::fs::write(server.folder.path().join("roundhouse.toml"), config).unwrap();
    log_after(server, "-HUP", ["reloaded the config", "nothing was reloaded"])
}

/// Sends a signal, and returns what is logged from then until one of `endings` is.
pub fn log_after(server: &Server, signal: &str, endings: [&str; 2]) -> String {
    let start = server.log().len();
    server.signal(signal);
    eventually("the signal is answered", || {
        endings.iter().any(|ending| server.log()[start..].contains(ending))
    });
    server.log()[start..].to_owned()
}
