//! The PostgreSQL and Redis servers that `.ci/stores` starts, and a way to lose them.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::process::Command;
use std::sync::atomic::{AtomicU8, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

pub fn variable(name: &str) -> String {
    std::env::var(name).unwrap_or_else(|_| panic!("{name} is not set; run .ci/stores"))
}

fn run(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim().to_owned()
}

pub fn psql(url: &str, sql: &str) -> String {
    run(Command::new("psql").args([url, "-XAtc", sql]))
}

/// The URL of a new database.
pub fn empty_postgres() -> String {
    let server = variable("TEST_POSTGRES");
    let name = format!("test_{}", fastrand::u64(..));
    psql(&format!("{server}/postgres"), &format!("CREATE DATABASE {name}"));
    format!("{server}/{name}")
}

/// The same, behind PgBouncer.
pub fn empty_postgres_through_a_pooler() -> String {
    empty_postgres().replace(&variable("TEST_POSTGRES"), &variable("TEST_POOLER"))
}

pub fn redis_cli(command: &str) -> String {
    let url = variable("TEST_REDIS");
    run(Command::new(variable("TEST_REDIS_CLI")).args(["-u", &url]).args(command.split(' ')))
}

/// Its URL. These tests take turns.
pub fn empty_redis() -> String {
    for command in ["CONFIG SET maxmemory 0", "FLUSHALL", "SCRIPT FLUSH"] {
        assert_eq!(redis_cli(command), "OK");
    }
    variable("TEST_REDIS")
}

/// The state of the connection to a store: working, refused, or open but silent.
#[derive(Clone, Copy)]
pub enum Line {
    Up,
    Down,
    /// Takes everything, and passes nothing on.
    Silent,
}

/// Stands between a client and a server on this machine.
pub struct Relay {
    pub url: String,
    line: Arc<AtomicU8>,
    sockets: Arc<Mutex<Vec<TcpStream>>>,
}

impl Relay {
    pub fn to(url: &str) -> Self {
        let host = url.rsplit('@').next().unwrap().rsplit("://").next().unwrap();
        let server = host.split('/').next().unwrap().to_owned();
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = url.replace(&server, &listener.local_addr().unwrap().to_string());
        let relay = Self { url, line: Arc::default(), sockets: Arc::default() };
        let line = relay.line.clone();
        let sockets = relay.sockets.clone();
        std::thread::spawn(move || {
            for client in listener.incoming().flatten().filter(|_| line.load(SeqCst) != Line::Down as u8) {
                let server = TcpStream::connect(&server).unwrap();
                for (from, to) in [(&client, &server), (&server, &client)] {
                    let mut from = from.try_clone().unwrap();
                    let mut to = to.try_clone().unwrap();
                    let line = line.clone();
                    to.set_nodelay(true).unwrap();
                    std::thread::spawn(move || {
                        let mut bytes = [0; 8192];
                        while let Ok(count @ 1..) = from.read(&mut bytes) {
                            if line.load(SeqCst) == Line::Up as u8 && to.write_all(&bytes[..count]).is_err() {
                                break;
                            }
                        }
                        to.shutdown(Shutdown::Both)
                    });
                }
                sockets.lock().unwrap().push(client);
            }
        });
        relay
    }

    pub fn set(&self, line: Line) {
        self.line.store(line as u8, SeqCst);
        if !matches!(line, Line::Silent) {
            self.sockets.lock().unwrap().drain(..).for_each(|socket| drop(socket.shutdown(Shutdown::Both)));
        }
    }
}
