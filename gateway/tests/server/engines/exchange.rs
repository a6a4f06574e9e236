//! One HTTP/1.1 request and its reply, and the faults that need no engine.

use std::fmt::Display;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use super::errors::{Answer, Halt};
use super::fields::{shaped, well_formed};
use super::model::Model;
use super::{Fault, Kind, Seen, State};

pub struct Exchange<'a> {
    pub kind: Kind,
    pub model: &'a Model,
    pub(super) state: &'a State,
    pub seen: Seen,
    pub fault: Option<Fault>,
    /// Whether the head of a stream has been sent.
    pub streaming: bool,
    socket: &'a TcpStream,
}

fn header(head: &str, name: &str) -> Option<String> {
    head.to_lowercase()
        .lines()
        .find_map(|line| Some(line.strip_prefix(name)?.strip_prefix(':')?.trim().into()))
}

impl<'a> Exchange<'a> {
    pub(super) fn read(
        kind: Kind,
        model: &'a Model,
        state: &'a State,
        socket: &'a TcpStream,
    ) -> io::Result<Self> {
        socket.set_nodelay(true)?;
        let (mut reader, mut head) = (BufReader::new(socket), String::new());
        while reader.read_line(&mut head)? > 2 {}
        let length = header(&head, "content-length").and_then(|length| length.parse().ok());
        let mut body = vec![0; length.unwrap_or(0)];
        reader.read_exact(&mut body)?;
        let path = head.split(' ').nth(1).ok_or(io::ErrorKind::InvalidData)?.to_owned();
        let seen = Seen { path, head, body: serde_json::from_slice(&body).unwrap_or_default() };
        Ok(Self { kind, model, state, seen, fault: None, streaming: false, socket })
    }

    pub fn method(&self) -> &str {
        self.seen.head.split(' ').next().unwrap_or_default()
    }

    pub fn path(&self) -> &str {
        self.seen.path.split('?').next().unwrap_or_default()
    }

    /// In lower case.
    pub fn header(&self, name: &str) -> Option<String> {
        header(&self.seen.head, name)
    }

    pub fn check_body(&self) -> Answer {
        let json = self.header("content-type").is_some_and(|media| media.starts_with("application/json"));
        let lax = matches!(self.kind, Kind::LlamaCpp | Kind::Ollama | Kind::Triton);
        shaped(json || lax, "expected a request with `Content-Type: application/json`")?;
        well_formed(&self.seen.body)
    }

    pub fn is_bytewise(&self) -> bool {
        matches!(self.fault, Some(Fault::Bytewise))
    }

    pub fn is_openai(&self) -> bool {
        self.path().starts_with("/v1/")
    }

    fn head(&mut self, status: u16, media: &str, framing: &str) -> Answer {
        let reason = http::StatusCode::from_u16(status).ok().and_then(|status| status.canonical_reason());
        let extra = match self.kind {
            Kind::LlamaCpp => "Server: llama.cpp\r\n",
            Kind::Vllm | Kind::Sglang | Kind::Trtllm | Kind::Lmdeploy => "server: uvicorn\r\n",
            Kind::Nim => "Server: nginx\r\n",
            Kind::OpenAi if status == 429 => "retry-after: 1\r\n",
            _ => "",
        };
        let line = format!("HTTP/1.1 {status} {}", reason.unwrap_or_default());
        let head = format!("{line}\r\n{extra}content-type: {media}\r\n{framing}\r\n\r\n");
        Ok(self.socket.write_all(head.as_bytes())?)
    }

    pub fn reply(&mut self, status: u16, body: impl Display) -> Answer {
        let body = body.to_string();
        let media = match body.as_bytes() {
            [b'{' | b'[' | b'"', ..] => "application/json",
            events if events.starts_with(b"data:") => "text/event-stream",
            _ => "text/plain",
        };
        self.head(status, media, &format!("content-length: {}", body.len()))?;
        Ok(self.socket.write_all(body.as_bytes())?)
    }

    fn is_ndjson(&self) -> bool {
        self.path().starts_with("/api/")
    }

    /// Sends the head of a stream, unless that is done.
    pub fn begin(&mut self, status: u16) -> Answer {
        self.begin_as(status, if self.is_ndjson() { "application/x-ndjson" } else { "text/event-stream" })
    }

    fn begin_as(&mut self, status: u16, media: &str) -> Answer {
        if std::mem::replace(&mut self.streaming, true) {
            return Ok(());
        }
        self.head(status, media, "transfer-encoding: chunked")
    }

    pub fn send(&mut self, event: impl Display) -> Answer {
        self.begin(200)?;
        let event = if self.is_ndjson() { format!("{event}\n") } else { format!("data: {event}\n\n") };
        if !self.is_bytewise() {
            return self.chunk(event.as_bytes());
        }
        if matches!(self.kind, Kind::LlamaCpp | Kind::Tgi) {
            self.chunk(b":\n\n")?;
        }
        event.as_bytes().split_inclusive(|byte| *byte >= 0xc0).try_for_each(|piece| {
            // Long enough that the pieces are nearly always read apart; it must not matter if not.
            std::thread::sleep(Duration::from_millis(1));
            self.chunk(piece)
        })
    }

    /// An empty one ends the body.
    pub fn chunk(&mut self, bytes: &[u8]) -> Answer {
        let framed = [format!("{:x}\r\n", bytes.len()).as_bytes(), bytes, b"\r\n"].concat();
        Ok(self.socket.write_all(&framed)?)
    }

    pub fn stall(&mut self) -> Answer {
        io::copy(&mut self.socket, &mut io::sink())?;
        Err(Halt::Cut)
    }

    /// Halts, if the fault is one that takes the place of the whole reply.
    pub fn misbehave(&mut self) -> Answer {
        match self.fault.clone() {
            Some(Fault::Status(status, body)) => self.reply(status, body)?,
            Some(Fault::Garbage) => {
                let mut random = fastrand::Rng::with_seed(1);
                self.begin(200)?;
                self.chunk(&[(); 4096].map(|()| random.u8(..)))?;
            }
            Some(Fault::Html) => {
                self.begin_as(200, "text/html")?;
                self.chunk(b"<!DOCTYPE html>\n<html>\n<body><h1>Please sign in</h1></body>\n</html>\n")?;
            }
            Some(Fault::EndlessLine) => {
                self.begin(200)?;
                self.chunk(if self.is_ndjson() { b"{\"model\":\"" } else { b"data: {\"id\":\"" })?;
                loop {
                    self.chunk(&[b'a'; 1 << 16])?;
                }
            }
            Some(Fault::Silent) => self.stall()?,
            _ => return Ok(()),
        }
        Err(Halt::Quiet)
    }
}
